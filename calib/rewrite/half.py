"""Putting nodes in float16, with a Cast wherever they meet a node, an input or an output that is not."""

from collections.abc import Iterable

import numpy as np
import onnx
import onnx_ir as ir

from calib.graph.edit import Editor
from calib.graph.types import tensor_type
from calib.graph.walk import constant, graph_of, name_of, op_of, operand, stored

_HALF = ir.DataType.FLOAT16


def to_half(editor: Editor, nodes: Iterable[ir.Node], *, with_quantizers: bool) -> None:
    """`nodes` compute in float32 so far. Afterwards the graph needs tidying.

    Blocked weights that they read get float16 scales, and `with_quantizers` so does every quantizer that they read.
    """
    halves, opset = dict.fromkeys(nodes), editor.model.opset_imports[""]
    halves |= dict.fromkeys(_quantizers(halves, with_quantizers))
    narrow: dict[tuple[ir.Value, ir.Graph | None], ir.Value] = {}
    for node in halves:
        for value in _float_outputs(node, opset):
            widening = editor.node(graph_of(node), "Cast", [value], to=ir.DataType.FLOAT)
            editor.hand_over(value, widening.outputs[0], keep=[widening])
            value.type = ir.TensorType(_HALF)
    for node in halves:
        for index in _float_inputs(node, opset):
            value = operand(node, index)
            key = value, None if stored(value) is not None else node.graph
            if key not in narrow:
                narrow[key] = _narrowed(editor, value, node)
            node.replace_input_with(index, narrow[key])
    for value, half in {value: half for (value, _), half in narrow.items() if half.producer() in halves}.items():
        # A tensor that now exists only in float16 keeps its name, by which reports match it with the float model's.
        if not value.uses() and not value.is_graph_output():
            value.name, half.name = half.name, value.name


def _quantizers(halves: dict[ir.Node, None], with_quantizers: bool) -> list[ir.Node]:
    sources = dict.fromkeys(value.producer() for node in halves for value in node.inputs if value is not None)
    found = [
        node
        for node in sources
        if node is not None
        and op_of(node) == "DequantizeLinear"
        and (with_quantizers or "block_size" in node.attributes)
        and not node.outputs[0].is_graph_output()
        and all(reader in halves for reader in node.outputs[0].consumers())
    ]
    partners = (operand(node, 0).producer() for node in found)
    return found + [node for node in partners if node is not None and op_of(node) == "QuantizeLinear"]


def _narrowed(editor: Editor, value: ir.Value, reader: ir.Node) -> ir.Value:
    if (array := constant(value)) is not None:
        is_scale = op_of(reader) in ("QuantizeLinear", "DequantizeLinear")
        least = np.finfo(np.float16).smallest_subnormal if is_scale else -np.inf
        return editor.constant(f"{name_of(value)}_h", np.maximum(array.astype(np.float16), np.float16(least)))
    source = value.producer()
    if source is not None and op_of(source) == "Cast" and tensor_type(source.inputs[0]) == _HALF:
        return operand(source, 0)
    return editor.op(graph_of(reader), "Cast", value, to=_HALF)


def _float_inputs(node: ir.Node, opset: int) -> list[int]:
    """Those that must have the type of the node's float result."""
    if op_of(node) in ("QuantizeLinear", "DequantizeLinear"):
        return [0, 1] if op_of(node) == "QuantizeLinear" else [1]
    schema = onnx.defs.get_schema(node.op_type, opset)
    kinds = [schema.inputs[min(index, len(schema.inputs) - 1)].type_str for index in range(len(node.inputs))]
    return [i for i, kind in enumerate(kinds) if kind == schema.outputs[0].type_str and node.inputs[i] is not None]


def _float_outputs(node: ir.Node, opset: int) -> list[ir.Value]:
    if op_of(node) == "QuantizeLinear":
        return []
    outputs = onnx.defs.get_schema(node.op_type, opset).outputs
    kinds = [outputs[min(index, len(outputs) - 1)].type_str for index in range(len(node.outputs))]
    return [value for value, kind in zip(node.outputs, kinds, strict=True) if kind == kinds[0] and value.name]
