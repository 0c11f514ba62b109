"""Checking that statistics from a file could have come from a pass over samples."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from calib.collect.statistics import ChannelStatistics, Statistics, TensorStatistics
from calib.errors import InputError
from calib.graph.topology import Topology
from calib.numerics.schemes import Range
from calib.numerics.sums import LIMBS

AGAIN = "Make it again with `calib collect`."
# So that the counts of all bins, and of many merged files, add up inside an int64.
_MOST_VALUES = 2.0**56
# The kernel counts what is too small for a normal float32 as zero.
_AS_ZERO = float(np.finfo(np.float32).tiny)


def check_sound(path: Path, statistics: Statistics) -> None:
    if any(not batch.samples or len(batch.samples) != len(batch.digests) for batch in statistics.batches):
        raise InputError(path, "damaged: in batches, the samples do not match their checksums", AGAIN)
    if not _are_ranges(statistics.batch_ranges[..., 0], statistics.batch_ranges[..., 1]):
        raise InputError(path, "damaged: batch_ranges holds a pair that is not a finite minimum and maximum", AGAIN)
    ranges = statistics.ranges()
    for name, tensor in statistics.tensors.items():
        if flaw := _flaw(tensor, ranges.get(name)):
            raise InputError(path, f"damaged: for the tensor {name!r}, {flaw}", AGAIN)


def check_fits(path: Path, statistics: Statistics, topology: Topology) -> None:
    """That they are what this model needs."""
    if not statistics.batches:
        raise InputError(path, "it holds no samples", AGAIN)
    for name, value in topology.hooks.items():
        if name not in statistics.tensors:
            raise InputError(path, f"it lacks tensors that this model needs, such as {name!r}", AGAIN)
        layout, channels = topology.channels.get(value), statistics.tensors[name].channels
        if layout and channels and channels.lows.shape[1] != layout.count:
            raise InputError(path, f"damaged: the tensor {name!r} should have {layout.count} channels", AGAIN)


def _are_ranges(lows: NDArray[np.float32], highs: NDArray[np.float32]) -> bool:
    """Two NaNs stand for no finite value."""
    return bool(((np.isnan(lows) & np.isnan(highs)) | (np.isfinite(lows) & np.isfinite(highs) & (lows <= highs))).all())


def _rises(values: NDArray[np.integer]) -> bool:
    return bool((values[1:] > values[:-1]).all())


def _flaw(tensor: TensorStatistics, span: Range | None) -> str | None:
    histogram = tensor.histogram
    if not _rises(histogram.keys):
        return "its keys are out of order"
    if (histogram.counts < 1).any() or histogram.counts.sum(dtype=np.float64) > _MOST_VALUES:
        return "its counts are zero, negative or too large"
    bins = histogram.finite
    if (span is None) != (not len(bins.counts)):
        return "only one of its counts and its batch_ranges shows any finite value"
    for end, edge in zip((0, -1), span or (), strict=False):
        if not bins.lows[end] - _AS_ZERO <= edge <= bins.highs[end] + _AS_ZERO:
            return "its counts and its batch_ranges disagree"
    return _channel_flaw(tensor.channels, span) if tensor.channels else None


def _channel_flaw(channels: ChannelStatistics, span: Range | None) -> str | None:
    low, high = span or (np.inf, -np.inf)
    if not _are_ranges(channels.lows, channels.highs) or (channels.lows < low).any() or (channels.highs > high).any():
        return "its bounds are not ranges inside its batch_ranges"
    unseen = np.isnan(channels.lows).all(axis=0)
    for sums in (channels.sums, channels.squares):
        if not _rises(sums.limbs) or ((sums.limbs < 0) | (sums.limbs >= LIMBS)).any():
            return "its limbs are out of order"
        if sums.values[:, unseen].any():
            return "its bounds are NaN for a channel that had values"
    return "its sums of squares are negative" if (channels.squares.values < 0).any() else None
