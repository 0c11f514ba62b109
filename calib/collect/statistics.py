"""What a pass over the samples saw. Statistics of different samples merge exactly, in any order."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from calib.numerics.histogram import Histogram
from calib.numerics.schemes import Range
from calib.numerics.sums import ExactSums


@dataclass(frozen=True, eq=False)
class ChannelStatistics:
    """Over finite values. A channel that had none has NaN for its bounds."""

    lows: NDArray[np.float32]
    """[half, channel]. How far the two halves of the samples disagree shows how far new samples may go."""
    highs: NDArray[np.float32]
    sums: ExactSums
    squares: ExactSums

    def __add__(self, other: "ChannelStatistics") -> "ChannelStatistics":
        lows, highs = np.fmin(self.lows, other.lows), np.fmax(self.highs, other.highs)
        return ChannelStatistics(lows, highs, self.sums + other.sums, self.squares + other.squares)


@dataclass(frozen=True, eq=False)
class TensorStatistics:
    histogram: Histogram
    channels: ChannelStatistics | None

    def __add__(self, other: "TensorStatistics") -> "TensorStatistics":
        channels = self.channels + other.channels if self.channels and other.channels else None
        return TensorStatistics(self.histogram + other.histogram, channels)

    def means_and_mean_squares(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Each channel's mean and mean square."""
        assert self.channels is not None
        rows = max(1, self.histogram.finite.counts.sum() / self.channels.lows.shape[1])
        return self.channels.sums.total() / rows, self.channels.squares.total() / rows


@dataclass(frozen=True)
class Origin:
    """Which model the statistics describe."""

    file: str
    sha256: str
    simplified: bool
    """Whether the float graph was simplified when it was prepared."""
    keeps_doubles: bool = False
    """Whether the double precision arithmetic around the layers was left as it is."""
    unfused: bool = False
    """Whether layers were taken out of Einsum or fused ops."""
    trimmed: bool = False
    """Whether work that no output needs was taken out."""

    def stored(self) -> dict[str, object]:
        """Without the fields that are at their defaults, which an earlier release may not know."""
        return {item.name: value for item in fields(self) if (value := getattr(self, item.name)) != item.default}

    def same_graph(self, other: "Origin") -> bool:
        return replace(self, file=other.file) == other


@dataclass(frozen=True)
class BatchSummary:
    position: int
    """Where its first sample stands in the data."""
    samples: tuple[str, ...]
    digests: tuple[int, ...]
    """A checksum of each sample's values."""

    @property
    def name(self) -> str:
        return self.samples[0] if len(self.samples) == 1 else f"{self.samples[0]} to {self.samples[-1]}"


@dataclass(frozen=True, eq=False)
class Statistics:
    origin: Origin
    tensors: dict[str, TensorStatistics]
    batches: tuple[BatchSummary, ...]
    batch_ranges: NDArray[np.float32]
    """[batch, tensor, low or high], over finite values, and NaN where there was none."""

    @property
    def sample_count(self) -> int:
        return sum(len(batch.samples) for batch in self.batches)

    def ranges(self, kept: NDArray[np.bool_] | None = None) -> dict[str, Range]:
        """The exact range, over the kept batches, of each tensor that had a finite value in one."""
        where = True if kept is None else kept[:, None]
        lows = np.fmin.reduce(self.batch_ranges[..., 0], axis=0, initial=np.nan, where=where).tolist()
        highs = np.fmax.reduce(self.batch_ranges[..., 1], axis=0, initial=np.nan, where=where).tolist()
        spans = zip(self.tensors, lows, highs, strict=True)
        return {name: Range(low + 0.0, high + 0.0) for name, low, high in spans if low <= high}


def combine(parts: Sequence[Statistics]) -> Statistics:
    """The statistics of all the parts' samples, which must be of one model."""
    first = parts[0]
    if len(parts) == 1:
        return first
    tensors = {name: reduce(operator.add, (part.tensors[name] for part in parts)) for name in first.tensors}
    batches = [batch for part in parts for batch in part.batches]
    table = np.concatenate([part.batch_ranges for part in parts])
    return in_order(replace(first, tensors=tensors, batches=tuple(batches), batch_ranges=table))


def in_order(statistics: Statistics) -> Statistics:
    keys = [(batch.position, batch.samples, batch.digests) for batch in statistics.batches]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    batches = tuple(statistics.batches[index] for index in order)
    return replace(statistics, batches=batches, batch_ranges=statistics.batch_ranges[order])
