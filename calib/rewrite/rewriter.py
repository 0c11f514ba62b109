"""From a float model and a plan to the quantized model."""

from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from calib.graph.edit import Editor, tidy
from calib.graph.ops import OPS
from calib.graph.opset import WIDE_TYPES_OPSET
from calib.graph.topology import Topology
from calib.graph.walk import name_of, op_of
from calib.numerics.schemes import SCHEMES
from calib.plan.model import Form, Plan
from calib.plan.placement import Placement
from calib.prepare.normalize import forget_inner_shapes
from calib.prepare.prepared import at_opset
from calib.rewrite.activations import ActivationWriter
from calib.rewrite.barriers import keep_in_float, keep_integer, keep_wide, would_merge_into_float
from calib.rewrite.coder import Coder, Codes
from calib.rewrite.weights import WeightWriter


@dataclass(frozen=True, eq=False)
class Rewritten:
    model: ir.Model
    codes: dict[str, Codes]
    """By layer, for those with one weight."""


def rewrite(prepared: ir.Model, plan: Plan, coder: Coder | None = None) -> Rewritten:
    """`prepared` is left as it is. A layer that the plan does not name stays in float."""
    model = prepared.clone()
    placement = Placement(Topology(model), plan)
    editor = Editor(model)
    layers = placement.topology.layers
    in_float = [layer.node for layer in layers if layer not in placement.integer_layers]
    for node in model.graph.all_nodes():
        if name_of(node) in plan.excluded or (op_of(node) in OPS and not OPS[op_of(node)].is_safe(node)):
            in_float.append(node)
    static = {layer: would_merge_into_float(layer) for layer in layers if placement.form(layer) is Form.STATIC}
    weights = WeightWriter(editor, placement, coder or Coder(roundings=plan.roundings))
    codes = {
        layer.name: weights.codes[layer.weights[0].source]
        for layer in layers
        if layer.weights and placement.form(layer) is not Form.FLOAT
    }
    activations = ActivationWriter(editor, placement)
    activations.write()
    weights.write(activations.input_scales, activations.output_gains)
    keep_in_float(editor, dict.fromkeys(in_float))
    for layer, merges in static.items() if placement.target.is_onnxruntime else ():
        if placement.scheme(layer).bits > 8:
            keep_wide(editor, layer)
        else:
            keep_integer(editor, layer, merges)
    tidy(model)
    forget_inner_shapes(model)
    _sink_constants(model)
    return Rewritten(model, codes)


def with_needed_opset(path: Path, model: ir.Model, plan: Plan) -> ir.Model:
    """The prepared model, at an opset that has the plan's number formats."""
    schemes = [layer.scheme for layer in plan.layers.values() if layer.form is Form.STATIC]
    schemes += [plan.scheme] if plan.quantized_io else []
    has_int4 = any(layer.weights == "int4" and layer.form is Form.WEIGHTS for layer in plan.layers.values())
    is_wide = has_int4 or any(SCHEMES[scheme].bits > 8 for scheme in schemes)
    return at_opset(path, model, WIDE_TYPES_OPSET) if is_wide else model


def _sink_constants(model: ir.Model) -> None:
    """Some of ONNX Runtime's fusions see only the constants of their own graph."""
    for name, value in list(model.graph.initializers.items()):
        graphs = {reader.graph for reader in value.consumers()}
        if len(graphs) == 1 and (graph := graphs.pop()) is not model.graph and not value.is_graph_output():
            assert graph is not None
            del model.graph.initializers[name]
            graph.register_initializer(value)
