"""The Hessians of a graph's matrices, gathered a few layers at a time.

A matrix's Hessian is the sum, over all the rows that it multiplies, of the products of their channels.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np
import onnx_ir as ir

from calib.errors import InputError
from calib.graph.matrices import MatrixGraph
from calib.numerics.weights import Floats
from calib.progress import Progress
from calib.runtime.cluster import map_job
from calib.runtime.machine import Machine
from calib.runtime.session import OnDemand, PackedModel, RuntimeRefusal, Session, pack, unpack
from calib.runtime.stages import Values, stage_session, stages_of

_SOURCES_PER_STAGE = 4
# A first token can be a thousand times the size of the others. A row counts for this many times their median at most.
_LOUDEST_ROW = 8

Reading = list[Values]
"""Calls that are run one after another. Between two stages, it holds the tensors that each still needs."""


@dataclass(frozen=True)
class Runs:
    """How a graph is run on its calibration samples."""

    model: ir.Model
    """A form of the graph in which every matrix multiplies every row."""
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


def collect_hessians(
    graph: MatrixGraph, runs: Runs, wanted: Collection[str], machine: Machine, progress: Progress
) -> Iterator[tuple[str, Floats]]:
    """Those of the `wanted` sources. The graph is cut behind all, so that each sum is the same whichever are wanted."""
    sources, readings, done = {matrix.source for matrix in graph.matrices if matrix.product}, list(runs.readings), 0
    for name in sorted(sources & readings[0][0].keys() & {*wanted}):  # no stage makes an input
        rows = (np.concatenate([live[name].reshape(-1, live[name].shape[-1]) for live in one]) for one in readings)
        yield name, reduce(np.add, map(_hessian, rows))
        done += 1
    for stage in stages_of(runs.model, sources, _SOURCES_PER_STAGE, machine.provider):
        carried = stage.carried - {runs.logits, *runs.state.values()}
        hooks = tuple(name for name in stage.hooks if name in wanted)
        job = _StageJob(OnDemand(stage.session), machine.provider, stage.inputs, hooks, carried, runs.state)
        job = job if machine.scheduler is None else replace(job, packed=pack(stage.model))
        totals: dict[str, Floats] = {}
        try:
            for index, (reading, parts) in enumerate(map_job(job, iter(readings), machine)):
                readings[index] = reading
                for name, part in parts.items():
                    totals[name] = np.add(part, totals.get(name, 0), out=part if part.flags.writeable else None)
        except RuntimeRefusal as refusal:
            fix = "For text, check that the tokenizer is the model's own, and --max-length within its context."
            raise InputError(graph.path, f"it fails on the samples ({refusal})", fix) from refusal
        del stage, job
        for name, total in totals.items():
            if not np.isfinite(total).all():
                raise InputError(graph.path, f"{name} holds NaN or infinity on these samples", "Export it in float32.")
            yield name, total
        done += len(totals)
        progress("Collecting", done, len(wanted))
        if done == len(wanted):
            break


@dataclass
class _StageJob:
    session: OnDemand[Session]
    provider: str
    inputs: tuple[str, ...]
    hooks: tuple[str, ...]
    carried: frozenset[str]
    state: Mapping[str, str]
    packed: PackedModel | None = None
    """For a cluster's worker."""

    def _load(self) -> Session:
        assert self.packed is not None
        return stage_session(unpack(self.packed), self.provider)

    def __call__(self, reading: Reading) -> tuple[Reading, dict[str, Floats]]:
        session = self.session.get(self._load)
        after, state, seen = [], Values(), []
        for live in reading:
            outputs = session.run({name: state.get(name, live[name]) for name in self.inputs})
            state = {name: outputs[filler] for name, filler in self.state.items() if filler in outputs}
            after.append({name: value for name, value in (live | outputs).items() if name in self.carried})
            seen.append([outputs[name].reshape(-1, outputs[name].shape[-1]) for name in self.hooks])
        return after, {name: _hessian(np.concatenate(rows)) for name, *rows in zip(self.hooks, *seen, strict=True)}


def _hessian(rows: Floats) -> Floats:
    sizes = np.linalg.norm(rows, axis=1)
    most = _LOUDEST_ROW * np.median(sizes) if len(rows) else 0  # an expert may have been given no token
    if most > 0:
        rows *= (most / np.maximum(sizes, most))[:, None]
    return rows.T @ rows
