"""The memory that a graph's constants take once a runtime has computed, at load, all that needs no input."""

import math

import onnx_ir as ir

from calib.graph.flow import every_node
from calib.graph.types import infer_types
from calib.graph.walk import attribute, op_of, stored, subgraphs

# ONNX Runtime keeps DequantizeLinear for its fusions, and runs the others anew each time.
_NEVER_FOLDED = ("DequantizeLinear", "Random", "Bernoulli", "Multinomial", "Dropout")


def held_bytes(model: ir.Model) -> int:
    """Each constant that a running node reads, once, in the type that it has after constant folding.

    No weight is read. Activations, caches and a kernel's own rearranged copy of a weight are not counted.
    """
    try:
        model.graph.sort()
        model = model.clone()
    except (ValueError, RuntimeError):  # it has a cycle or reads a missing tensor, as the runtime will say
        return 0
    if any(
        _may_fold(node) and all(_tensor(one) is not None for one in node.inputs if one) for node in every_node(model)
    ):
        infer_types(model)
    constants: dict[ir.Value, int] = {}
    held: set[ir.Value] = set()
    for node in every_node(model):
        inputs = [value for value in node.inputs if value is not None]
        constants |= {value: tensor.nbytes for value in inputs if (tensor := _tensor(value)) is not None}
        sizes = list(map(_inferred_bytes, node.outputs))
        # A result of unknown size is not folded either.
        if _may_fold(node) and all(value in constants for value in inputs) and None not in sizes:
            constants |= {value: size or 0 for value, size in zip(node.outputs, sizes, strict=True)}
            held.update(value for value in node.outputs if value.is_graph_output())
        else:
            held.update(value for value in inputs if value in constants)
    return sum(constants[value] for value in held)


def _may_fold(node: ir.Node) -> bool:
    return any(node.inputs) and not (node.domain or node.op_type.startswith(_NEVER_FOLDED) or [*subgraphs(node)])


def _tensor(value: ir.Value) -> ir.TensorProtocol | None:
    node = value.producer()
    if node is None or op_of(node) != "Constant":
        return stored(value)
    found = attribute(node, "value")
    # The other attributes hold a number or a short list.
    return found if isinstance(found, ir.TensorProtocol) else ir.tensor([0])


def _inferred_bytes(value: ir.Value) -> int | None:
    if value.dtype is None or value.dtype == ir.DataType.STRING or value.shape is None or not value.shape.is_static():
        return None
    return math.ceil(math.prod(value.shape.numpy()) * value.dtype.itemsize)
