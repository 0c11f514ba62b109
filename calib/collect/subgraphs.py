"""Carrying hooked tensors out of If, Loop and Scan, where ONNX Runtime cannot hand them over.

Each leaves as a matrix with a column for each channel and the rows of all iterations, or none if it never ran.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from calib.graph.edit import Editor
from calib.graph.topology import Channels
from calib.graph.walk import all_values, attribute, graph_of, name_of, op_of, subgraphs

# A Scan can only return the same shape from every iteration: this many rows, evenly spaced, and the exact bounds.
SCAN_ROWS = 256
_FLOAT = ir.TensorType(ir.DataType.FLOAT)


def expose_inner_tensors(model: ir.Model, layouts: Mapping[str, Channels | None]) -> dict[str, str]:
    """Edit the model, and name the top-level value that carries each inner hook that can be brought out."""
    editor = Editor(model)
    owners = {graph: node for node in model.graph.all_nodes() for graph in subgraphs(node)}
    # A new output of a node moves its other outputs along, and their readers with them. So read each hook first.
    inner = [value for value in all_values(model) if value.name in layouts and value.graph is not model.graph]
    taps = {name_of(value): editor.op(graph_of(value), "Identity", value) for value in inner}
    carriers = {}
    for name, value in taps.items():
        graph = graph_of(value)
        chain = []
        while graph in owners:
            chain.append(owners[graph])
            graph = graph_of(chain[-1])
        if any(op_of(node) not in _EXITS for node in chain):
            continue
        layout = layouts[name]
        columns = layout.count if layout else 1
        value = _as_rows(editor, value, layout, columns)
        for node in chain:
            value = _EXITS[op_of(node)](editor, node, value, columns)
        carriers[name] = name_of(value)
    model.graph.sort()
    return carriers


def _ints(editor: Editor, *numbers: int) -> ir.Value:
    return editor.constant("ints", np.array(numbers, np.int64))


def _no_rows(editor: Editor, columns: int) -> ir.Value:
    return editor.constant("nothing", np.zeros((0, columns), np.float32))


def _as_rows(editor: Editor, value: ir.Value, layout: Channels | None, columns: int) -> ir.Value:
    graph = graph_of(value)
    if layout and layout.rank:
        value = editor.op(graph, "Transpose", value, perm=[0, *range(2, layout.rank), 1])
    return editor.op(graph, "Reshape", value, _ints(editor, -1, columns))


def _new_output(editor: Editor, node: ir.Node, position: int) -> ir.Value:
    """Give a node another output. ONNX IR cannot insert one, so the later ones each pass their role along."""
    node.resize_outputs(len(node.outputs) + 1)
    node.outputs[-1].name = editor.names.fresh("hook")
    for index in range(len(node.outputs) - 1, position, -1):
        editor.hand_over(node.outputs[index - 1], node.outputs[index])
    fresh = node.outputs[position]
    fresh.type = fresh.shape = None
    return fresh


def _leave_if(editor: Editor, node: ir.Node, rows: ir.Value, columns: int) -> ir.Value:
    for branch in subgraphs(node):
        result = rows if branch is rows.graph else editor.op(branch, "Identity", _no_rows(editor, columns))
        result.type = _FLOAT
        branch.outputs.append(result)
    return _new_output(editor, node, len(node.outputs))


def _leave_loop(editor: Editor, node: ir.Node, rows: ir.Value, columns: int) -> ir.Value:
    """A sequence that the loop carries takes any shape from each iteration."""
    body, outer, carried = graph_of(rows), graph_of(node), len(graph_of(rows).inputs) - 2
    before = ir.val(editor.names.fresh("hooked"), type=ir.SequenceType(_FLOAT))
    after = editor.op(body, "SequenceInsert", before, rows)
    after.type = before.type
    body.inputs.append(before)
    body.outputs.insert(1 + carried, after)
    node.resize_inputs(3 + carried)
    node.replace_input_with(2 + carried, editor.op(outer, "SequenceConstruct", _no_rows(editor, columns)))
    return editor.op(outer, "ConcatFromSequence", _new_output(editor, node, carried), axis=0)


def _leave_scan(editor: Editor, node: ir.Node, rows: ir.Value, columns: int) -> ir.Value:
    body = graph_of(rows)
    count = editor.op(body, "Gather", editor.op(body, "Shape", rows), _ints(editor, 0))
    stride = editor.op(body, "Max", count, _ints(editor, SCAN_ROWS))
    spaced = editor.op(
        body, "Div", editor.op(body, "Mul", _ints(editor, *range(SCAN_ROWS)), stride), _ints(editor, SCAN_ROWS)
    )
    # Where rows run out, they are filled with NaN, which statistics skip.
    padded = editor.op(body, "Concat", rows, editor.constant("nan", np.full((1, columns), np.nan, np.float32)), axis=0)
    parts = [editor.op(body, "Gather", padded, editor.op(body, "Min", spaced, count))]
    finite = editor.op(body, "Less", editor.op(body, "Abs", padded), editor.scalar("inf", np.float32(np.inf)))
    for reduction, neutral in (("ReduceMin", np.inf), ("ReduceMax", -np.inf)):
        masked = editor.op(body, "Where", finite, padded, editor.scalar("inf", np.float32(neutral)))
        parts.append(editor.reduce(body, reduction, masked, [0]))
    summary = editor.op(body, "Concat", *parts, axis=0)
    summary.type = _FLOAT
    body.outputs.append(summary)
    for name in {"scan_output_axes", "scan_output_directions"} & set(node.attributes):
        node.attributes[name] = ir.AttrInt64s(name, [*attribute(node, name), 0])
    return editor.op(
        graph_of(node), "Reshape", _new_output(editor, node, len(node.outputs)), _ints(editor, -1, columns)
    )


_EXITS = {"If": _leave_if, "Loop": _leave_loop, "Scan": _leave_scan}
