"""Releases of ONNX Runtime: the one that is installed, and the oldest that loads a model."""

import onnx_ir as ir
import onnxruntime as ort

from calib.graph.types import tensor_type
from calib.graph.walk import all_values, op_of
from calib.targets.qdq import dequantizer, integer_type

# The highest IR version and opset that each release loads, found by trying them. None before the first was tried.
_RELEASES = {
    (1, 15): (9, 19),
    (1, 17): (9, 20),
    (1, 18): (10, 21),
    (1, 21): (10, 22),
    (1, 23): (11, 23),
    (1, 24): (13, 25),
    (1, 25): (13, 26),
    (1, 32): (14, 28),
}
# These came later than the opsets that define them.
_HALF_SCALES, _FOUR_BITS, _INTEGER_PRODUCTS_AT_21 = (1, 17), (1, 20), (1, 20)


def has_runtime(major: int, minor: int) -> bool:
    """Whether this release is installed, or a later one."""
    return tuple(map(int, ort.__version__.split(".")[:2])) >= (major, minor)


def oldest_runtime(model: ir.Model) -> str | None:
    """None if the model has ops from outside the standard domain, whose history is not known."""
    nodes, opset = list(model.graph.all_nodes()), model.opset_imports.get("", 0)
    needs = [release for release, most in _RELEASES.items() if model.ir_version <= most[0] and opset <= most[1]][:1]
    if not needs or any(node.domain for node in nodes):
        return None
    if {ir.DataType.INT4, ir.DataType.UINT4} & set(map(tensor_type, all_values(model))):
        needs.append(_FOUR_BITS)
    if any(op_of(node) == "DequantizeLinear" and tensor_type(node.inputs[1]) == ir.DataType.FLOAT16 for node in nodes):
        needs.append(_HALF_SCALES)
    if opset >= 21 and any(map(_is_integer_product, nodes)):
        needs.append(_INTEGER_PRODUCTS_AT_21)
    return ".".join(map(str, max(needs)))


def _is_integer_product(node: ir.Node) -> bool:
    """Whether it is a QLinearMatMul, or may be fused into one at load."""
    data = dequantizer(node.inputs[0]) if op_of(node) == "MatMul" else None
    return op_of(node) == "QLinearMatMul" or (data is not None and integer_type(data).bitwidth == 8)
