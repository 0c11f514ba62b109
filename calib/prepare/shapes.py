"""Taking the repeated shape arithmetic out of a traced decoder.

A trace asks for the batch size and the lengths again in every layer, with thousands of tiny nodes. Once the weights are
small, those take nearly half of a decoding step. Sizes that are equal in runs of unlike shapes are taken to be one.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from calib.graph.edit import Editor, tidy
from calib.graph.walk import attribute, constant, input_of, name_of, op_of, operand
from calib.prepare.constants import fold_constants

# With these, a size can follow the data, or change its rule at a length that no short run reaches.
_UNFORESEEN = {"NonZero", "Compress", "Unique", "If", "Loop", "Scan", "TopK"}
_THRESHOLDS = {"Min", "Max", "Clip", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Mod"}
_SPREADING = {"Range", "Expand", "ConstantOfShape"}
# A slice from further back than this is a sliding window.
_LONGEST_TAIL = 4


def size_values(graph: ir.Graph) -> list[ir.Value]:
    """The shapes and single sizes that may be merged."""
    derived: set[ir.Value | None] = set()
    for node in graph:
        is_arithmetic = any(value in derived for value in node.inputs) and all(
            value is None or value in derived or value.is_initializer() for value in node.inputs
        )
        if op_of(node) in _UNFORESEEN or _is_window(node) or (is_arithmetic and op_of(node) in _THRESHOLDS):
            return []
        if op_of(node) == "Shape" or (is_arithmetic and op_of(node) not in _SPREADING):
            derived.update(node.outputs)
    return [node.outputs[0] for node in graph if op_of(node) == "Shape" or _picks_size(node)]


def merge_sizes(model: ir.Model, sizes: Sequence[str], runs: Sequence[Mapping[str, Any]]) -> None:
    """`runs` hold each of the sizes, for inputs that differ in every open axis."""
    editor, first_of = Editor(model), dict[str, ir.Value]()
    values = {value.name: value for node in model.graph for value in node.outputs}
    for value in (values[name] for name in sizes):
        seen = [run[name_of(value)] for run in runs]
        if all(np.array_equal(seen[0], other) for other in seen):
            same = editor.constant("size", seen[0])
        else:
            same = first_of.setdefault(str([array.tolist() for array in seen]), value)
        if same is not value:
            value.replace_all_uses_with(same)
    tidy(model)
    fold_constants(editor)
    passes.DeduplicateInitializersPass()(model)
    passes.CommonSubexpressionEliminationPass()(model)
    _divide_directly(editor)
    tidy(model)


def _picks_size(node: ir.Node) -> bool:
    picks = op_of(node) in ("Gather", "Slice") and op_of(operand(node, 0).producer()) == "Shape"
    return picks and all(value is None or value.is_initializer() for value in node.inputs[1:])


def _is_window(node: ir.Node) -> bool:
    starts = constant(input_of(node, 1)) if op_of(node) == "Slice" else None
    return starts is not None and bool(((starts < -_LONGEST_TAIL) & (starts > -(2**31) + 1)).any())


def _divide_directly(editor: Editor) -> None:
    """x * (1 / y) as x / y, which is the form in which ONNX Runtime knows a root mean square norm."""
    for node in list(editor.model.graph):
        is_idle_cast = op_of(node) == "Cast" and attribute(node, "to") == operand(node, 0).dtype
        if is_idle_cast and not node.outputs[0].is_graph_output():
            node.outputs[0].replace_all_uses_with(operand(node, 0))
        inverse = operand(node, 1).producer() if op_of(node) == "Mul" else None
        if inverse and op_of(inverse) == "Div" and op_of(operand(inverse, 1).producer()) == "Sqrt":
            one = constant(inverse.inputs[0])
            if one is not None and one.shape == () and one == 1:
                editor.replace(node, editor.op(editor.model.graph, "Div", node.inputs[0], inverse.inputs[1]))
