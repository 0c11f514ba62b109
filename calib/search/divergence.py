"""How much each matrix moves a model's logits when it alone is rounded, as a KL divergence."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from calib.collect.hessians import SourceHessians
from calib.encode.matrices import encode_group
from calib.encode.mix import relative_error
from calib.graph.edit import Editor
from calib.graph.matrices import Matrix, MatrixGraph, by_source
from calib.graph.walk import name_of
from calib.numerics.compensation import USUAL_BLOCK
from calib.numerics.rounding import Format
from calib.numerics.weights import Floats, GridSpec, chunks
from calib.runtime.cluster import map_job
from calib.runtime.machine import Machine
from calib.runtime.stages import StagedModel, Values

# The likeliest tokens hold nearly all the probability, at a hundredth of the memory.
_LIKELIEST = 512
_SOURCES_PER_STAGE = 2
_PROBED = Format(4, USUAL_BLOCK, expanded=True)

_Trial = tuple[str, int, list[Values]]
"""A matrix's name, the stage to start at, and for each probe the tensors that it needs."""


class Likeliest:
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


def measure_sensitivities(
    graph: MatrixGraph, probes: list[Values], hessians: SourceHessians, matrices: list[Matrix], machine: Machine
) -> Iterator[tuple[str, float, int]]:
    """Each matrix's rounding error is added to its result, and the rest of the model runs in float from there.

    It gives each one's name, its divergence as if it had 4 bits in blocks, and the rows that this is summed over.
    The graph's only output must be its logits.
    """
    model, groups = graph.model.clone(), by_source(matrices)
    inlets = _add_inlets(model, matrices)
    feeds = [probe | dict.fromkeys(inlets.values(), np.zeros((), np.float32)) for probe in probes]
    staged = StagedModel(
        model, groups.keys() & graph.widths, hooks_per_stage=_SOURCES_PER_STAGE, provider=machine.provider
    )
    expected = [Likeliest(staged.finish(feed)[staged.outputs[0]]) for feed in feeds]

    def of_group(group: list[Matrix], start: int, before: list[Values], after: list[Values]) -> Iterator[_Trial]:
        for matrix, error in _rounding_errors(group, hessians):
            states = [dict(live) for live in (feeds if matrix.lookup else before)]
            for live, values in zip(states, after, strict=True):
                if matrix.product:
                    live[inlets[name_of(matrix.product)]] = values[matrix.source] @ error.T
                if matrix.lookup:
                    live[inlets[name_of(matrix.lookup)]] = error[live[graph.tokens][0]]
            yield matrix.name, 0 if matrix.lookup else start, states

    def trials() -> Iterator[_Trial]:
        before, hooked = feeds, {source for stage in staged.stages for source in stage.hooks}
        for source in (source for source in groups if source not in hooked):  # tables, and products of an input
            yield from of_group(groups[source], 0, feeds, feeds)
        for index, stage in enumerate(staged.stages):
            after = [stage.run(live) for live in before]
            for source in stage.hooks:
                yield from of_group(groups[source], index, before, after)
            before = [stage.carry(values) for values in after]

    for name, divergence in map_job(partial(_run_trial, staged, expected), trials(), machine):
        yield name, divergence / relative_error(_PROBED), sum(len(one.chances) for one in expected)


def _run_trial(model: StagedModel, expected: list[Likeliest], trial: _Trial) -> tuple[str, float]:
    name, start, states = trial
    logits = (model.finish(live, start)[model.outputs[0]] for live in states)
    return name, sum(map(Likeliest.divergence, expected, logits))


def _rounding_errors(group: list[Matrix], hessians: SourceHessians) -> Iterator[tuple[Matrix, Floats]]:
    rounded, rotation = encode_group(group, {one.name: _PROBED for one in group}, hessians, GridSpec())
    for matrix in group:
        error = rounded[matrix.name].decoded()
        if rotation:
            for part in chunks(error):
                error[part] = rotation.undone(error[part])
        error -= matrix.rows()
        yield matrix, error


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
