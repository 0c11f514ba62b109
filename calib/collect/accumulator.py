"""Running totals of activations, for one thread."""

import math
import mmap
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.collect.statistics import ChannelStatistics, TensorStatistics
from calib.graph.topology import Channels
from calib.numerics import kernels
from calib.numerics.histogram import BINS, Histogram
from calib.numerics.sums import LIMBS, ExactSums

Shape = tuple[int, ...]

MOST_IN_A_BIN = 2**32 - 1
"""Counts of 32 bits miss the cache less than wider ones. They are set aside before one can overflow."""
_UNUSED = [np.empty(0, np.float32)] * kernels.TENSORS_PER_CALL
_NO_BOUNDS = np.array([kernels.NO_LOW, kernels.NO_HIGH])


class Accumulator:
    """All the tensors' channels stand side by side in each array."""

    def __init__(self, layouts: Mapping[str, Channels | None]) -> None:
        self._layouts = layouts
        self._rows = {name: row for row, name in enumerate(layouts)}
        widths = [layout.count if layout else 0 for layout in layouts.values()]
        self._starts = [0, *accumulate(widths)]
        self._counts = _untouched_zeros(np.uint32, len(layouts), BINS)
        self._room = MOST_IN_A_BIN
        self._earlier: list[Histogram] = []
        self._limbs = _untouched_zeros(np.int64, 2, LIMBS, sum(widths))
        self._edges = np.tile(_NO_BOUNDS[:, None], (2, 1, sum(widths)))
        self._bounds = np.tile(_NO_BOUNDS, (len(layouts), 1))
        self._sums = np.zeros((2, max(widths, default=0)), np.float32)
        self._last_places: dict[tuple[str, ...], tuple[tuple[Shape, ...], tuple[NDArray[np.int64], int]]] = {}

    def add(self, names: tuple[str, ...], arrays: Mapping[str, NDArray[np.float32]], half: int) -> None:
        """Take in the named arrays, each at most once in a batch."""
        for start in range(0, len(names), kernels.TENSORS_PER_CALL):
            some = names[start : start + kernels.TENSORS_PER_CALL]
            places, largest = self._placed(some, tuple([arrays[name].shape for name in some]))
            if largest > self._room:
                self._set_counts_aside()
            self._room -= largest
            flat = (*[arrays[name].ravel() for name in some], *_UNUSED[len(some) :])
            kernels.observe(flat, places, self._counts, self._bounds, self._edges[half], self._limbs, self._sums)

    def end_batch(self) -> NDArray[np.float32]:
        """Each tensor's finite minimum and maximum since the last call."""
        bounds = kernels.from_ordered(self._bounds)
        self._bounds[:] = _NO_BOUNDS
        return bounds

    def totals(self) -> dict[str, TensorStatistics]:
        return {name: TensorStatistics(self._histogram(row), self._channels(row)) for name, row in self._rows.items()}

    def _set_counts_aside(self) -> None:
        self._earlier = [self._histogram(row) for row in self._rows.values()]
        self._counts, self._room = _untouched_zeros(np.uint32, *self._counts.shape), MOST_IN_A_BIN

    def _placed(self, names: tuple[str, ...], shapes: tuple[Shape, ...]) -> tuple[NDArray[np.int64], int]:
        """The kernel's `places`, and the size of the largest tensor. Most batches have the shapes of the last."""
        known = self._last_places.get(names)
        if known is None or known[0] != shapes:
            places = np.array(list(map(self._place, names, shapes)), np.int64)
            known = self._last_places[names] = shapes, (places, max(map(math.prod, shapes)))
        return known[1]

    def _place(self, name: str, shape: Shape) -> tuple[int, int, int, int]:
        row, layout, size = self._rows[name], self._layouts[name], math.prod(shape)
        run = math.prod(shape[2:]) if layout and layout.axis == 1 else 1
        # The kernel checks no index, and a layer that never ran has not vouched for this shape.
        fits = layout and size and size % (run * layout.count) == 0
        return row, self._starts[row], layout.count if layout and fits else 0, run

    def _histogram(self, row: int) -> Histogram:
        counts = self._counts[row]
        if zeros := counts[: kernels.ZERO_BINS].sum():
            counts[: kernels.ZERO_BINS] = 0
            counts[0] = zeros
        recent = Histogram.from_dense(counts)
        return self._earlier[row] + recent if self._earlier else recent

    def _channels(self, row: int) -> ChannelStatistics | None:
        own = slice(*self._starts[row : row + 2])
        if own.start == own.stop:
            return None
        lows, highs = kernels.from_ordered(self._edges[..., own]).swapaxes(0, 1)
        return ChannelStatistics(lows, highs, *map(ExactSums.from_dense, self._limbs[..., own]))


def _untouched_zeros(dtype: type[np.integer], *shape: int) -> NDArray[Any]:
    """Zeros that take memory only where they are written. Real values reach a few per cent of the bins."""
    size = np.dtype(dtype).itemsize * max(math.prod(shape), 1)
    return np.ndarray(shape, dtype, mmap.mmap(-1, size, access=mmap.ACCESS_COPY))
