"""Rounding the matrices of a graph, a source at a time."""

from collections.abc import Mapping

import numpy as np

from calib.collect.hessians import SourceHessians
from calib.encode.basis import Basis, is_worth_rotating
from calib.graph.matrices import Matrix, by_source
from calib.numerics.compensation import damped
from calib.numerics.rotation import Rotation
from calib.numerics.rounding import Format, Rounded
from calib.numerics.weights import GridSpec
from calib.progress import Progress
from calib.runtime.workers import map_threads

Encoded = tuple[dict[str, Rounded], dict[str, Rotation]]
"""By the matrix's name, and by its source."""


def encode_matrices(
    matrices: list[Matrix],
    formats: Mapping[str, Format],
    hessians: SourceHessians,
    spec: GridSpec,
    threads: int,
    progress: Progress,
) -> Encoded:
    groups = by_source([matrix for matrix in matrices if matrix.name in formats])
    parts = map_threads(lambda group: encode_group(group, formats, hessians, spec), groups.values(), threads)
    rounded: dict[str, Rounded] = {}
    rotations: dict[str, Rotation] = {}
    for source, (part, rotation) in zip(groups, parts, strict=True):
        rounded |= part
        rotations |= {source: rotation} if rotation else {}
        progress("Rounding the weights", len(rounded), len(formats))
    return rounded, rotations


def encode_group(
    group: list[Matrix], formats: Mapping[str, Format], hessians: SourceHessians, spec: GridSpec
) -> tuple[dict[str, Rounded], Rotation | None]:
    """Matrices with one source."""
    first, rows = group[0], [matrix.rows() for matrix in group]
    if first.product is None:
        return {first.name: Basis(None).round(rows[0], formats[first.name])}, None
    basis = Basis(damped(hessians.of(first.source), hessians.rows))
    # Where a whole row of the source shares one scale, its loud channels must always be spread.
    if not all(formats[matrix.name].scales_blocks for matrix in group) or is_worth_rotating(basis, rows):
        basis = basis.rotated(rows)
    return {matrix.name: basis.round(matrix.rows(), formats[matrix.name], spec) for matrix in group}, basis.rotation


def blank(matrices: list[Matrix], formats: Mapping[str, Format]) -> Encoded:
    """Weights that take at least the room of real ones."""
    generator, used = np.random.default_rng(0), [matrix for matrix in matrices if matrix.name in formats]
    rotations = {one.source: Rotation(generator.random(one.shape[1], np.float32)) for one in used if one.product}
    return {one.name: Rounded.blank(formats[one.name], *one.shape) for one in used}, rotations
