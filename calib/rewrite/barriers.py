"""Keeping ONNX Runtime from quantizing what the plan leaves in float.

It turns any node that stands between a DequantizeLinear and a QuantizeLinear into an integer kernel, and gives float
weights one scale for the whole tensor. A Sum of one input is the one no-op that it neither removes nor looks through.
"""

from collections.abc import Iterable

import onnx_ir as ir

from calib.graph.edit import Editor
from calib.graph.ops import Role, data_inputs, role_of
from calib.graph.walk import graph_of, op_of, stored


def keep_in_float(editor: Editor, nodes: Iterable[ir.Node]) -> None:
    for node in nodes:
        is_layer = role_of(node) is Role.LAYER
        inputs = [value for value in (data_inputs(node) if role_of(node) else node.inputs[:1]) if value is not None]
        dequantized = [value for value in inputs if _is_dequantized(value)]
        if dequantized and (_gets_quantized(node.outputs[0]) or (is_layer and len(dequantized) > 1)):
            barrier = editor.op(graph_of(node), "Sum", dequantized[0])
            node.replace_input_with(list(node.inputs).index(dequantized[0]), barrier)


def _is_dequantized(value: ir.Value) -> bool:
    while (node := value.producer()) is not None and role_of(node) is Role.PASS_THROUGH:
        value = data_inputs(node)[0]
    return node is not None and op_of(node) == "DequantizeLinear" and stored(node.inputs[0]) is None


def _gets_quantized(value: ir.Value) -> bool:
    pending = [value]
    while pending:
        for reader in pending.pop().consumers():
            if op_of(reader) == "QuantizeLinear":
                return True
            # ONNX Runtime folds arithmetic with a constant into the layer before it looks for a quantizer.
            folds = op_of(reader) in ("Add", "Mul") and any(stored(other) is not None for other in reader.inputs)
            if folds or role_of(reader) in (Role.CLAMP, Role.PASS_THROUGH):
                pending += reader.outputs
    return False
