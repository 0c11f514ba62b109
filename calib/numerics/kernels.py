"""The compiled loops that see every activation. They are cached on disk and release the GIL.

Floats are compared as integers here: the compiler vectorizes an integer minimum, and not a float one.
"""

import numba
import numpy as np
from numpy.typing import NDArray

_MAGNITUDE = np.int32(0x7FFFFFFF)
_INFINITY = np.int32(0x7F800000)
NO_LOW, NO_HIGH = np.int32(0x7FFFFFFF), np.int32(-0x80000000)
"""What the ordered minimum and maximum of nothing are."""

# Zeros, half of what a Relu gives, take turns among the first bins so that no increment waits for the last.
ZERO_BINS = 16
BLOCK = 2048

# Indices are unsigned throughout: a signed one is checked for wrap-around, which stops vectorization.
_at = np.uint64
_compiled = numba.njit(cache=True, nogil=True, fastmath={"reassoc", "nsz"}, error_model="numpy")
_inner = numba.njit(inline="always")


def from_ordered(ordered: NDArray[np.int32]) -> NDArray[np.float32]:
    """The floats behind ordered integers. `NO_LOW` and `NO_HIGH` become NaN."""
    return (ordered ^ ((ordered >> 31) & _MAGNITUDE)).view(np.float32)


@_inner
def _widen(low: np.int32, high: np.int32, value: np.float32) -> tuple[np.int32, np.int32, np.float32]:
    """The ordered bounds with a finite value taken in, and that value or else zero."""
    bits = np.float32(value).view(np.int32)
    finite = np.int32(bits & _MAGNITUDE) < _INFINITY
    ordered = np.int32(bits ^ np.int32(np.int32(bits >> 31) & _MAGNITUDE))
    as_low, as_high = ordered if finite else NO_LOW, ordered if finite else NO_HIGH
    return min(low, as_low), max(high, as_high), value if finite else np.float32(0)


@_compiled
def count_bins(
    values: NDArray[np.float32], counts: NDArray[np.int64], keys: NDArray[np.uint16]
) -> tuple[np.int32, np.int32]:
    """Add the values to a dense `Histogram`, and return their ordered finite minimum and maximum.

    `keys` is working room for `BLOCK` values.
    """
    low, high = NO_LOW, NO_HIGH
    for start in range(0, len(values), BLOCK):
        size = len(values) - start if len(values) - start < BLOCK else BLOCK
        for index in range(size):
            value = values[_at(start + index)]
            key = np.uint16(np.float32(value).view(np.int32) >> 16)
            keys[_at(index)] = key if np.uint16(key & 0x7FFF) >= ZERO_BINS else np.uint16(index & (ZERO_BINS - 1))
            low, high, _ = _widen(low, high, value)
        for index in range(size):
            counts[keys[_at(index)]] += 1
    return low, high


@_compiled
def reduce_channels(
    values: NDArray[np.float32], run: int, edges: NDArray[np.int32], limbs: NDArray[np.int64], sums: NDArray[np.float32]
) -> None:
    """Update each channel's ordered minimum and maximum, and the `ExactSums` of its values and their squares.

    `run` neighbouring values share a channel. `sums` is working room for two zeros a channel, and is left so.
    """
    channels = edges.shape[1]
    for start in range(0, len(values), channels * run):
        if run == 1:
            for channel in range(channels):
                at = _at(channel)
                edges[0, at], edges[1, at], _ = _widen(edges[0, at], edges[1, at], values[_at(start + channel)])
            for channel in range(channels):
                value = _widen(NO_LOW, NO_HIGH, values[_at(start + channel)])[2]
                sums[_at(channel)] += value
                sums[_at(channels + channel)] += value * value
            continue
        for channel in range(channels):
            low, high, total, square = edges[0, channel], edges[1, channel], np.float32(0), np.float32(0)
            for index in range(run):
                low, high, value = _widen(low, high, values[_at(start + channel * run + index)])
                total += value
                square += value * value
            edges[0, channel], edges[1, channel] = low, high
            sums[channel] += total
            sums[channels + channel] += square
    for power in range(2):
        for channel in range(channels):
            bits = np.float32(sums[_at(power * channels + channel)]).view(np.int32)
            sums[_at(power * channels + channel)] = 0
            exponent = (bits >> 23) & 0xFF  # an overflow to infinity counts as 2**128
            if exponent:
                shifted = ((bits & 0x7FFFFF) | 0x800000) << (exponent & 15)
                limbs[_at(power), _at(exponent >> 4), _at(channel)] += -shifted if bits < 0 else shifted


@numba.njit(cache=True, nogil=True)
def count_fixed_range(values: NDArray[np.float64], offset: float, width: float, counts: NDArray[np.int64]) -> None:
    for value in values:
        if offset <= value < offset + width:
            # Rounding can carry the last value under the upper edge onto it.
            counts[min(int((value - offset) * len(counts) / width), len(counts) - 1)] += 1
