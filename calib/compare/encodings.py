"""Reading a quantized tensor's parameters from the graph, and converting with them."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from calib.compare.results import IntegerEncoding
from calib.graph.walk import attribute, input_of

MOVERS = frozenset(
    {"Identity", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "MaxPool", "Slice", "Split", "Expand"}
)
"""Ops that move values without changing them, so that integers pass through with their parameters."""

# Where a node takes its result's scale. The zero point follows it.
_OUTPUT_SCALE = {
    "QuantizeLinear": 1,
    "QLinearConcat": 0,
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul"), 6),
    **dict.fromkeys(("QGemm", "QLinearWhere"), 7),
    **{f"QLinear{op}": 3 for op in ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")},
}
_INTEGER_TYPES = ("uint8", "int8", "uint16", "int16")


def written_encoding(value: ir.Value) -> IntegerEncoding | None:
    """The fixed parameters with which a tensor was made, if it holds quantized integers."""
    node = value.producer()
    while node is not None and node.op_type in MOVERS and (source := input_of(node, 0)) is not None:
        node = source.producer()
    if node is None or node.op_type not in _OUTPUT_SCALE:
        return None
    return _encoding(node, _OUTPUT_SCALE[node.op_type], ir.DataType(attribute(node, "output_dtype") or 2))


def read_encoding(value: ir.Value, dtype: ir.DataType) -> IntegerEncoding | None:
    """The fixed parameters with which a tensor of quantized integers is read."""
    for node, index in value.uses():
        if node.op_type in ("DequantizeLinear", "QGemm") or node.op_type.startswith("QLinear"):
            return _encoding(node, index + 1, dtype)
        if node.op_type in MOVERS and index == 0 and (found := read_encoding(node.outputs[0], dtype)):
            return found
    return None


def quantize(real: NDArray[Any], encoding: IntegerEncoding) -> NDArray[Any]:
    """As QuantizeLinear does it: a float32 division, then ties to even."""
    scale, zero_point = _broadcast(encoding, real.ndim)
    limits = np.iinfo(encoding.dtype)
    with np.errstate(all="ignore"):
        steps = np.rint(real.astype(np.float32, copy=False) / scale) + zero_point
        return np.asarray(np.clip(steps, limits.min, limits.max).astype(encoding.dtype))


def dequantize(integers: NDArray[Any], encoding: IntegerEncoding) -> NDArray[np.float32]:
    scale, zero_point = _broadcast(encoding, integers.ndim)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray((integers.astype(np.float32) - zero_point) * scale)


def count_clipped(real: NDArray[Any], encoding: IntegerEncoding) -> int:
    """The values that rounding alone would take past an end of the range."""
    (scale, zero_point), limits = _broadcast(encoding, real.ndim), np.iinfo(encoding.dtype)
    with np.errstate(all="ignore"):
        low, high = (limits.min - 0.5 - zero_point) * scale, (limits.max + 0.5 - zero_point) * scale
    return int(np.count_nonzero((real < low) | (real > high)))


def count_saturated(integers: NDArray[Any], encoding: IntegerEncoding) -> int:
    """Stands in for `count_clipped` where only the integers are known. An end at zero is a Relu at work."""
    limits = np.iinfo(encoding.dtype)
    return sum(int(np.count_nonzero(integers == end)) for end in {limits.min, limits.max} - {*encoding.zero_point})


def _broadcast(encoding: IntegerEncoding, rank: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    shape = [-1 if axis == encoding.axis % rank else 1 for axis in range(rank)]
    scale, zero_point = (np.array(part, np.float32).reshape(shape) for part in (encoding.scale, encoding.zero_point))
    return scale, zero_point


def _encoding(node: ir.Node, position: int, dtype: ir.DataType) -> IntegerEncoding | None:
    scale_input, zero_input = input_of(node, position), input_of(node, position + 1)
    scale, zero = (ir.convenience.get_const_tensor(value) if value else None for value in (scale_input, zero_input))
    if scale is None or (zero_input is not None and zero is None) or attribute(node, "block_size"):
        return None
    zero_points = np.zeros(scale.size, dtype.numpy()) if zero is None else zero.numpy()
    if zero_points.dtype.name not in _INTEGER_TYPES:
        return None
    scales = tuple(scale.numpy().astype(np.float32).ravel().tolist())
    return IntegerEncoding(
        zero_points.dtype.name, scales, tuple(zero_points.ravel().tolist()), attribute(node, "axis", 1)
    )
