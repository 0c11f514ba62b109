"""How much each matrix moves a model's logits when it alone is rounded, as a KL divergence."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from calib.collect.hessians import Runs, SourceHessians
from calib.encode.matrices import encode_group
from calib.encode.mix import relative_error
from calib.graph.edit import Editor, tidy
from calib.graph.matrices import Matrix, MatrixGraph, by_source
from calib.graph.walk import name_of
from calib.numerics.compensation import USUAL_BLOCK
from calib.numerics.rounding import Format
from calib.numerics.weights import Floats, GridSpec, chunks
from calib.plan.half import fits_half
from calib.plan.matrix_plan import MatrixPlan
from calib.progress import Progress
from calib.rewrite.matrices import with_matrices
from calib.runtime.cluster import map_job
from calib.runtime.machine import Machine
from calib.runtime.session import OnDemand, PackedModel, pack, unpack
from calib.runtime.stages import StagedModel, Values, run_stagewise, stage_session

# The likeliest tokens hold nearly all the probability, at a hundredth of the memory.
_LIKELIEST = 512
_SOURCES_PER_STAGE = 2
_PROBED = Format(4, USUAL_BLOCK, expanded=True)
# Other inputs may reach further than the probes, in either direction.
_HALF_MARGINS = (1 / 4, 4)


def measure_sensitivities(
    graph: MatrixGraph,
    runs: Runs,
    hessians: SourceHessians,
    machine: Machine,
    progress: Progress,
    matrices: list[Matrix],
) -> Iterator[tuple[str, float, int]]:
    """Each matrix's rounding error is added to its result, and the rest of the model runs in float from there.

    It gives each one's name, its divergence as if it had 4 bits in blocks, and the rows that this is summed over.
    """
    model = _only_logits(runs)
    inlets = _add_inlets(model, matrices)
    feeds = [probe | dict.fromkeys(inlets.values(), np.zeros((), np.float32)) for probe in runs.probes]
    sources = frozenset(matrix.source for matrix in matrices if matrix.product)
    staged = _staged(model, sources, machine.provider)
    expected = [_Prediction(staged.finish(feed)[staged.outputs[0]]) for feed in feeds]
    job = _TrialJob(
        OnDemand(staged), None if machine.scheduler is None else pack(model), sources, machine.provider, expected
    )
    trials = _MatrixTrials(staged, feeds, graph.tokens, inlets, hessians).of(matrices)
    rows = sum(len(prediction.chances) for prediction in expected)
    for done, (name, divergence) in enumerate(map_job(job, trials, machine), 1):
        yield name, divergence / relative_error(_PROBED), rows
        progress("Measuring each layer's sensitivity", done, len(matrices))


class Probes:
    """Runs whole plans on the probes."""

    def __init__(self, graph: MatrixGraph, runs: Runs, machine: Machine) -> None:
        self._graph, self._runs, self._machine = replace(graph, model=_only_logits(runs)), runs, machine

    def divergence(self, plan: MatrixPlan) -> float:
        """For each row."""
        session = stage_session(with_matrices(self._graph, plan), self._machine.provider)
        logits = (session.run(probe)[session.outputs[0]] for probe in self._runs.probes)
        total = sum(map(_Prediction.divergence, self._expected, logits))
        return total / sum(len(prediction.chances) for prediction in self._expected)

    def fitting_half(self, plan: MatrixPlan) -> frozenset[str]:
        """The matrices in blocks whose kernels take and give only numbers that float16 holds."""
        model = with_matrices(self._graph, plan)
        names = {name for name, rounded in plan.rounded.items() if rounded.format.scales_blocks}
        kernels = [node for node in model.graph if node.name in names and node.domain]
        editor, peaks = Editor(model), {}
        for node in kernels:
            sizes = (editor.op(model.graph, "Abs", value) for value in (node.inputs[0], node.outputs[0]))
            peaks[name_of(node)] = [editor.op(model.graph, "ReduceMax", size, keepdims=0) for size in sizes]
            model.graph.outputs.extend(peaks[name_of(node)])
        session = stage_session(model, self._machine.provider)
        seen = [session.run(probe) for probe in self._runs.probes]
        found = {name: [max(run[name_of(one)] for run in seen) for one in pair] for name, pair in peaks.items()}
        return frozenset(
            name for name, pair in found.items() if all(map(fits_half, np.outer(pair, _HALF_MARGINS).ravel()))
        )

    @cached_property
    def _expected(self) -> list["_Prediction"]:
        sources = {matrix.source for matrix in self._graph.matrices}
        outputs = run_stagewise(self._graph.model, sources, self._runs.probes, self._machine)
        return [_Prediction(values[self._runs.logits or ""]) for values in outputs]


def _only_logits(runs: Runs) -> ir.Model:
    model = runs.model.clone()
    for value in [value for value in model.graph.outputs if runs.logits not in (None, value.name)]:
        model.graph.outputs.remove(value)
    tidy(model)
    return model


def _add_inlets(model: ir.Model, matrices: list[Matrix]) -> dict[str, str]:
    """For each of the matrices' nodes, the name of a new input that is added to its result."""
    editor, nodes, inlets = Editor(model), {node.name: node for node in model.graph}, {}
    for node in (nodes[node.name] for matrix in matrices for node in matrix.nodes):
        inlet = ir.val(editor.names.fresh("error"), ir.DataType.FLOAT)
        model.graph.inputs.append(inlet)
        total = editor.node(model.graph, "Add", [node.outputs[0], inlet])
        editor.hand_over(node.outputs[0], total.outputs[0], keep=[total])
        node.append(total)
        inlets[name_of(node)] = name_of(inlet)
    return inlets


