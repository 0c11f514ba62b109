"""Rewriting single ops and short patterns into the forms that have fast kernels."""

import numpy as np
import onnx_ir as ir

from calib.graph.edit import Editor, remove
from calib.graph.types import infer_ranks
from calib.graph.walk import attribute, constant, graph_of, input_of, op_of, operand, other_operand, sole_reader, stored


def plain_attributes(editor: Editor) -> None:
    """Take out the attributes that keep an op from its integer kernel."""
    for node in list(editor.model.graph.all_nodes()):
        if op_of(node) == "Gemm":
            _plain_gemm(editor, node)
        elif op_of(node) == "AveragePool" and set(attribute(node, "dilations", ())) == {1}:
            del node.attributes["dilations"]


def join_hard_sigmoids(editor: Editor) -> None:
    """`Clip(x + b, 0, h) / h` is one HardSigmoid, also with a hard-swish's product before the division."""
    for clip in list(editor.model.graph.all_nodes()):
        if op_of(clip) != "Clip" or _number(input_of(clip, 1)) != 0 or (height := _number(input_of(clip, 2)) or 0) <= 0:
            continue
        add = operand(clip, 0).producer()
        if add is None or op_of(add) != "Add" or sole_reader(add.outputs[0]) is not clip:
            continue
        shift_at = int(stored(add.inputs[1]) is not None)
        shift, source = _number(add.inputs[shift_at]), operand(add, 1 - shift_at)
        product = sole_reader(clip.outputs[0])
        if shift is None or product is None:
            continue
        is_swish = op_of(product) == "Mul" and other_operand(product, clip.outputs[0]) is source
        scaled = (product if is_swish else clip).outputs[0]
        divider = sole_reader(scaled)
        if divider is None or not np.isclose(_factor(divider, scaled) * height, 1, rtol=1e-6):
            continue
        gate = editor.op(graph_of(clip), "HardSigmoid", source, alpha=1 / height, beta=shift / height)
        editor.replace(clip, gate)
        editor.replace(divider, scaled if is_swish else gate)
        remove(add)


def unwrap_softmaxes(editor: Editor) -> bool:
    """ONNX's converter puts an old Softmax between a Flatten and a Reshape, which do nothing on the last axis."""
    wrapped = [
        (flatten, node, reshape)
        for node in editor.model.graph
        if op_of(node) == "Softmax" and attribute(node, "axis", -1) in (1, -1)
        if (flatten := operand(node, 0).producer()) is not None and op_of(flatten) == "Flatten"
        if (reshape := sole_reader(node.outputs[0])) is not None and op_of(reshape) == "Reshape"
        if (shape := operand(reshape, 1).producer()) is not None and op_of(shape) == "Shape" and not shape.attributes
        if shape.inputs[0] is flatten.inputs[0]
    ]
    ranks, changed = infer_ranks(editor.model) if wrapped else {}, False
    for flatten, softmax, reshape in wrapped:
        if attribute(flatten, "axis", 1) in (-1, ranks.get(operand(flatten, 0), 0) - 1):
            softmax.replace_input_with(0, flatten.inputs[0])
            softmax.attributes.pop("axis", None)
            editor.replace(reshape, softmax.outputs[0])
            changed = True
    return changed


def _number(value: ir.Value | None) -> float | None:
    array = constant(value)
    is_scalar = array is not None and array.size == 1 and array.ndim <= 1 and array.dtype == np.float32
    return float(array.item()) if array is not None and is_scalar else None


def _factor(node: ir.Node, value: ir.Value) -> float:
    """The number that the node multiplies `value` by, or 0."""
    if op_of(node) == "Mul":
        return _number(other_operand(node, value)) or 0
    divisor = _number(node.inputs[1]) if op_of(node) == "Div" else None
    return 1 / divisor if divisor else 0


def _plain_gemm(editor: Editor, gemm: ir.Node) -> None:
    """Leave a Gemm with `alpha` and `beta` of 1, and a bias only if it is one constant for each column."""
    weight = stored(gemm.inputs[1])
    if weight is None or weight.dtype != ir.DataType.FLOAT:
        return
    graph, bias = graph_of(gemm), input_of(gemm, 2)
    alpha, beta = (np.float32(attribute(gemm, name, 1.0)) for name in ("alpha", "beta"))
    for name in ("alpha", "beta"):
        gemm.attributes.pop(name, None)
    if attribute(gemm, "transA"):
        del gemm.attributes["transA"]
        gemm.replace_input_with(0, editor.op(graph, "Transpose", gemm.inputs[0], perm=[1, 0]))
    array = constant(bias)
    if alpha == 1 and (bias is None or (array is not None and array.shape[:-1] in ((), (1,)))):
        columns = weight.shape.numpy()[0 if attribute(gemm, "transB") else 1]
        if array is not None and (beta != 1 or array.shape != (columns,)):
            gemm.replace_input_with(2, editor.constant("bias", np.broadcast_to(array.ravel(), columns) * beta))
        return
    gemm.resize_inputs(2)
    result = gemm.outputs[0]
    if alpha != 1:
        result = editor.op(graph, "Mul", result, editor.constant("alpha", alpha))
    if bias is not None and beta != 0:
        if array is not None:
            bias = editor.constant("bias", array * beta)
        elif beta != 1:
            bias = editor.op(graph, "Mul", bias, editor.constant("beta", beta))
        result = editor.op(graph, "Add", result, bias)
    if result is not gemm.outputs[0]:
        editor.hand_over(gemm.outputs[0], result, keep=gemm.outputs[0].consumers()[-1:])
