"""Choosing each matrix's format, so that the model fits a size with the least harm."""

import heapq
import math
from collections.abc import Callable, Mapping, Sequence

from calib.language.matrices import Matrix
from calib.language.rounding import Format
from calib.language.sensitivity import Sensitivity

# Squared errors against that of 4 bits in blocks of 32, as measured on held-back text. With a scale for a whole row,
# the tokens' own rounding is included.
_ERRORS = {(4, 256): 1.6, (4, 128): 1.42, (4, 64): 1.22, (4, 32): 1.0, (4, 16): 0.755, (8, None): 0.035}
_BLOCKED_8_BIT_ERROR = 0.005

Ladders = Mapping[str, Sequence[Format]]
"""The formats that each matrix may take, the smallest first."""


def relative_error(form: Format) -> float:
    return _ERRORS.get((form.bits, form.block), _BLOCKED_8_BIT_ERROR)


def fit(
    matrices: list[Matrix],
    ladders: Ladders,
    sensitivity: Sensitivity,
    most_bytes: int,
    size_of: Callable[[Mapping[str, Format]], int],
) -> dict[str, Format]:
    """`size_of` gives the true size of a choice. If even the smallest is too large, that is the result."""
    shapes = {matrix.name: matrix.shape for matrix in matrices}
    smallest = {name: ladder[0] for name, ladder in ladders.items()}
    spare = most_bytes - size_of(smallest)
    while spare > 0:
        formats, left = _climb(shapes, ladders, sensitivity, spare)
        if (excess := size_of(formats) - most_bytes) <= 0:
            return formats
        spare -= left + excess  # the nodes of the formats differ in size too
    return smallest


def _climb(
    shapes: Mapping[str, tuple[int, int]], ladders: Ladders, sensitivity: Sensitivity, spare: int
) -> tuple[dict[str, Format], int]:
    """Take the step that removes the most harm for each byte, again and again. Also the bytes that are left."""

    def step(name: str, rung: int) -> tuple[float, str, int, int]:
        low, high = ladders[name][rung - 1 : rung + 1]
        cost = high.bytes(*shapes[name]) - low.bytes(*shapes[name])
        gain = sensitivity.harm(name) * (relative_error(low) - relative_error(high))
        return -gain / cost if cost > 0 else -math.inf, name, rung, cost

    formats = {name: ladder[0] for name, ladder in ladders.items()}
    steps = sorted(step(name, 1) for name, ladder in ladders.items() if len(ladder) > 1)
    while steps:
        _, name, rung, cost = heapq.heappop(steps)
        if cost <= spare:
            formats[name], spare = ladders[name][rung], spare - cost
            if rung + 1 < len(ladders[name]):
                heapq.heappush(steps, step(name, rung + 1))
    return formats, spare
