"""An Einsum with a constant operand, as Keras writes its dense layers, becomes a MatMul."""

import math
import re

import numpy as np
import onnx_ir as ir

from calib.graph.edit import Editor
from calib.graph.walk import attribute, constant, graph_of, operand, stored

# Stands for the axes of an ellipsis, which are supported in front only.
_REST = "."


def einsum_as_matmul(editor: Editor, node: ir.Node) -> ir.Node | None:
    """The MatMul, if there is one: every axis of the weight must be summed over, or else be new in the result."""
    is_stored = [stored(value) is not None for value in node.inputs]
    found = re.fullmatch(
        r"(\.?\w*),(\.?\w*)->(\.?\w*)", re.sub(r"\.\.\.", _REST, attribute(node, "equation").replace(" ", ""))
    )
    if found is None or len(is_stored) != 2 or sum(is_stored) != 1:
        return None
    position = is_stored.index(True)
    own, given, result = found[1 + position], found[2 - position], found[3]
    summed, kept = [axis for axis in given if axis in own], [axis for axis in given if axis not in own]
    new, weight = [axis for axis in own if axis not in given], constant(node.inputs[position])
    is_plain = all(len(set(axes)) == len(axes) for axes in (own, given)) and sorted(kept + new) == sorted(result)
    is_in_order = [*given] == kept + summed and [*result] == kept + new
    if weight is None or _REST in own or not (summed and new and is_plain) or (_REST in given and not is_in_order):
        return None

    graph, value = graph_of(node), operand(node, 1 - position)
    weight = weight.transpose([own.index(axis) for axis in summed + new])
    inner, outer = weight.shape[: len(summed)], weight.shape[len(summed) :]

    def reshaped(value: ir.Value, axes: int, sizes: tuple[int, ...]) -> ir.Value:
        """With its last axes replaced."""
        if axes == len(sizes) == 1:
            return value
        if _REST not in kept:
            return editor.op(graph, "Reshape", value, editor.constant("shape", np.array([0] * len(kept) + [*sizes])))
        ends = (editor.constant("end", np.array([end])) for end in (0, -axes))
        front = editor.op(graph, "Slice", editor.op(graph, "Shape", value), *ends)
        return editor.op(
            graph,
            "Reshape",
            value,
            editor.op(graph, "Concat", front, editor.constant("shape", np.array(sizes)), axis=0),
        )

    def ordered(value: ir.Value, now: list[str], wanted: list[str]) -> ir.Value:
        return (
            value if now == wanted else editor.op(graph, "Transpose", value, perm=[now.index(axis) for axis in wanted])
        )

    rows = reshaped(ordered(value, [*given], kept + summed), len(summed), (math.prod(inner),))
    matrix = np.ascontiguousarray(weight.reshape(math.prod(inner), math.prod(outer)))
    product = editor.node(graph, "MatMul", [rows, editor.constant(f"{operand(node, position).name}_matrix", matrix)])
    editor.replace(node, ordered(reshaped(product.outputs[0], 1, outer), kept + new, [*result]))
    return product
