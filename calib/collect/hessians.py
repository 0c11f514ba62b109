"""The Hessians of a graph's matrices, gathered a few layers at a time.

A matrix's Hessian is the sum, over all the rows that it multiplies, of the products of their channels.
"""

import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import takewhile

import numpy as np
import onnx_ir as ir

from calib.collect.cache import Cache
from calib.errors import InputError
from calib.graph.matrices import MatrixGraph
from calib.numerics.weights import Floats
from calib.progress import Progress
from calib.runtime.cluster import map_job
from calib.runtime.machine import Machine
from calib.runtime.session import RuntimeRefusal
from calib.runtime.stages import Stage, Values, stages_of

_SOURCES_PER_STAGE = 4
# A first token can be a thousand times the size of the others. A row counts for this many times their median at most.
_LOUDEST_ROW = 8
# The tensors between two stages can take a gigabyte, so they are saved no more often than this.
_PLACE_SECONDS = 10.0

Reading = list[Values]
"""Calls that are run one after another. Between two stages, it holds the tensors that each still needs."""


@dataclass(frozen=True)
class Runs:
    """How a graph is run on its calibration samples."""

    graph: MatrixGraph
    """In a form in which every matrix multiplies every row."""
    readings: list[Reading]
    rows: int
    """How many they bring between them. In a language model, a row is a token."""
    probes: list[Values]
    """A few short calls, on which the model can be run once for each matrix."""
    logits: str | None = None
    """The output that shows what rounding costs, if there is one."""
    state: Mapping[str, str] = field(default_factory=dict)
    """For some inputs, the output that fills them in a reading's next call."""


@dataclass(frozen=True)
class SourceHessians:
    rows: int
    of: Callable[[str], Floats]
    """By the tensor that is multiplied. They are read when asked for, since all may not fit in memory."""


def count_holding(rows: int, counts: Iterable[int]) -> int:
    """How many samples, each with its count of rows, it takes from the first on to bring so many."""
    return int(np.searchsorted(np.cumsum(list(counts)), rows)) + 1


def collect_hessians(
    runs: Runs, cache: Cache, machine: Machine, progress: Progress, *, resumable: bool = False
) -> SourceHessians:
    """Those that the cache lacks are added to it. It needs a folder, since together they can outweigh the model.

    A `resumable` pass also keeps its place there, so that the next need not run the finished stages again.
    """
    files = {source: cache.under("hessian", source) for source in runs.graph.widths}

    def read(source: str) -> Floats:
        if (kept := files[source].load(1, np.float32)) is None:
            raise InputError(cache.folder, "a file that calib had just written in it is gone", "Run it again.")
        return square_of(kept[0])

    if missing := {source for source, file in files.items() if file.load(1, np.float32) is None}:
        for done, (source, hessian) in enumerate(
            _summed(runs, missing, cache.under("place") if resumable else Cache(), machine), 1
        ):
            if not np.isfinite(hessian).all():
                cause = f"{source} holds NaN or infinity on these samples"
                raise InputError(runs.graph.path, cause, "Export it in float32.")
            files[source].save([triangle_of(hessian)])
            progress("Collecting", done, len(missing))
            if done == len(missing):
                break
    return SourceHessians(runs.rows, read)


def _summed(runs: Runs, wanted: set[str], place: Cache, machine: Machine) -> Iterator[tuple[str, Floats]]:
    """The graph is cut behind all sources, so that each sum is the same whichever are wanted."""
    (passed, readings), saved_at = _resumed(runs, wanted, place), time.monotonic()
    for name in sorted(wanted & runs.readings[0][0].keys()):  # no stage makes an input
        yield name, reduce(np.add, (_hessian([live[name] for live in reading]) for reading in runs.readings))
    for stage in stages_of(_up_to_last_source(runs.graph), runs.graph.widths, _SOURCES_PER_STAGE, machine.provider):
        if stage.hooks and passed.issuperset(stage.hooks):
            continue
        passed.update(stage.hooks)
        job = partial(_read, stage, wanted, stage.carried - {*runs.state.values()}, runs.state)
        totals: dict[str, Floats] = {}
        try:
            for index, (reading, parts) in enumerate(map_job(job, iter(readings), machine)):
                readings[index] = reading
                for name, part in parts.items():
                    totals[name] = np.add(part, totals.get(name, 0), out=part if part.flags.writeable else None)
        except RuntimeRefusal as refusal:
            fix = "For text, check that the tokenizer is the model's own, and --max-length within its context."
            raise InputError(runs.graph.path, f"it fails on the samples ({refusal})", fix) from refusal
        del stage, job
        yield from totals.items()
        if time.monotonic() - saved_at >= _PLACE_SECONDS:
            made = sorted(readings[0][0].keys() - runs.readings[0][0].keys())
            arrays = (live[name] for reading in readings for live in reading for name in made)
            place.save([np.array(sorted(passed)), np.array(made), *arrays])
            saved_at = time.monotonic()


def _resumed(runs: Runs, wanted: set[str], place: Cache) -> tuple[set[str], list[Reading]]:
    """The sources that an earlier pass is past, and the readings as it left them. It is no use past a wanted one."""
    if (kept := place.load()) is None or not wanted.isdisjoint(passed := {*kept[0].tolist()}):
        return set(), list(runs.readings)
    made, arrays = kept[1].tolist(), iter(kept[2:])
    return passed, [[feed | {name: next(arrays) for name in made} for feed in reading] for reading in runs.readings]


def _up_to_last_source(graph: MatrixGraph) -> ir.Model:
    """No Hessian needs what comes after. A language model's head alone can be a fifth of the work."""
    model, sources = graph.model.clone(), graph.widths
    for node in takewhile(lambda node: not any(one.name in sources for one in node.outputs), [*reversed(model.graph)]):
        for value in (value for value in node.outputs if value.is_graph_output()):
            model.graph.outputs.remove(value)
        model.graph.remove(node, safe=True)
    return model


def _read(
    stage: Stage, wanted: Collection[str], carried: Collection[str], fillers: Mapping[str, str], reading: Reading
) -> tuple[Reading, dict[str, Floats]]:
    """The reading as the next stage takes it, and its share of the Hessians of this one."""
    after, state, seen = [], Values(), {name: list[Floats]() for name in stage.hooks if name in wanted}
    for live in reading:
        values = stage.run(live | state)
        state = {name: values[filler] for name, filler in fillers.items() if filler in values}
        after.append({name: live.get(name, value) for name, value in values.items() if name in carried})
        for name, arrays in seen.items():
            arrays.append(values[name])
    return after, {name: _hessian(arrays) for name, arrays in seen.items()}


def _hessian(arrays: list[Floats]) -> Floats:
    rows = np.concatenate([array.reshape(-1, array.shape[-1]) for array in arrays])
    sizes = np.linalg.norm(rows, axis=1)
    most = _LOUDEST_ROW * np.median(sizes) if len(rows) else 0  # an expert may have been given no token
    if most > 0:
        rows *= (most / np.maximum(sizes, most))[:, None]
    return rows.T @ rows


def triangle_of(square: Floats) -> Floats:
    """A Hessian is symmetric, so its lower half holds it all."""
    return np.asarray(square[np.tri(len(square), dtype=bool)])


def square_of(triangle: Floats) -> Floats:
    lower = np.tri((math.isqrt(8 * len(triangle) + 1) - 1) // 2, dtype=bool)
    square = np.empty(lower.shape, np.float32)
    square[lower] = square.T[lower] = triangle
    return square
