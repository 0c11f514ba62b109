"""A block's multiplier picks its palette: the int8 values that its codes stand for."""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from calib.levels import Levels

MULTIPLIERS = np.arange(256, dtype=np.uint8).view(np.int8).clip(-127)[:, None]
"""By their byte."""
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


@cache
def palettes(levels: Levels) -> Palettes:
    integers = np.rint(MULTIPLIERS * np.array(levels, np.float32)).astype(np.int8)
    values = (np.arange(-HALF_STEPS, HALF_STEPS, dtype=np.float32) + 0.5) / 2
    codes = np.stack([np.abs(values[:, None] - palette).argmin(1) for palette in integers]).astype(np.int8)
    return Palettes(integers, codes, np.take_along_axis(integers, codes, 1))


NO_PALETTES = Palettes(*[np.zeros((0, 0), np.int8)] * 3)
"""For formats whose codes are their integers."""
