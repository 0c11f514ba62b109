"""Keeping ONNX Runtime's fusions from overruling the plan.

A Sum of one input is the cheapest no-op that it neither removes nor looks through.
"""

import numpy as np
import onnx_ir as ir

from calib.graph.edit import Editor, tidy
from calib.graph.layers import Kind, Layer
from calib.graph.ops import Role, data_inputs, role_of
from calib.graph.walk import constant, graph_of, input_of, name_of, op_of, operand, other_operand, sole_reader, stored
from calib.targets.passes import Lowering
from calib.targets.qdq import is_weight


def keep_in_float(lowering: Lowering, barrier: tuple[str, int] = ("Sum", 1)) -> None:
    """A node between a DequantizeLinear and a QuantizeLinear would be made an integer kernel, with one weight scale.

    `barrier` is the no-op's type and how often it reads its input.
    """
    for node in lowering.float_nodes:
        is_layer = role_of(node) is Role.LAYER
        inputs = [value for value in (data_inputs(node) if role_of(node) else node.inputs[:1]) if value is not None]
        dequantized = [value for value in inputs if _is_dequantized(value)]
        if dequantized and (_gets_quantized(node.outputs[0]) or (is_layer and len(dequantized) > 1)):
            _part(lowering.editor, dequantized[0], node, *barrier)


def keep_integer(lowering: Lowering) -> None:
    """Keep static products from being merged into kernels that compute something else."""
    for layer, scheme in lowering.static_layers.items():
        reader = sole_reader(layer.result)
        if scheme.bits > 8 and layer.kind is Kind.LINEAR:
            _part(lowering.editor, operand(layer.node, 1), layer.node)  # MatMulNBits would round its input to 8 bits
        if scheme.bits > 8 or reader is None or layer.kind not in (Kind.LINEAR, Kind.PRODUCT):
            continue
        if _makes_float_gemm(layer, reader) or (role_of(reader) is Role.CLAMP and not _is_absorbed(reader)):
            _part(lowering.editor, layer.result, reader)


def _part(editor: Editor, value: ir.Value, reader: ir.Node, op_type: str = "Sum", reads: int = 1) -> None:
    barrier = editor.op(graph_of(reader), op_type, *[value] * reads)
    barrier.shape = value.shape
    reader.replace_input_with(list(reader.inputs).index(value), barrier)


def _makes_float_gemm(layer: Layer, reader: ir.Node) -> bool:
    """A MatMul and the Add behind it become a Gemm, which is an integer kernel only if it adds an int32 bias."""
    if op_of(layer.node) != "MatMul" or layer.bias_add is not None or op_of(reader) != "Add":
        return False
    shapes = layer.inputs[0].shape, other_operand(reader, layer.result).shape
    return not all(shape is not None and len(shape) > 2 for shape in shapes)


def _is_absorbed(clamp: ir.Node) -> bool:
    quantizer = sole_reader(clamp.outputs[0])
    if quantizer is None or op_of(quantizer) != "QuantizeLinear" or op_of(clamp) != "Relu":
        return False
    zero_point = constant(input_of(quantizer, 2))
    return zero_point is not None and bool((zero_point == np.iinfo(zero_point.dtype).min).all())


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


def unshare_weights(model: ir.Model, *, only_zero_points: bool) -> None:
    """Under `session.x64quantprecision`, a model does not load if two nodes read the same int8 weight or zero point."""
    editor, seen = Editor(model), set()
    for node in model.graph.all_nodes():
        weight, zero_point = {"DequantizeLinear": (0, 2), "MatMulInteger": (1, 3)}.get(op_of(node), (None, None))
        if weight is None or zero_point is None or not is_weight(operand(node, weight)):
            continue
        for index in (zero_point,) if only_zero_points else (weight, zero_point):
            if (value := input_of(node, index)) is None or not is_weight(value):
                continue
            source = _unturned(value)
            if (tensor := stored(source)) is None or tensor.dtype == ir.DataType.INT8:
                if source in seen:
                    node.replace_input_with(index, _copy(editor, value))
                seen.add(source)
    if not only_zero_points:
        tidy(model)


def _unturned(value: ir.Value) -> ir.Value:
    while (node := value.producer()) is not None and op_of(node) in ("Transpose", "Flatten", "Reshape"):
        value = operand(node, 0)
    return value


def _copy(editor: Editor, value: ir.Value) -> ir.Value:
    """From a constant of its own, or the runtime would see that the two are one."""
    if (node := value.producer()) is None:
        return editor.constant(name_of(value), np.asarray(constant(value)))
    return editor.op(graph_of(node), node.op_type, _copy(editor, operand(node, 0)), *node.inputs[1:], **node.attributes)
