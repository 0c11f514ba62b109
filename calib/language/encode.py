"""From float matrices and what they multiply to rounded ones."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from calib.language.matrices import Matrix, by_source
from calib.language.rotation import Rotation, choose_rotation
from calib.language.rounding import Format, Rounded, compensation, damped, round_matrix
from calib.numerics.weights import Floats
from calib.progress import Progress
from calib.runtime.workers import map_threads

_ROW_ORDER_BLOCK = 32


@dataclass(frozen=True)
class Moments:
    tokens: int
    of: Callable[[str], Floats]
    """A source's second moments, summed over the tokens. They are read when asked for: all may not fit in memory."""


@dataclass(frozen=True)
class Weights:
    rounded: Mapping[str, Rounded]
    """By the matrix's name. One that is not here stays in float."""
    rotations: Mapping[str, Rotation]
    """By the source."""

    @property
    def least_bits(self) -> int:
        return min(rounded.format.bits for rounded in self.rounded.values())


def encode(
    matrices: list[Matrix], formats: Mapping[str, Format], moments: Moments, threads: int, progress: Progress
) -> Weights:
    groups = list(by_source([matrix for matrix in matrices if matrix.name in formats]).values())
    rounded: dict[str, Rounded] = {}
    rotations: dict[str, Rotation] = {}
    for part in map_threads(lambda group: encode_group(group, formats, moments), groups, threads):
        rounded |= part.rounded
        rotations |= part.rotations
        progress("Rounding the weights", len(rounded), len(formats))
    return Weights(rounded, rotations)


def encode_group(group: Sequence[Matrix], formats: Mapping[str, Format], moments: Moments) -> Weights:
    """Matrices with one source."""
    first = group[0]
    if first.product is None:
        return Weights({first.name: round_matrix(first.rows(), formats[first.name], None)}, {})
    hessian = damped(moments.of(first.source), moments.tokens)
    rotation = choose_rotation((matrix.rows() for matrix in group), np.diagonal(hessian))
    hessian = rotation.of_moments(hessian)
    widths = {m.name: formats[m.name].block or math.gcd(m.shape[1], _ROW_ORDER_BLOCK) for m in group}
    plans = {width: compensation(hessian, width) for width in set(widths.values())}
    rounded = {
        m.name: round_matrix(m.rows(), formats[m.name], plans[widths[m.name]], rotation.of_weights) for m in group
    }
    return Weights(rounded, {first.source: rotation})
