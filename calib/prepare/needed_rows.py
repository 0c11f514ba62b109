"""Computing only the row that is read.

A transformer that classifies reads one token of its last block. All that comes after that block's attention treats each
token alone, so the other tokens can be dropped there, which saves three quarters of the block.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from calib.graph.edit import Editor, tidy
from calib.graph.types import infer_ranks
from calib.graph.walk import attribute, constant, input_of, name_of, op_of, operand, stored

_ELEMENTWISE = frozenset(
    {"Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Neg", "Cast"}
    | {"Relu", "LeakyRelu", "Gelu", "Erf", "Tanh", "Sigmoid", "HardSigmoid", "HardSwish"}
)
_NORMS = ("LayerNormalization", "RMSNormalization")
_CUT_NAME = "needed_row"
_END = np.iinfo(np.int32).max
"""Exporters write this, or more, for a slice with no end."""


def keep_needed_rows(editor: Editor) -> bool:
    """Whether anything was cut."""
    graph = editor.model.graph
    picks = [(node, *found) for node in graph if (found := _picked(node))]
    picks = [pick for pick in picks if _is_rowwise(operand(pick[0], 0).producer())]
    ranks, changed = infer_ranks(editor.model) if picks else {}, False
    for pick, axis, row in picks:
        if (rank := ranks.get(operand(pick, 0))) and (axis := axis % rank - rank) < -1:
            region = _region(pick, axis, ranks)
            if any(op_of(node) == "MatMul" for node in region):
                _cut(editor, region, axis, row, ranks)
                changed = True
    if changed:
        tidy(editor.model)
    return changed


def keeps_needed_rows(model: ir.Model) -> bool:
    return any(name_of(node).startswith(_CUT_NAME) for node in model.graph)


def _picked(node: ir.Node) -> tuple[int, int] | None:
    """The axis and the row, for a node that takes the first or the last. Those two also exist on a broadcast axis."""
    if op_of(node) == "Gather" and (index := constant(node.inputs[1])) is not None and index.size == 1:
        return (attribute(node, "axis", 0), index.item()) if index.item() in (0, -1) else None
    bounds = [constant(value) for value in node.inputs[1:]] if op_of(node) == "Slice" else []
    lists = [bound.ravel().tolist() for bound in bounds if bound is not None]
    if len(bounds) < 3 or len(lists) < len(bounds) or any(step != 1 for steps in lists[3:] for step in steps):
        return None
    for start, end, axis in zip(*lists[:3], strict=False):
        if (start, end) == (0, 1) or (start == -1 and end >= _END):
            return axis, start
    return None


def _is_rowwise(node: ir.Node | None) -> bool:
    """Whether it mixes values along the last axis at most."""
    if node is None or len(node.outputs) > 1:
        return False
    others = [stored(value) for value in node.inputs[1:] if value is not None]
    if op_of(node) == "MatMul":
        return others[0] is not None and len(others[0].shape) == 2
    if op_of(node) in _NORMS:
        return attribute(node, "axis", -1) == -1 and all(one is not None and len(one.shape) == 1 for one in others)
    if op_of(node) == "ReduceMean":
        axes = attribute(node, "axes", constant(input_of(node, 1)))
        return axes is not None and list(axes) == [-1] and attribute(node, "keepdims", 1) == 1
    return op_of(node) in _ELEMENTWISE


def _operands(node: ir.Node) -> Iterator[tuple[int, ir.Value]]:
    """Those that may have rows."""
    return ((index, operand(node, index)) for index in range(len(node.inputs) if op_of(node) in _ELEMENTWISE else 1))


def _rank(value: ir.Value, ranks: Mapping[ir.Value, int]) -> int | None:
    return ranks.get(value) if (tensor := stored(value)) is None else len(tensor.shape)


def _region(pick: ir.Node, axis: int, ranks: Mapping[ir.Value, int]) -> list[ir.Node]:
    """The nodes whose other rows nothing reads."""
    inside = {pick: None}
    for node in reversed(list(pick.graph or ())):
        if not _is_rowwise(node) or (result := node.outputs[0]).is_graph_output() or ranks.get(result, 0) < -axis:
            continue
        is_known = all(_rank(value, ranks) is not None for _, value in _operands(node))
        if is_known and result.uses() and all(reader in inside for reader in result.consumers()):
            inside[node] = None
    return list(inside)[1:]


def _cut(editor: Editor, region: list[ir.Node], axis: int, row: int, ranks: dict[ir.Value, int]) -> None:
    bounds = [editor.constant("row", np.array([bound], np.int64)) for bound in (row, row + 1 or _END, axis)]
    cuts: dict[ir.Value, ir.Value] = {}
    for node in region:
        for index, value in _operands(node):
            rank = _rank(value, ranks) or 0
            if value.producer() not in region and rank >= -axis:
                if value not in cuts:
                    cut = editor.node(editor.model.graph, "Slice", [value, *bounds])
                    cut.name, cuts[value] = editor.names.fresh(_CUT_NAME), cut.outputs[0]
                    ranks[cuts[value]] = rank
                node.replace_input_with(index, cuts[value])
