"""A histogram that needs no range.

A value's bin is the top 16 bits of its float32: the sign, the exponent and 7 bits of the mantissa. Every bin is
under 1% as wide as the values in it, counts from any number of passes add exactly, and one huge value costs the
others no resolution.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from calib.numerics.schemes import Range

BINS = 1 << 16
_MAGNITUDE, _INFINITY = 0x7FFF, 0x7F80


@dataclass(frozen=True, eq=False)
class Histogram:
    keys: NDArray[np.uint16]
    """The bins that hold anything, in increasing order of their bits."""
    counts: NDArray[np.int64]

    @classmethod
    def from_dense(cls, counts: NDArray[np.integer]) -> "Histogram":
        keys = np.flatnonzero(counts != 0)
        return cls(keys.astype(np.uint16), counts[keys].astype(np.int64))

    def __add__(self, other: "Histogram") -> "Histogram":
        dense = np.zeros(BINS, np.int64)
        dense[self.keys] = self.counts
        dense[other.keys] += other.counts
        return Histogram.from_dense(dense)

    @property
    def non_finite(self) -> int:
        return int(self.counts[(self.keys & _MAGNITUDE) >= _INFINITY].sum())

    @cached_property
    def finite(self) -> "Bins":
        keep = (self.keys & _MAGNITUDE) < _INFINITY
        bits = self.keys[keep].astype(np.uint32) << 16
        inner, outer = (edge.view(np.float32).astype(np.float64) for edge in (bits, bits | 0xFFFF))
        outer[inner == 0] = 0
        order = np.argsort(inner, kind="stable")
        return Bins(np.minimum(inner, outer)[order], np.maximum(inner, outer)[order], self.counts[keep][order])


@dataclass(frozen=True, eq=False)
class Bins:
    """Bins of finite values, from the lowest up."""

    lows: NDArray[np.float64]
    highs: NDArray[np.float64]
    counts: NDArray[np.int64]

    @property
    def centres(self) -> NDArray[np.float64]:
        return (self.lows + self.highs) / 2

    def within(self, span: Range) -> "Bins":
        keep = (self.highs >= span.low) & (self.lows <= span.high)
        return Bins(np.maximum(self.lows[keep], span.low), np.minimum(self.highs[keep], span.high), self.counts[keep])

    def without_zeros(self) -> "Bins":
        keep = (self.lows != 0) | (self.highs != 0)
        return Bins(self.lows[keep], self.highs[keep], self.counts[keep])

    def below(self, edges: NDArray[np.float64]) -> NDArray[np.float64]:
        """How many values lie under each edge, taking those of one bin as evenly spread."""
        if not len(self.counts):
            return np.zeros(edges.shape)
        index = np.minimum(np.searchsorted(self.highs, edges), len(self.counts) - 1)
        width = np.maximum(self.highs[index] - self.lows[index], 1e-200)
        inside = np.clip((edges - self.lows[index]) / width, 0, 1)
        return np.cumsum(self.counts)[index] - self.counts[index] * (1 - inside)

    def linear(self, span: Range, bins: int) -> NDArray[np.int64]:
        """Counts in equal bins across `span`, which must hold all the values."""
        under = np.rint(self.below(np.linspace(*span, bins + 1))).astype(np.int64)
        under[0], under[-1] = 0, self.counts.sum()
        return np.diff(under)
