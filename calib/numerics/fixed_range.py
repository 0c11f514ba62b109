"""The fixed-range histogram of the Arm Compute Library."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from calib.errors import InputError
from calib.numerics.kernels import count_fixed_range

MOST_BINS = 1 << 24


def histogram(values: ArrayLike, num_bins: int, offset: float, range: float) -> NDArray[np.int64]:
    """Count the values in [offset, offset + range), each in bin floor((x - offset) * num_bins / range).

    Other values, and NaN, are ignored.
    """
    if not isinstance(num_bins, int | np.integer) or not 1 <= num_bins <= MOST_BINS:
        raise InputError("num_bins", f"{num_bins!r} is not a number of bins", f"Give 1 to {MOST_BINS:,}.")
    if not (math.isfinite(offset) and math.isfinite(range) and range > 0):
        raise InputError("range", f"{range!r} from {offset!r} is not an interval", "Give a finite, positive range.")
    flat = np.ravel(values)
    if flat.dtype not in (np.float32, np.uint8):
        flat = flat.astype(np.float64)
    counts = np.zeros(num_bins, np.int64)
    count_fixed_range(flat, float(offset), float(range), counts)
    return counts
