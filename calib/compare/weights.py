"""Counting every weight, and finding those that a quantized model still holds at full width."""

from collections import Counter
from collections.abc import Iterator

import onnx_ir as ir

from calib.compare.encodings import MOVERS
from calib.compare.results import FloatWeights, WeightCount
from calib.graph.flow import every_node, multiplies
from calib.graph.ops import Role, role_of
from calib.graph.walk import name_of, op_of, operand, stored

_CARRIERS = MOVERS | {"Cast", "Concat"}
# Where blocked formats keep their scales, which are matrices too.
_SCALE_INPUTS = {"DequantizeLinear": 1, "MatMulNBits": 2, "MatMulBnb4": 2, "GatherBlockQuantized": 2}
_REACH = 8


def count_weights(float_model: ir.Model, quantized: ir.Model) -> WeightCount:
    """A weight is a constant of real numbers with at least two axes. Biases and gains are too small to matter."""
    widths: Counter[int] = Counter()
    for _, tensor in _weights(float_model):
        widths[tensor.dtype.bitwidth] += tensor.size
    full_width = min(max(widths, key=widths.__getitem__, default=32), 32)
    held: Counter[ir.Node] = Counter()
    for value, tensor in _weights(quantized):
        if tensor.dtype.bitwidth >= full_width and (node := _holder(value)):
            held[node] += tensor.size
    in_float = tuple(_described(quantized, node, count) for node, count in held.most_common())
    return WeightCount(widths.total(), in_float)


def _weights(model: ir.Model) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
    for value in dict.fromkeys(value for node in every_node(model) for value in node.inputs if value is not None):
        producer = value.producer()
        found = producer.attributes.get("value") if producer is not None and op_of(producer) == "Constant" else None
        tensor = value.const_value if found is None else found.value
        if tensor is not None and tensor.dtype.is_floating_point() and sum(n > 1 for n in tensor.shape.numpy()) > 1:
            yield value, tensor


def _holder(value: ir.Value) -> ir.Node | None:
    """The node that uses a weight. None if it is quantized as the model loads, or is a table of scales."""
    node, index = next(iter(value.uses()))
    for _ in range(_REACH):
        if op_of(node) not in _CARRIERS or not node.outputs[0].uses():
            break
        node, index = next(iter(node.outputs[0].uses()))
    if op_of(node) == "Mul" and _widens_integers(operand(node, 1 - index).producer()):
        return None
    return None if node.op_type == "QuantizeLinear" or index >= _SCALE_INPUTS.get(node.op_type, index + 1) else node


def _widens_integers(node: ir.Node | None) -> bool:
    tensor = stored(node.inputs[0]) if node is not None and op_of(node) == "Cast" else None
    return tensor is not None and tensor.dtype.is_integer()


def _described(model: ir.Model, node: ir.Node, count: int) -> FloatWeights:
    name, op = name_of(node) or name_of(node.outputs[0]), node.op_type
    if role_of(node) is Role.LAYER or node.op_identifier() in model.functions:
        return FloatWeights(name, op, count, "the quantizer left it in float")
    if node.domain or multiplies(op):
        return FloatWeights(name, op, count, f"it is inside {op}, which has no quantized form", unsupported=True)
    return FloatWeights(name, op, count, f"it is a constant of {op}, and no layer's weight")
