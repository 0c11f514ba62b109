"""Questions about a graph's nodes and values."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray


def name_of(item: ir.Value | ir.Node) -> str:
    return item.name or ""


def op_of(node: ir.Node | None) -> str:
    """The op type, qualified outside the standard domain so that a vendor's Conv is never taken for Conv."""
    if node is None:
        return ""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def input_of(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def operand(node: ir.Node, index: int) -> ir.Value:
    """An input that the op requires."""
    value = node.inputs[index]
    assert value is not None
    return value


def graph_of(item: ir.Value | ir.Node) -> ir.Graph:
    assert item.graph is not None
    return item.graph


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def stored(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The tensor behind a constant, without reading it."""
    return value.const_value if value is not None and value.is_initializer() else None


def constant(value: ir.Value | None) -> NDArray[Any] | None:
    tensor = stored(value)
    if isinstance(tensor, ir.ExternalTensor) and tensor.dtype == ir.DataType.FLOAT and tensor.size:
        # A mapping of its own ends with the array. The tensor's would keep every page that was ever read.
        return np.asarray(np.memmap(tensor.path, "<f4", "r", tensor.offset or 0, tensor.shape.numpy()))
    return None if tensor is None else tensor.numpy()


def sole_reader(value: ir.Value) -> ir.Node | None:
    """The one node that reads a value, if it is in the same graph and nothing else can see the value."""
    readers = value.consumers()
    if len(readers) != 1 or value.is_graph_output() or readers[0].graph is not value.graph:
        return None
    return readers[0]


def other_operand(node: ir.Node, value: ir.Value) -> ir.Value:
    """The input of a binary node that is not `value`."""
    return operand(node, 1 if node.inputs[0] is value else 0)


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for found in node.attributes.values():
        if found.type == ir.AttributeType.GRAPH:
            yield found.value
        elif found.type == ir.AttributeType.GRAPHS:
            yield from found.value


def values_read(node: ir.Node) -> Iterator[ir.Value]:
    """A node's inputs, and the outer values that its subgraphs capture."""
    yield from (value for value in node.inputs if value is not None)
    for graph in subgraphs(node):
        reads = [*(value for inner in graph for value in values_read(inner)), *graph.outputs]
        own = {*graph.inputs, *graph.initializers.values(), *(value for inner in graph for value in inner.outputs)}
        yield from (value for value in reads if value not in own)


def all_values(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from dict.fromkeys([*graph.inputs, *graph.initializers.values()])
        for node in graph:
            yield from node.outputs
