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
from calib.rewrite.blocked import keep_blocked
from calib.rewrite.half import to_half
from calib.rewrite.weights import WeightWriter
from calib.targets.cpu import CPU
from calib.targets.ort_fusions import keep_in_float, unshare_weights
from calib.targets.target import METADATA_KEY


def apply_plan(placement: Placement, encoding: Encoding) -> None:
    """Edit the model that `placement` was made for."""
    model, layers, target = placement.topology.model, placement.topology.layers, placement.target
    editor = Editor(model)
    in_float = [layer.node for layer in layers if layer not in placement.integer_layers]
    for node in model.graph.all_nodes():
        if name_of(node) in placement.plan.excluded or (op_of(node) in OPS and not OPS[op_of(node)].is_safe(node)):
            in_float.append(node)
    barriers = [
        target.integer_barrier(layer, placement.scheme(layer))
        for layer in layers
        if target.integer_barrier and placement.form(layer) is Form.STATIC
    ]
    halves = placement.half_nodes()
    weights, activations = WeightWriter(editor, encoding, target), ActivationWriter(editor, placement)
    activations.write()
    weights.write(activations.output_gains)
    keep_in_float(editor, dict.fromkeys(in_float), target.float_barrier)
    for add_barrier in barriers:
        add_barrier(editor)
    if target.blocks_channels and not halves:
        keep_blocked(editor, [layer for layer in layers if layer not in placement.integer_layers])
    to_half(editor, halves, with_quantizers=target.half_quantizers)
    target.work_around(model)
    if target.name != CPU.name:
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
