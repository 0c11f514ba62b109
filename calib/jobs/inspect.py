"""Looking at single tensors, in a statistics file or as a model runs."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from calib.collect import hessian_file
from calib.collect.collector import gather
from calib.collect.file import load_statistics
from calib.collect.statistics import Statistics
from calib.collect.summary import Summary, summarize
from calib.data.dataset import Dataset
from calib.data.open import DataSource
from calib.data.options import DataOptions
from calib.errors import InputError, suggest
from calib.families.table import open_family
from calib.files import check_outputs, staged
from calib.graph.topology import Topology
from calib.graph.walk import all_values, name_of
from calib.job import Job, given_paths
from calib.numerics.fixed_range import histogram
from calib.numerics.schemes import SCHEMES, Range
from calib.plan.account import batch_parameters
from calib.runtime.machine import Machine
from calib.runtime.session import RuntimeRefusal
from calib.runtime.stages import StagedModel
from calib.strategies.float_model import FloatModel

_BINS, _SHOWN_BATCHES = 20, 24
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class BatchRow(NamedTuple):
    batch: str
    min: float
    max: float
    scale: float
    zero_point: int


@dataclass(frozen=True)
class TensorView:
    name: str
    range: Range | None
    counts: tuple[int, ...]
    """In equal bins across the range."""
    non_finite: int
    batches: tuple[BatchRow, ...]
    batches_left_out: int


@dataclass(frozen=True)
class FixedCounts:
    name: str
    offset: float
    range: float
    counts: tuple[int, ...]
    values: int


def file_summary(file: Path) -> Summary:
    """Of either kind of statistics."""
    if hessian_file.holds_hessians(file):
        return hessian_file.summarize(hessian_file.load_statistics(file))
    return summarize(load_statistics(file))


def statistics_of(
    file: Path,
    is_model: bool,
    data: DataSource,
    options: DataOptions,
    machine: Machine,
    batch_size: int,
    table: Path | None,
) -> Statistics:
    """From a statistics file, or from a pass of a model over `data`. `table` is a file that is going to be written."""
    if not is_model:
        check_outputs(given_paths(table), [file])
        if hessian_file.holds_hessians(file):
            raise InputError(file, "a language model's statistics hold no histograms", "Leave out --tensor and --csv.")
        return load_statistics(file)
    family = open_family(file, Job(data=data, data_options=options))
    check_outputs(given_paths(table), [*family.files, *given_paths(data)])
    samples = family.dataset(gated=False)
    prepared, origin = family.fed_graph.prepared_for(samples)
    return gather(Topology(prepared.model), origin, samples, machine, batch_size=batch_size)


def view_tensor(statistics: Statistics, name: str, scheme: str, bins: int | None = None) -> TensorView:
    rows = list(_rows(statistics, name, scheme))
    span, found = statistics.ranges().get(name), statistics.tensors[name].histogram
    counts = tuple(found.finite.linear(span, bins or _BINS).tolist()) if span else ()
    shown = tuple(rows[:: -(-len(rows) // _SHOWN_BATCHES)]) if rows else ()
    return TensorView(name, span, counts, found.non_finite, shown, len(rows) - len(shown))


def write_batch_table(statistics: Statistics, path: Path, scheme: str, name: str | None = None) -> None:
    """Each batch's range and parameters as CSV, for one tensor or for all."""
    with staged(path) as draft, draft.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        writer.writerow(["tensor", *BatchRow._fields])
        for tensor in statistics.tensors if name is None else [name]:
            writer.writerows(
                [_as_text(tensor), _as_text(row.batch), *row[1:]] for row in _rows(statistics, tensor, scheme)
            )


def count_tensor(
    model: Path,
    data: DataSource,
    name: str,
    bins: int,
    offset: float,
    width: float,
    options: DataOptions,
    machine: Machine,
) -> FixedCounts:
    """Exact counts, in a fixed range, of any tensor of the model as it was exported."""
    counts, values = histogram([], bins, offset, width), 0
    family = open_family(model, Job(data=data, data_options=options))
    for array in _values_of(family.fed_graph, family.dataset(gated=False), name, machine):
        counts += histogram(array, bins, offset, width)
        values += array.size
    return FixedCounts(name, offset, width, tuple(counts.tolist()), values)


def _values_of(
    source: FloatModel, samples: Dataset, name: str, machine: Machine
) -> Iterator[np.typing.NDArray[np.generic]]:
    model = source.graph
    model.graph.sort()
    visible = [
        name_of(value) for value in all_values(model) if value.graph is model.graph and not value.is_initializer()
    ]
    if name not in visible:
        raise InputError("--tensor", f"the model's top-level graph computes no tensor {name!r}", suggest(name, visible))
    try:
        staged_model = StagedModel(model, [name], provider=machine.provider)
    except RuntimeRefusal as refusal:
        raise refusal.of_model(source.path) from refusal
    for sample in samples:
        try:
            steps = (values[name] for stage, values in staged_model.steps(sample.feed) if name in stage.hooks)
            array = np.asarray(sample.feed[name] if name in sample.feed else next(steps))
        except RuntimeRefusal as refusal:
            raise refusal.of_sample(sample.name) from refusal
        if array.dtype.kind not in "fiub":
            raise InputError("--tensor", f"{name!r} does not hold numbers", "Choose another tensor.")
        yield array


def _rows(statistics: Statistics, name: str, scheme: str) -> Iterator[BatchRow]:
    if name not in statistics.tensors:
        raise InputError("--tensor", f"there are no statistics of {name!r}", suggest(name, statistics.tensors))
    ranges = statistics.batch_ranges[:, list(statistics.tensors).index(name)]
    found = batch_parameters(ranges, SCHEMES[scheme], np.arange(len(ranges)))
    names = (statistics.batches[index].name for index in found.batch)
    return map(BatchRow, names, found.min, found.max, found.scale, found.zero_point)


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if cell.startswith(_FORMULA_STARTS) else cell
