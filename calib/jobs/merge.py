"""Joining the statistics of shards."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import reduce
from pathlib import Path
from typing import TypeVar

from calib.collect import hessian_file
from calib.collect.file import load_statistics, save_statistics
from calib.collect.hessian_file import MatrixStatistics
from calib.collect.statistics import Statistics, combine
from calib.collect.summary import Summary, summarize
from calib.errors import InputError
from calib.files import check_outputs

_Shard = TypeVar("_Shard", Statistics, MatrixStatistics)


def merge_statistics(files: Iterable[str | Path], output: str | Path) -> Summary:
    """Write what one pass over all the files' samples would have given. Their order makes no difference."""
    paths, output = [Path(file) for file in files], Path(output)
    check_outputs([output], paths)
    if not paths:
        raise InputError("merge", "no statistics were given", "Name the files to join.")
    if any(map(hessian_file.holds_hessians, paths)):
        hessian_file.save_statistics(hessian_file.combine(_shards(paths, hessian_file.load_statistics)), output)
        return hessian_file.summarize(hessian_file.load_statistics(output))
    statistics = reduce(lambda total, part: combine([total, part]), _shards(paths, load_statistics))
    save_statistics(statistics, output)
    return summarize(statistics)


def _shards(paths: list[Path], load: Callable[[Path], _Shard]) -> Iterator[_Shard]:
    """One at a time, refusing another model and any sample that would count twice."""
    first, counted = load(paths[0]), dict[tuple[str, Hashable], Path]()
    for index, path in enumerate(paths):
        part = load(path) if index else first
        (shapes, samples), origin = _contents(part), part.origin
        if not origin.same_graph(first.origin) or shapes != _contents(first)[0]:
            cause = f"it describes another model ({origin.file}) than {paths[0]} does ({first.origin.file})"
            raise InputError(path, cause, "Merge only statistics of the same model file, from the same calib.")
        for sample in filter(counted.__contains__, samples):
            cause = f"the sample {sample[0]} is also in {counted[sample]}, and would count twice"
            raise InputError(path, cause, "Give each shard once, all cut with the same N in --shard I/N.")
        counted |= dict.fromkeys(samples, path)
        yield part


def _contents(part: Statistics | MatrixStatistics) -> tuple[object, list[tuple[str, Hashable]]]:
    """The shapes that it holds, and each sample by name and digest: either alone may recur in other data."""
    if isinstance(part, MatrixStatistics):
        return (part.widths, part.sensitivity.divergences.keys()), [(name, key) for key, name in part.samples.items()]
    shapes = [(name, tensor.channels and tensor.channels.lows.shape[1]) for name, tensor in part.tensors.items()]
    return shapes, [sample for batch in part.batches for sample in zip(batch.samples, batch.digests, strict=True)]
