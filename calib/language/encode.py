"""From float matrices and what they multiply to rounded ones."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from calib.language.matrices import Matrix, by_source
from calib.language.rotation import Rotation, choose_rotation
from calib.language.rounding import Compensation, Format, Rounded, compensation, damped, round_matrix
from calib.numerics.weights import Floats
from calib.progress import Progress
from calib.runtime.workers import map_threads

_USUAL_BLOCK, _TRIAL_ROWS = 32, 64
# Rotating every source adds a tenth to a decoding step. So one is rotated only if this much of its error is left.
_WORTH_ROTATING = 0.7
# The largest square among a block's Gaussian values, less one, against their mean.
_PEAK_OVER_MEAN = 4


@dataclass(frozen=True)
class Hessians:
    tokens: int
    of: Callable[[str], Floats]
    """A source's second moments, summed over the tokens. They are read when asked for: all may not fit in memory."""


@dataclass(frozen=True)
class Weights:
    rounded: Mapping[str, Rounded]
    """By the matrix's name. One that is not here stays in float."""
    rotations: Mapping[str, Rotation]
    """By the source. One that is not here is multiplied as it is."""

    @property
    def least_bits(self) -> int:
        return min(rounded.format.bits for rounded in self.rounded.values())


def worth_rotating(matrices: list[Matrix], moments: Hessians, threads: int, progress: Progress) -> frozenset[str]:
    """The sources whose matrices round so much better in blocks, once rotated, that it pays for the added nodes."""

    def pays(group: list[Matrix]) -> bool:
        plain = _Basis.of(group, moments)
        rows = np.concatenate([matrix.rows()[:: -(-matrix.shape[0] // _TRIAL_ROWS)] for matrix in group])
        return plain.rotated(group).error(rows) < _WORTH_ROTATING * plain.error(rows)

    groups, found = by_source([matrix for matrix in matrices if matrix.product]), set()
    for done, (source, is_worth) in enumerate(zip(groups, map_threads(pays, groups.values(), threads), strict=True), 1):
        found |= {source} if is_worth else set()
        progress("Trying rotations", done, len(groups))
    return frozenset(found)


def rotated_sources(matrices: list[Matrix], formats: Mapping[str, Format], worth: Collection[str]) -> set[str]:
    """Where a whole token shares one scale, its loud channels must always be spread."""
    products = (matrix for matrix in matrices if matrix.product and matrix.name in formats)
    return {matrix.source for matrix in products if matrix.source in worth or not formats[matrix.name].block}


def encode(
    matrices: list[Matrix],
    formats: Mapping[str, Format],
    worth: Collection[str],
    moments: Hessians,
    threads: int,
    progress: Progress,
) -> Weights:
    groups = list(by_source([matrix for matrix in matrices if matrix.name in formats]).values())
    rounded: dict[str, Rounded] = {}
    rotations: dict[str, Rotation] = {}
    for part in map_threads(lambda group: encode_group(group, formats, worth, moments), groups, threads):
        rounded |= part.rounded
        rotations |= part.rotations
        progress("Rounding the weights", len(rounded), len(formats))
    return Weights(rounded, rotations)


def encode_group(
    group: list[Matrix], formats: Mapping[str, Format], worth: Collection[str], moments: Hessians
) -> Weights:
    """Matrices with one source."""
    first = group[0]
    if first.product is None:
        return Weights({first.name: round_matrix(first.rows(), formats[first.name], None)}, {})
    basis = _Basis.of(group, moments)
    basis = basis.rotated(group) if rotated_sources(group, formats, worth) else basis
    rounded = {matrix.name: basis.round(matrix.rows(), formats[matrix.name]) for matrix in group}
    return Weights(rounded, {first.source: basis.rotation} if basis.rotation else {})


@dataclass
class _Basis:
    """A source as its matrices see it: rotated, or as it is."""

    hessian: Floats
    rotation: Rotation | None
    _plans: dict[int, Compensation] = field(default_factory=dict)

    @classmethod
    def of(cls, group: list[Matrix], moments: Hessians) -> "_Basis":
        return cls(damped(moments.of(group[0].source), moments.tokens), None)

    def rotated(self, group: list[Matrix]) -> "_Basis":
        rotation = choose_rotation((matrix.rows() for matrix in group), np.diagonal(self.hessian))
        return _Basis(rotation.of_hessian(self.hessian), rotation)

    def turned(self, rows: Floats) -> Floats:
        return self.rotation.of_weights(rows) if self.rotation else rows

    def round(self, rows: Floats, form: Format) -> Rounded:
        width = form.block or math.gcd(rows.shape[1], _USUAL_BLOCK)
        if width not in self._plans:
            self._plans[width] = compensation(self.hessian, width)
        return round_matrix(rows, form, self._plans[width], self.turned)

    def error(self, rows: Floats) -> float:
        """Of the product, with 4-bit weights and the 8-bit blocks that the kernel makes of its input."""
        block, turned = math.gcd(rows.shape[1], _USUAL_BLOCK), self.turned(rows)
        missed = turned - self.round(rows, Format(4, block)).decoded()
        energies = np.diagonal(self.hessian).reshape(-1, block)
        noise = (energies.max(1) + _PEAK_OVER_MEAN * energies.mean(1)) / (12 * 127**2)
        return float(np.vdot(missed @ self.hessian, missed) + (turned**2).sum(0) @ np.repeat(noise, block))
