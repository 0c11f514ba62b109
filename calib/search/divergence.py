"""How much each matrix moves a model's logits when it alone is rounded, as a KL divergence."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from calib.collect.hessian_file import MatrixSensitivity
from calib.collect.hessians import Runs, SourceHessians
from calib.encode.matrices import encode_group
from calib.graph.edit import Editor, tidy
from calib.graph.matrices import Matrix, MatrixGraph, by_source
from calib.graph.walk import name_of
from calib.numerics.weights import Floats, GridSpec, chunks
from calib.plan.matrix_formats import in_blocks
from calib.progress import Progress
from calib.runtime.cluster import map_job
from calib.runtime.machine import Machine
from calib.runtime.session import OnDemand, PackedModel, pack, unpack
from calib.runtime.stages import StagedModel, Values

# The likeliest tokens hold nearly all the probability, at a hundredth of the memory.
_LIKELIEST = 512
_SOURCES_PER_STAGE = 2


def measure_sensitivity(
    graph: MatrixGraph,
    runs: Runs,
    hessians: SourceHessians,
    machine: Machine,
    progress: Progress,
    matrices: list[Matrix],
) -> MatrixSensitivity:
    """Each matrix's rounding error is added to its result, and the rest of the model runs in float from there."""
    model = only_logits(runs)
    inlets = _add_inlets(model, matrices)
    feeds = [probe | dict.fromkeys(inlets.values(), np.zeros((), np.float32)) for probe in runs.probes]
    sources = frozenset(matrix.source for matrix in matrices if matrix.product)
    staged = _staged(model, sources, machine.provider)
    expected = [_Prediction(staged.finish(feed)[staged.outputs[0]]) for feed in feeds]
    job = _TrialJob(
        OnDemand(staged), None if machine.scheduler is None else pack(model), sources, machine.provider, expected
    )
    trials = _MatrixTrials(staged, feeds, graph.tokens, inlets, hessians).of(matrices)
    divergences: dict[str, float] = {}
    for name, divergence in map_job(job, trials, machine):
        divergences[name] = divergence
        progress("Measuring each layer's effect", len(divergences), len(matrices))
    return MatrixSensitivity(sum(len(prediction.chances) for prediction in expected), divergences)


def only_logits(runs: Runs) -> ir.Model:
    model = runs.model.clone()
    for value in [value for value in model.graph.outputs if value.name != runs.logits]:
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
        rounded, rotation = encode_group(group, {m.name: in_blocks(m, 4) for m in group}, self.hessians, GridSpec())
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
