"""Editing a graph to carry out a plan."""

import onnx_ir as ir

from calib.encode.encoding import Encoding
from calib.graph.edit import Editor, tidy
from calib.graph.ops import OPS
from calib.graph.walk import name_of, op_of
from calib.plan.model import Form
from calib.plan.placement import Placement
from calib.prepare.normalize import forget_inner_shapes
from calib.rewrite.activations import ActivationWriter
from calib.rewrite.half import to_half
from calib.rewrite.weights import WeightWriter
from calib.targets.ort_fusions import unshare_weights
from calib.targets.passes import Lowering
from calib.targets.target import METADATA_KEY


def apply_plan(placement: Placement, encoding: Encoding) -> None:
    """Edit the model that `placement` was made for."""
    model, layers, target = placement.topology.model, placement.topology.layers, placement.target
    editor = Editor(model)
    float_layers = [layer for layer in layers if layer not in placement.integer_layers]
    in_float = [layer.node for layer in float_layers]
    for node in model.graph.all_nodes():
        if name_of(node) in placement.plan.excluded or (op_of(node) in OPS and not OPS[op_of(node)].is_safe(node)):
            in_float.append(node)
    static = {layer: placement.scheme(layer) for layer in layers if placement.form(layer) is Form.STATIC}
    lowering = Lowering(editor, static, float_layers, [*dict.fromkeys(in_float)], placement.half_nodes())
    weights, activations = WeightWriter(editor, encoding, target), ActivationWriter(editor, placement)
    activations.write()
    weights.write(activations.output_gains)
    for lower in target.passes.on_quantized:
        lower(lowering)
    to_half(editor, lowering.half_nodes, with_quantizers=target.accepts.half_scales)
    for finish in target.passes.on_finished:
        finish(model)
    if not target.is_native:
        model.metadata_props[METADATA_KEY] = target.name
        unshare_weights(model, only_zero_points=True)
    tidy(model)
    forget_inner_shapes(model)
    _sink_constants(model)


def _sink_constants(model: ir.Model) -> None:
    """Some of ONNX Runtime's fusions see only the constants of their own graph."""
    for name, value in list(model.graph.initializers.items()):
        graphs = {reader.graph for reader in value.consumers()}
        if len(graphs) == 1 and (graph := graphs.pop()) is not model.graph and not value.is_graph_output():
            assert graph is not None
            del model.graph.initializers[name]
            graph.register_initializer(value)
