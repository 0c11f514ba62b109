"""The fixed-range histogram of the Arm Compute Library."""

import math

import numba
import numpy as np
from numpy.typing import ArrayLike, NDArray

from calib.errors import InputError
from calib.numerics.compiling import compiled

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
    _count(flat, float(offset), float(range), counts)
    return counts


def _flat(dtype: str) -> numba.types.Array:
    return numba.types.Array(getattr(numba, dtype), 1, "C", readonly=True, aligned=False)


@compiled(
    *((_flat(dtype), numba.float64, numba.float64, numba.int64[::1]) for dtype in ("float32", "float64", "uint8"))
)
def _count(values: NDArray[np.float64], offset: float, width: float, counts: NDArray[np.int64]) -> None:
    for value in values:
        if offset <= value < offset + width:
            # Rounding can carry the last value under the upper edge onto it.
            counts[min(int((value - offset) * len(counts) / width), len(counts) - 1)] += 1
