"""The statistics file: a NumPy archive of plain arrays, with a JSON header. `docs/formats.md` describes it."""

import json
import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.archive import write_archive
from calib.collect.statistics import Batch, ChannelStatistics, Origin, Statistics, TensorStatistics, combine
from calib.errors import InputError, unreadable
from calib.files import staged
from calib.numerics.histogram import Histogram
from calib.numerics.sums import ExactSums

FORMAT, VERSION = "calib-statistics", 1
_TYPES = {"keys": np.uint16, "counts": np.int64, "bounds": np.float32, "limbs": np.int64, "sums": np.int64}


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
    header = {"format": FORMAT, "version": VERSION, "model": asdict(statistics.origin), **extra}
    text = json.dumps(header | {"tensors": described, "batches": batches})
    arrays = {name: np.concatenate(parts) for name, parts in pieces.items()}
    arrays |= {"header": np.frombuffer(text.encode(), np.uint8), "batch_ranges": statistics.batch_ranges}
    with staged(path) as draft:
        write_archive(draft, arrays.items(), level)


def load_statistics(path: Path) -> Statistics:
    return load_with_header(path)[0]


def load_with_header(path: Path) -> tuple[Statistics, dict[str, Any]]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            header = json.loads(archive["header"].tobytes())
            if header["format"] != FORMAT:
                raise ValueError(header["format"])
            if header["version"] > VERSION:
                raise InputError(path, f"a newer calib wrote it (format {header['version']})", "Upgrade calib.")
            streams = {name: _Stream(archive[name].astype(dtype, casting="safe")) for name, dtype in _TYPES.items()}
            tensors = {entry["name"]: _read_tensor(entry, streams) for entry in header["tensors"]}
            batches = tuple(Batch(int(at), tuple(names), tuple(digests)) for at, names, digests in header["batches"])
            table = archive["batch_ranges"].astype(np.float32).reshape(len(batches), len(tensors), 2)
            return Statistics(Origin(**header["model"]), tensors, batches, table), header
    except InputError:
        raise
    except OSError as error:
        raise unreadable(path, error, "Give a file from `calib collect`.") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            path, "not a statistics file, or a damaged one", "Make it again with `calib collect`."
        ) from error


def merge_files(paths: Sequence[Path]) -> Statistics:
    """Join statistics of one model, refusing any sample that would count twice."""
    total: Statistics | None = None
    counted: dict[tuple[str, int], Path] = {}
    for path in paths:
        part = load_statistics(path)
        if total and not _describe_one_model(total, part):
            cause = f"it describes another model ({part.origin.file}) than {paths[0]} does ({total.origin.file})"
            raise InputError(path, cause, "Merge only statistics of the same model file, from the same calib.")
        samples = list(_samples(part))
        for sample in filter(counted.__contains__, samples):
            cause = f"the sample {sample[0]} is also in {counted[sample]}, and would count twice"
            raise InputError(path, cause, "Give each shard once, all cut with the same N in --shard I/N.")
        counted |= dict.fromkeys(samples, path)
        total = combine([total, part]) if total else part
    if total is None:
        raise InputError("merge", "no statistics were given", "Name the files to join.")
    return total


def _describe_one_model(first: Statistics, second: Statistics) -> bool:
    return first.origin.same_graph(second.origin) and list(first.tensors) == list(second.tensors)


def _samples(statistics: Statistics) -> Iterator[tuple[str, int]]:
    """By name and content: two folders may use the same names, and two files may hold the same values."""
    return (sample for batch in statistics.batches for sample in zip(batch.samples, batch.digests, strict=True))


class _Stream:
    def __init__(self, array: NDArray[Any]) -> None:
        self._array, self._taken = array, 0

    def take(self, *shape: int) -> NDArray[Any]:
        start, self._taken = self._taken, self._taken + math.prod(shape)
        return self._array[start : self._taken].reshape(shape)


def _read_tensor(entry: Mapping[str, Any], streams: Mapping[str, _Stream]) -> TensorStatistics:
    histogram = Histogram(streams["keys"].take(entry["bins"]), streams["counts"].take(entry["bins"]))
    if "channels" not in entry:
        return TensorStatistics(histogram, None)
    width = entry["channels"]
    lows, highs = streams["bounds"].take(2, 2, width)
    sums, squares = (
        ExactSums(streams["limbs"].take(rows), streams["sums"].take(rows, width)) for rows in entry["limbs"]
    )
    return TensorStatistics(histogram, ChannelStatistics(lows, highs, sums, squares))
