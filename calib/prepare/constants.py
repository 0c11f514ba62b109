"""Computing once what does not depend on the inputs."""

from typing import Any

import numpy as np
import onnx_ir as ir

from calib.graph.edit import Editor, tidy
from calib.graph.walk import constant, input_of, name_of, op_of, stored, subgraphs
from calib.runtime.session import RuntimeRefusal, Session, session_options

_NEVER_FOLDED = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "Constant"}
_RANDOM = ("Random", "Bernoulli", "Multinomial")
# A result may be larger than what it is made from, as from Expand, only up to this many elements.
_FREE_ELEMENTS = 4096


def fold_constants(editor: Editor) -> None:
    for graph in list(editor.model.graphs()):
        _fold_graph(editor, graph)
    tidy(editor.model)


def is_random(node: ir.Node) -> bool:
    if op_of(node) == "Dropout" and (training := input_of(node, 2)) is not None:
        return (flag := constant(training)) is None or bool(flag)
    return op_of(node).startswith(_RANDOM)


def _fold_graph(editor: Editor, graph: ir.Graph) -> None:
    source_sizes: dict[ir.Value, int] = {}
    nodes: list[ir.Node] = []
    for node in graph:
        inputs = [value for value in node.inputs if value is not None]
        if inputs and all(stored(value) is not None or value in source_sizes for value in inputs) and _may_fold(node):
            size = sum(source_sizes[v] if (tensor := stored(v)) is None else tensor.size for v in inputs)
            source_sizes |= dict.fromkeys(node.outputs, size)
            nodes.append(node)
    folded = set(nodes)
    results = [value for value in source_sizes if any(reader not in folded for reader in value.consumers())]
    if not results:
        return
    try:
        arrays = _evaluate(editor.model, nodes, results)
    except RuntimeRefusal:
        return  # a branch that never runs may hold nodes that cannot; they stay as they are
    for value in results:
        array = arrays[name_of(value)]
        is_plain = isinstance(array, np.ndarray) and array.dtype.kind in "fib"
        if is_plain and array.size <= max(_FREE_ELEMENTS, source_sizes[value]):
            editor.hand_over(value, editor.constant("folded", array))


def _may_fold(node: ir.Node) -> bool:
    if node.domain or node.op_type in _NEVER_FOLDED or is_random(node) or list(subgraphs(node)):
        return False
    if any(value.is_graph_output() for value in node.outputs):
        return False
    source = node.inputs[0]
    tensor = stored(source)
    if source is None or tensor is None or tensor.size <= 1:
        return True
    if op_of(node) == "Cast" and tensor.dtype.is_integer() and tensor.dtype.bitwidth <= 8:
        return False  # a weight that is stored narrow stays so
    # A tied weight is stored once, and read through its Transpose.
    return not (op_of(node) == "Transpose" and len(tensor.shape) == 2 and len(source.consumers()) > 1)


def _evaluate(model: ir.Model, nodes: list[ir.Node], results: list[ir.Value]) -> dict[str, Any]:
    sources = dict.fromkeys(v for node in nodes for v in node.inputs if v is not None and v.is_initializer())
    view = ir.GraphView([], results, nodes=nodes, initializers=list(sources), opset_imports=model.opset_imports)
    graph = view.clone()
    graph.name = "constants"
    return Session(ir.Model(graph, ir_version=model.ir_version), session_options(optimize=False)).run({})
