"""The statistics file: a NumPy archive of plain arrays, with a JSON header. `docs/formats.md` describes it."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from calib.archive import write_archive
from calib.collect.statistics import BatchSummary, ChannelStatistics, Origin, Statistics, TensorStatistics
from calib.collect.validation import AGAIN, check_sound
from calib.files import staged
from calib.formats import STATISTICS_FORMAT, STATISTICS_VERSION
from calib.numerics.histogram import Histogram
from calib.numerics.sums import ExactSums
from calib.stored import StoredFile

_TYPES: dict[str, type[np.generic]] = {
    "keys": np.uint16,
    "counts": np.int64,
    "bounds": np.float32,
    "limbs": np.int64,
    "sums": np.int64,
}
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]


@dataclass(frozen=True)
class _Tensor:
    name: str
    bins: _Count
    channels: _Count = 0
    limbs: tuple[_Count, _Count] = (0, 0)


@dataclass(frozen=True)
class _RangesHeader:
    model: Origin
    tensors: list[_Tensor]
    batches: list[tuple[_Count, tuple[str, ...], tuple[int, ...]]]


def save_statistics(statistics: Statistics, path: Path) -> None:
    _save(statistics, path, {}, level=1)


def save_checkpoint(statistics: Statistics, path: Path, job: Mapping[str, object]) -> None:
    """Not compressed, since the pass waits for it."""
    _save(statistics, path, {"job": job}, level=0)


def _save(statistics: Statistics, path: Path, extra: Mapping[str, object], level: int) -> None:
    pieces: dict[str, list[NDArray[Any]]] = {name: [np.empty(0, dtype)] for name, dtype in _TYPES.items()}
    described = []
    for name, tensor in statistics.tensors.items():
        pieces["keys"].append(tensor.histogram.keys)
        pieces["counts"].append(tensor.histogram.counts)
        entry: dict[str, object] = {"name": name, "bins": len(tensor.histogram.keys)}
        if channels := tensor.channels:
            pieces["bounds"] += [channels.lows.ravel(), channels.highs.ravel()]
            pieces["limbs"] += [channels.sums.limbs, channels.squares.limbs]
            pieces["sums"] += [channels.sums.values.ravel(), channels.squares.values.ravel()]
            entry |= {
                "channels": channels.lows.shape[1],
                "limbs": [len(channels.sums.limbs), len(channels.squares.limbs)],
            }
        described.append(entry)
    batches = [[batch.position, batch.samples, batch.digests] for batch in statistics.batches]
    header = {"format": STATISTICS_FORMAT, "version": STATISTICS_VERSION, "model": statistics.origin.stored(), **extra}
    text = json.dumps(header | {"tensors": described, "batches": batches})
    arrays = {name: np.concatenate(parts) for name, parts in pieces.items()}
    arrays |= {"header": np.frombuffer(text.encode(), np.uint8), "batch_ranges": statistics.batch_ranges}
    with staged(path) as draft:
        write_archive(draft, arrays.items(), level)


def load_statistics(path: Path) -> Statistics:
    return load_with_header(path)[0]


def load_with_header(path: Path) -> tuple[Statistics, dict[str, Any]]:
    stored = StoredFile(path, "a statistics file", AGAIN)
    keys = stored.parse(stored.member("header"), STATISTICS_FORMAT, STATISTICS_VERSION)
    arrays = stored.arrays(_TYPES | {"batch_ranges": np.float32})
    header = stored.check(keys, _RangesHeader, "header")
    streams = {name: _Stream(stored, name, array) for name, array in arrays.items()}
    tensors = {entry.name: _read_tensor(entry, streams) for entry in header.tensors}
    table = streams["batch_ranges"].take(len(header.batches), len(tensors), 2)
    for stream in streams.values():
        stream.close()
    statistics = Statistics(header.model, tensors, tuple(BatchSummary(*batch) for batch in header.batches), table)
    check_sound(path, statistics)
    return statistics, keys


class _Stream:
    """An array that the header shares out among the tensors."""

    def __init__(self, stored: StoredFile, name: str, array: NDArray[Any]) -> None:
        self._array, self._taken = array.ravel(), 0
        self._misfit = stored.invalid(name, "the number of values is not what the header says")

    def take(self, *shape: int) -> NDArray[Any]:
        start, self._taken = self._taken, self._taken + math.prod(shape)
        if self._taken > len(self._array):
            raise self._misfit
        return self._array[start : self._taken].reshape(shape)

    def close(self) -> None:
        if self._taken < len(self._array):
            raise self._misfit


def _read_tensor(entry: _Tensor, streams: Mapping[str, _Stream]) -> TensorStatistics:
    histogram = Histogram(streams["keys"].take(entry.bins), streams["counts"].take(entry.bins))
    if not entry.channels:
        return TensorStatistics(histogram, None)
    lows, highs = streams["bounds"].take(2, 2, entry.channels)
    sums, squares = (
        ExactSums(streams["limbs"].take(rows), streams["sums"].take(rows, entry.channels)) for rows in entry.limbs
    )
    return TensorStatistics(histogram, ChannelStatistics(lows, highs, sums, squares))
