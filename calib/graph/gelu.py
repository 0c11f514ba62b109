"""Joining a spelled-out GELU into one op, since an NPU has a kernel for that and none for Erf."""

import math

import onnx_ir as ir

from calib.graph.edit import Editor, tidy
from calib.graph.walk import constant, graph_of, op_of, operand, other_operand, sole_reader

_GELU_OPSET = 20


def gelu_opset(model: ir.Model) -> int:
    return _GELU_OPSET * any(op_of(node) == "Erf" for node in model.graph.all_nodes())


def join_gelus(model: ir.Model) -> None:
    """`x * (1 + Erf(x / sqrt(2))) / 2`, with its factors in any order. The model must be at `gelu_opset` or later."""
    if not gelu_opset(model):
        return
    editor = Editor(model)
    for erf in [node for node in model.graph.all_nodes() if op_of(node) == "Erf"]:
        source, inner = _unscaled(operand(erf, 0))
        add = sole_reader(erf.outputs[0])
        if add is None or op_of(add) != "Add" or _number(other_operand(add, erf.outputs[0])) != 1:
            continue
        value, factor, has_source = add.outputs[0], 1.0, False
        while (node := sole_reader(value)) is not None and op_of(node) in ("Mul", "Div"):
            if (scaled := _unscaled(node.outputs[0]))[0] is value:
                factor *= scaled[1]
            elif op_of(node) == "Mul" and not has_source and (other := other_operand(node, value)):
                scaled = (source, 1) if other is source else _unscaled(other)
                factor, has_source = factor * scaled[1] * (scaled[0] is source), True
            else:
                break
            value = node.outputs[0]
            if has_source and factor == 0.5 and math.isclose(inner, 0.5**0.5, rel_tol=1e-4):
                gelu = editor.node(graph_of(node), "Gelu", [source])
                editor.hand_over(value, gelu.outputs[0])
                gelu.name = node.name  # so that what the plan says of the last node holds for it
                break
    tidy(model)


def _unscaled(value: ir.Value) -> tuple[ir.Value, float]:
    """The tensor that `value` is a constant multiple of, and that multiple."""
    node = value.producer()
    if node is not None and op_of(node) == "Div" and (divisor := _number(operand(node, 1))):
        return operand(node, 0), 1 / divisor
    for index in (0, 1) if node is not None and op_of(node) == "Mul" else ():
        if node is not None and (factor := _number(operand(node, index))):
            return operand(node, 1 - index), factor
    return value, 1


def _number(value: ir.Value) -> float | None:
    array = constant(value)
    return float(array.item()) if array is not None and array.size == 1 and array.ndim <= 1 else None
