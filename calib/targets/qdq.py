"""Reading the quantizers of a model from any tool."""

from collections import Counter

import numpy as np
import onnx_ir as ir

from calib.graph.ops import Role, role_of
from calib.graph.walk import attribute, constant, input_of, op_of, operand, stored

_EXPANDING = ("Gather", "BitShift", "MatMulInteger", "Mul", "Round", "GatherElements", "Reshape", "Slice", "ScatterND")
_ON_WEIGHTS = frozenset({"Transpose", "Flatten", "QuantizeLinear", "Cast", "Add", *_EXPANDING})
"""What may stand between a stored weight and its reader. Runtimes fold these at load."""


def is_op(node: ir.Node | None, op_type: str) -> bool:
    """In any domain, since older tools put 16-bit quantizers in ONNX Runtime's own."""
    return node is not None and node.op_type == op_type


def is_weight(value: ir.Value) -> bool:
    """Whether it is a constant, or made from constants by the nodes that lay out, shift or expand stored weights."""
    node = value.producer()
    if node is None or node.op_type not in _ON_WEIGHTS:
        return stored(value) is not None
    return all(is_weight(one) for one in node.inputs[: 1 if node.op_type == "QuantizeLinear" else None] if one)


def quantizes_activation(node: ir.Node) -> bool:
    if is_op(node, "QuantizeLinear"):
        return not is_weight(operand(node, 0))
    return is_op(node, "DequantizeLinear") and operand(node, 0).is_graph_input()


def integer_type(node: ir.Node) -> ir.DataType:
    """Of a QuantizeLinear's output or a DequantizeLinear's input."""
    source = operand(node, 0)
    if (zero_point := stored(input_of(node, 2))) is not None:
        return zero_point.dtype
    if is_op(node, "QuantizeLinear"):
        return ir.DataType(attribute(node, "output_dtype") or ir.DataType.UINT8)
    producer = source.producer()
    return (
        integer_type(producer) if producer and is_op(producer, "QuantizeLinear") else source.dtype or ir.DataType.UINT8
    )


def has_offset(node: ir.Node) -> bool:
    zero_points = constant(input_of(node, 2))
    return zero_points is not None and bool(zero_points.astype(np.int64).any())


def dequantizer(value: ir.Value | None) -> ir.Node | None:
    node = value.producer() if value is not None else None
    return node if is_op(node, "DequantizeLinear") else None


def quantized_from(dequantize: ir.Node) -> ir.Node | None:
    """The node whose result a DequantizeLinear restores."""
    quantize = operand(dequantize, 0).producer()
    return operand(quantize, 0).producer() if quantize and is_op(quantize, "QuantizeLinear") else None


def has_many_scales(node: ir.Node) -> bool:
    scales = stored(node.inputs[1])
    return scales is not None and scales.size > 1


def float_ops(model: ir.Model) -> Counter[str]:
    """By type, the nodes that compute floats outside a pair of quantizers."""
    return Counter(node.op_type for node in model.graph.all_nodes() if _makes_floats(node) and not _is_enclosed(node))


def _makes_floats(node: ir.Node) -> bool:
    is_float = any(value.dtype is not None and value.dtype.is_floating_point() for value in node.outputs)
    return is_float and not is_op(node, "DequantizeLinear")


def _is_enclosed(node: ir.Node) -> bool:
    """A clamp or a bias counts as part of the layer before it."""
    readers = [reader for value in node.outputs for reader in value.consumers()]
    if any(value.is_graph_output() for value in node.outputs):
        return False
    if len(readers) == 1 and (
        role_of(readers[0]) is Role.CLAMP or (op_of(node), op_of(readers[0])) == ("MatMul", "Add")
    ):
        is_quantized = _is_enclosed(readers[0])
    else:
        is_quantized = all(is_op(reader, "QuantizeLinear") for reader in readers)
    floats = [v for v in node.inputs if v is not None and stored(v) is None and v.dtype and v.dtype.is_floating_point()]
    is_tail = role_of(node) is Role.CLAMP or (
        op_of(node) == "Add" and any(op_of(v.producer()) == "MatMul" for v in floats)
    )
    return is_quantized and (is_tail or all(map(dequantizer, floats)))