def _staged(model: ir.Model, sources: frozenset[str], provider: str) -> StagedModel:
    return StagedModel(model, sources, hooks_per_stage=_SOURCES_PER_STAGE, provider=provider)


class _Prediction:
    """The float model's likeliest classes in each row."""

    def __init__(self, logits: Any) -> None:
        rows = logits.reshape(-1, logits.shape[-1])
        kept = min(_LIKELIEST, rows.shape[1])
        self.tokens = np.stack([np.argpartition(row, -kept)[-kept:].copy() for row in rows])
        self.logits = np.take_along_axis(rows, self.tokens, 1).astype(np.float64)
        weights = np.exp(self.logits - self.logits.max(1, keepdims=True))
        self.chances = weights / weights.sum(1, keepdims=True)

    def divergence(self, logits: Any) -> float:
        shifts = np.take_along_axis(logits.reshape(-1, logits.shape[-1]), self.tokens, 1) - self.logits
        shifts -= (self.chances * shifts).sum(1, keepdims=True)
        total = np.log((self.chances * np.exp(np.minimum(shifts, 50))).sum(1)).sum()
        return max(0.0, float(np.nan_to_num(total, nan=50.0 * len(shifts))))


Trial = tuple[str, int, list[Values]]
"""A matrix's name, the stage to start at, and for each probe the tensors that it needs."""


@dataclass
class _TrialJob:
    staged: OnDemand[StagedModel]
    packed: PackedModel | None
    sources: frozenset[str]
    provider: str
    expected: list[_Prediction]

    def _load(self) -> StagedModel:
        assert self.packed is not None
        return _staged(unpack(self.packed), self.sources, self.provider)

    def __call__(self, trial: Trial) -> tuple[str, float]:
        model = self.staged.get(self._load)
        name, start, states = trial
        logits = (model.finish(live, start)[model.outputs[0]] for live in states)
        return name, sum(map(_Prediction.divergence, self.expected, logits))


@dataclass
class _MatrixTrials:
    staged: StagedModel
    feeds: list[Values]
    tokens: str
    inlets: Mapping[str, str]
    hessians: SourceHessians

    def of(self, matrices: list[Matrix]) -> Iterator[Trial]:
        groups, states = by_source(matrices), self.feeds
        for group in groups.values():
            if group[0].product is None:
                yield from self._of_group(group, 0, states, [])
        for index, stage in enumerate(self.staged.stages[:-1]):
            after = [stage.run(live) for live in states]
            for source in stage.hooks:
                yield from self._of_group(groups[source], index, states, [values[source] for values in after])
            states = [stage.carry(values) for values in after]
        for source in (last := self.staged.stages[-1]).hooks:
            inputs = [last.run(live)[source] for live in states]
            yield from self._of_group(groups[source], len(self.staged.stages) - 1, states, inputs)

    def _of_group(self, group: list[Matrix], start: int, states: list[Values], inputs: list[Floats]) -> Iterator[Trial]:
        rounded, rotation = encode_group(group, {one.name: _PROBED for one in group}, self.hessians, GridSpec())
        for matrix in group:
            error = rounded[matrix.name].decoded()
            if rotation:
                for part in chunks(error):
                    error[part] = rotation.undone(error[part])
            error -= matrix.rows()
            trial = [dict(live) for live in (self.feeds if matrix.lookup else states)]
            for index, live in enumerate(trial):
                if matrix.product:
                    live[self.inlets[name_of(matrix.product)]] = inputs[index] @ error.T
                if matrix.lookup:
                    live[self.inlets[name_of(matrix.lookup)]] = error[live[self.tokens][0]]
            yield matrix.name, 0 if matrix.lookup else start, trial
