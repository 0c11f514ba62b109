"""Where the search must know that the joined model's decoder really takes one token at a time."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from calib.families.encoder_decoder.rewrite import Rewriter
from calib.graph.edit import Editor, tidy
from calib.graph.layers import Kind, Layer
from calib.graph.walk import graph_of, name_of, op_of, operand
from calib.plan.candidates import Candidates
from calib.plan.costs import Costs
from calib.plan.model import Form, Plan
from calib.plan.observed import ObservedTensors
from calib.plan.planner import Planner
from calib.plan.settings import Settings
from calib.profile.rates import Work
from calib.rewrite.build import Built
from calib.search.evaluator import Evaluator


class SteppedCosts(Costs):
    """A layer that runs once for each token reads all its weights each time."""

    def __init__(self, observed: ObservedTensors, settings: Settings, stepped: Collection[str]) -> None:
        super().__init__(observed, settings.server.rates)
        self._stepped = stepped

    def _kernel(self, layer: Layer, form: Form) -> Work:
        once = super()._kernel(layer, form)
        if layer.name not in self._stepped or layer.kind is not Kind.LINEAR:
            return once
        steps = max(once.inputs / layer.input_channels, 1)
        return once._replace(calls=steps, weights=steps * once.weights)

    def _row_work(self, layer: Layer, form: Form) -> Iterator[Work]:
        steps = self._kernel(layer, form).calls
        return (work._replace(calls=steps * work.calls) for work in super()._row_work(layer, form))


class SystemPlanner(Planner):
    def __init__(self, rewriter: Rewriter, settings: Settings, observed: ObservedTensors) -> None:
        super().__init__(settings, observed)
        for layer, offered in self.candidates.items():
            in_decoder, is_stepped = layer.name in rewriter.joined.decoder_nodes, layer.name in rewriter.stepped
            self.candidates[layer] = _narrowed(layer, offered, in_decoder=in_decoder, is_stepped=is_stepped)
        self.costs = SteppedCosts(observed, settings, rewriter.stepped)
        self.solver = self._solver()


def _narrowed(layer: Layer, offered: Candidates, *, in_decoder: bool, is_stepped: bool) -> Candidates:
    if in_decoder and not layer.weights:
        return Candidates(offered.choices[-1:], "it would have to quantize its whole cache again for each token")
    if offered.is_forced or offered.prefers_static:
        return offered
    if any(choice.form is Form.DYNAMIC for choice in offered.choices):
        # A range that is found at run time costs a few per cent, and leaves the search half as much to measure.
        # A step has one row, so there the dynamic form already has a range for each.
        needless = (Form.STATIC, Form.PER_ROW) if is_stepped else (Form.STATIC,)
        return replace(offered, choices=tuple(choice for choice in offered.choices if choice.form not in needless))
    return offered


class SystemEvaluator(Evaluator):
    def __init__(
        self, rewriter: Rewriter, speedup: Callable[[dict[Path, ir.Model]], float], *arguments: Any, **named: Any
    ) -> None:
        """`speedup` times the graphs that the rewriter gives. The other arguments are those of `Evaluator`."""
        super().__init__(*arguments, **named)
        self._rewriter, self._timed = rewriter, speedup

    def build(self, plan: Plan, part: ir.Model | None = None) -> Built:
        built = super().build(plan, part)
        range_for_each_token(built.model, self._rewriter.stepped)
        return built

    def written(self, plan: Plan) -> list[ir.Model]:
        return list(self._graphs(plan).values())

    def speedup(self, plan: Plan) -> float:
        return self._timed(self._graphs(plan))

    def _graphs(self, plan: Plan) -> dict[Path, ir.Model]:
        return self._rewriter.build(replace(plan, roundings=self.build(plan).roundings), self.quantizer)


def range_for_each_token(model: ir.Model, stepped: Collection[str]) -> None:
    """A cached step finds the range of its one token. No integer op does that for many, so floats stand in."""
    editor = Editor(model)
    for product in [node for node in model.graph if op_of(node) == "MatMulInteger" and name_of(node) in stepped]:
        graph, quantizer = graph_of(product), operand(product, 0).producer()
        if quantizer is None or op_of(quantizer) != "DynamicQuantizeLinear":
            continue
        values, zero = operand(quantizer, 0), editor.scalar("zero", np.float32(0))
        low = editor.op(graph, "Min", editor.reduce(graph, "ReduceMin", values, [-1]), zero)
        high = editor.op(graph, "Max", editor.reduce(graph, "ReduceMax", values, [-1]), zero)
        width = editor.op(graph, "Max", editor.op(graph, "Sub", high, low), editor.scalar("least", np.float32(1e-30)))
        step = editor.op(graph, "Div", width, editor.scalar("top", np.float32(255)))
        rounded = editor.op(graph, "Mul", editor.op(graph, "Round", editor.op(graph, "Div", values, step)), step)
        # What follows the product multiplies it by the range of all tokens.
        rescaled = editor.op(graph, "Div", rounded, quantizer.outputs[1])
        weights = editor.op(graph, "Cast", operand(product, 1), to=ir.DataType.FLOAT)
        editor.replace(product, editor.op(graph, "MatMul", rescaled, weights))
    tidy(model)
