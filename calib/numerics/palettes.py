"""Codes of 2 to 7 bits that expand to int8. A block's multiplier picks its palette: the integers its codes stand for.

Stored plans hold codes and multipliers, so the levels must never change.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from calib.numerics.weights import Floats

# Levels lie closer together near zero, where most weights are. This is their spacing there, against an even one.
_MIDDLE_SPACING = 0.72
# Levels are off centre by this share of a step, so that a negative multiplier gives the values between them.
_OFFSET = 0.25
HALF_STEPS = 256
"""How many halves of an int8 step lie on each side of zero."""


class Palettes(NamedTuple):
    """Rows are indexed by a multiplier's byte."""

    integers: NDArray[np.int8]
    """[multiplier, code]"""
    codes: NDArray[np.int8]
    """[multiplier, floor(2 * value) + HALF_STEPS]: the nearest code. Integers have their midpoints at halves."""
    nearest: NDArray[np.int8]
    """Indexed in the same way: that code's integer."""


def levels(bits: int) -> Floats:
    """Rising from -1 to nearly 1."""
    centre = (2**bits - 1) / 2 + _OFFSET
    even = np.arange(2**bits) / centre - 1
    return np.asarray(even * (_MIDDLE_SPACING + (1 - _MIDDLE_SPACING) * even * even), np.float32)


@cache
def palettes(bits: int) -> Palettes:
    multipliers = np.arange(256, dtype=np.uint8).view(np.int8).clip(-127).astype(np.float32)
    integers = np.rint(multipliers[:, None] * levels(bits)).astype(np.int8)
    values = (np.arange(-HALF_STEPS, HALF_STEPS, dtype=np.float32) + 0.5) / 2
    codes = np.stack([np.abs(values[:, None] - palette).argmin(1) for palette in integers]).astype(np.int8)
    return Palettes(integers, codes, np.take_along_axis(integers, codes, 1))


NO_PALETTES = Palettes(*[np.zeros((0, 0), np.int8)] * 3)
"""For formats whose codes are their integers."""
