"""Running totals of activations, for one thread."""

import math
import mmap
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from calib.collect.statistics import ChannelStatistics, TensorStatistics
from calib.graph.topology import Channels
from calib.numerics import kernels
from calib.numerics.histogram import BINS, Histogram
from calib.numerics.sums import LIMBS, ExactSums


class Accumulator:
    def __init__(self, layouts: Mapping[str, Channels | None]) -> None:
        self._layouts = layouts
        self._index = {name: index for index, name in enumerate(layouts)}
        widths = [layout.count if layout else 0 for layout in layouts.values()]
        self._counts = list(_untouched_zeros(len(layouts) * BINS).reshape(-1, BINS))
        limbs = np.split(_untouched_zeros(2 * LIMBS * sum(widths)), 2 * LIMBS * np.cumsum(widths)[:-1].astype(int))
        self._limbs = [part.reshape(2, LIMBS, width) for part, width in zip(limbs, widths, strict=False)]
        self._edges = [np.tile([[kernels.NO_LOW], [kernels.NO_HIGH]], (2, 1, width)) for width in widths]
        self._keys = np.empty(kernels.BLOCK, np.uint16)
        self._sums = np.zeros(2 * max(widths, default=0), np.float32)
        self._bounds = self._no_bounds()

    def add(self, name: str, values: NDArray[np.float32], half: int) -> None:
        if not values.size:
            return
        index, layout = self._index[name], self._layouts[name]
        flat = values.ravel()
        self._bounds[index] = kernels.count_bins(flat, self._counts[index], self._keys)
        if layout is not None:
            run = math.prod(values.shape[2:]) if layout.axis == 1 else 1
            # The kernel checks no bounds, and a layer that never ran has not vouched for this shape.
            if flat.size % (run * layout.count) == 0:
                kernels.reduce_channels(flat, run, self._edges[index][half], self._limbs[index], self._sums)

    def end_batch(self) -> NDArray[np.float32]:
        """Each tensor's finite minimum and maximum since the last call."""
        bounds, self._bounds = self._bounds, self._no_bounds()
        return kernels.from_ordered(np.array(bounds, np.int32).reshape(-1, 2))

    def totals(self) -> dict[str, TensorStatistics]:
        return {name: TensorStatistics(self._histogram(i), self._channels(i)) for name, i in self._index.items()}

    def _no_bounds(self) -> list[tuple[np.int32, np.int32]]:
        return [(kernels.NO_LOW, kernels.NO_HIGH)] * len(self._index)

    def _histogram(self, index: int) -> Histogram:
        counts = self._counts[index]
        if zeros := counts[: kernels.ZERO_BINS].sum():
            counts[: kernels.ZERO_BINS] = 0
            counts[0] = zeros
        return Histogram.from_dense(counts)

    def _channels(self, index: int) -> ChannelStatistics | None:
        if not self._edges[index].size:
            return None
        lows, highs = kernels.from_ordered(self._edges[index]).swapaxes(0, 1)
        return ChannelStatistics(lows, highs, *map(ExactSums.from_dense, self._limbs[index]))


def _untouched_zeros(count: int) -> NDArray[np.int64]:
    """Zeros that take memory only where they are written. Real values reach a few per cent of the bins."""
    return np.frombuffer(mmap.mmap(-1, 8 * max(count, 1), access=mmap.ACCESS_COPY), np.int64)[:count]
