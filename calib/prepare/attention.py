"""Cheaper ways to write a traced attention. Each computes the same numbers, for any batch, padding and positions."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from calib.graph.edit import Editor, tidy
from calib.graph.walk import attribute, constant, input_of, name_of, op_of, operand, sole_reader

Shapes = Mapping[str, tuple[int, ...]]
"""Of some tensors, in one run."""


def shapes_needed(graph: ir.Graph) -> list[ir.Value]:
    values = []
    for node in graph:
        if (halved := _swapped_halves(node)) is not None:
            values += [halved, operand(node, 1)]
        elif (shared := _repeated_heads(node)) is not None:
            values += [shared, operand(node, 0), node.outputs[0]]
    return values


def simplify_attention(model: ir.Model, shapes: Shapes) -> None:
    editor, swaps = Editor(model), dict[int, ir.Value]()
    for node in list(model.graph):
        if (halved := _swapped_halves(node)) is not None and name_of(halved) in shapes:
            _swap_by_product(editor, node, halved, shapes, swaps)
        elif (shared := _repeated_heads(node)) is not None and name_of(shared) in shapes:
            _group_queries(editor, node, shared, shapes)
    tidy(model)


def _made_by(value: ir.Value | None, op: str) -> ir.Node | None:
    return node if value is not None and op_of(node := value.producer()) == op else None


def _swapped_halves(node: ir.Node) -> ir.Value | None:
    """The x of Concat(-x[..., half:], x[..., :half]), as rotary positions have it."""
    if op_of(node) != "Concat" or len(node.inputs) != 2 or attribute(node, "axis") != -1:
        return None
    negation, front = _made_by(node.inputs[0], "Neg"), _made_by(node.inputs[1], "Slice")
    back = negation and _made_by(negation.inputs[0], "Slice")
    return front.inputs[0] if back and front and back.inputs[0] is front.inputs[0] else None


def _swap_by_product(
    editor: Editor, node: ir.Node, halved: ir.Value, shapes: Shapes, swaps: dict[int, ir.Value]
) -> None:
    """One product with a signed permutation, in place of four nodes."""
    shape = shapes[name_of(halved)]
    width, half = shape[-1], shape[-1] // 2
    negation = operand(node, 0).producer()
    assert negation is not None
    spans = [_span(value.producer(), shape) for value in (operand(negation, 0), operand(node, 1))]
    if spans != [range(half, width), range(half)] or width % 2 or halved.dtype != ir.DataType.FLOAT:
        return
    if width not in swaps:
        swaps[width] = editor.constant("swap", (np.eye(width, k=half) - np.eye(width, k=-half)).astype(np.float32))
    editor.replace(node, editor.op(editor.model.graph, "MatMul", halved, swaps[width]))


def _span(node: ir.Node | None, shape: tuple[int, ...]) -> range | None:
    """What a Slice with constant bounds takes of the last axis, if it cuts no other."""
    assert node is not None
    bounds = [constant(input_of(node, index)) for index in range(1, max(4, len(node.inputs)))]
    numbers = [int(bound.item()) for bound in bounds if bound is not None and bound.size == 1]
    if len(numbers) < len(bounds) or numbers[2] not in (-1, len(shape) - 1):
        return None
    return range(shape[-1])[slice(numbers[0], numbers[1], *numbers[3:])]


def _repeated_heads(node: ir.Node) -> ir.Value | None:
    """The x of Reshape(Expand(Unsqueeze(x, 2))), which copies each head of keys or values for a group of queries."""
    expansion = _made_by(node.inputs[0], "Expand") if op_of(node) == "Reshape" else None
    widening = expansion and _made_by(expansion.inputs[0], "Unsqueeze")
    axes = constant(input_of(widening, 1)) if widening else None
    return widening.inputs[0] if widening and axes is not None and axes.tolist() == [2] else None


def _group_queries(editor: Editor, node: ir.Node, shared: ir.Value, shapes: Shapes) -> None:
    """A group's queries become further rows of one product, so that the whole cache is not copied at every step."""
    before, expanded, after = (shapes.get(name_of(value), ()) for value in (shared, operand(node, 0), node.outputs[0]))
    if len(before) != 4 or len(expanded) != 5 or expanded[:2] + expanded[3:] != before:
        return
    value = node.outputs[0]
    while (reader := sole_reader(value)) is not None and _keeps_heads(reader):
        value = reader.outputs[0]
    if after != (before[0], before[1] * expanded[2], *before[2:]) or reader is None:
        return
    if op_of(reader) != "MatMul" or reader.inputs[0] is value:
        return
    graph = editor.model.graph
    grouped, apart = (editor.constant("heads", np.array([0, heads, -1, 0])) for heads in (before[1], after[1]))
    node.outputs[0].replace_all_uses_with(shared)
    product = editor.op(graph, "MatMul", editor.op(graph, "Reshape", reader.inputs[0], grouped), reader.inputs[1])
    editor.replace(reader, editor.op(graph, "Reshape", product, apart))


def _keeps_heads(node: ir.Node) -> bool:
    if op_of(node) == "Transpose":
        return tuple(attribute(node, "perm", ())) == (0, 1, 3, 2)
    factor = constant(input_of(node, 1)) if op_of(node) in ("Mul", "Div") else None
    return factor is not None and factor.size == 1
