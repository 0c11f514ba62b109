"""Taking layers out of the ops that an optimizer has fused them into, so that they are quantized like any other."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from calib.graph.edit import RUNTIME_DOMAIN, Editor, remove, tidy
from calib.graph.walk import attribute, graph_of, input_of, op_of, stored
from calib.prepare.einsum import einsum_as_matmul

Rule = Callable[[Editor, ir.Node], ir.Node | None]
"""Replaces a node, and gives the layer that takes its name. None if the node is left as it is."""


def unfuse_layers(editor: Editor) -> bool:
    """Whether any op was taken apart."""
    changed = False
    for node in list(editor.model.graph.all_nodes()):
        if (rule := _RULES.get(op_of(node))) and (layer := rule(editor, node)):
            layer.name, changed = node.name, True
    if changed:
        tidy(editor.model)
    return changed


def _attributes(node: ir.Node, *names: str) -> dict[str, Any]:
    return {name: node.attributes[name].value for name in names if name in node.attributes}


def _vendor_op(editor: Editor, graph: ir.Graph, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
    return editor.runtime_node(graph, op_type, inputs, **attributes).outputs[0]


def _conv(editor: Editor, node: ir.Node) -> ir.Node | None:
    graph, activation = graph_of(node), attribute(node, "activation")
    shape = _attributes(node, "auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")
    conv, parameters = editor.node(graph, "Conv", node.inputs[:3], **shape), attribute(node, "activation_params", ())
    value = conv.outputs[0] if input_of(node, 3) is None else editor.op(graph, "Add", conv.outputs[0], node.inputs[3])
    if activation == "Clip":
        value = editor.op(graph, "Clip", value, *(editor.constant("bound", np.float32(bound)) for bound in parameters))
    elif activation:
        value = editor.op(graph, activation, value, **dict(zip(("alpha", "beta"), parameters, strict=False)))
    editor.replace(node, value)
    return conv


def _gemm(editor: Editor, node: ir.Node) -> ir.Node | None:
    graph, activation = graph_of(node), attribute(node, "activation")
    gemm = editor.node(graph, "Gemm", node.inputs, **_attributes(node, "alpha", "beta", "transA", "transB"))
    given = _attributes(node, "activation_alpha", "activation_beta", "activation_gamma")
    parameters = {name.removeprefix("activation_"): value for name, value in given.items()}
    editor.replace(node, editor.op(graph, activation, gemm.outputs[0], **parameters) if activation else gemm.outputs[0])
    return gemm


def _matmul(editor: Editor, node: ir.Node) -> ir.Node | None:
    """Only with a constant matrix. A product of two activations stays in float, and is faster fused."""
    tensor = stored(node.inputs[1])
    if (
        tensor is None
        or len(tensor.shape) != 2
        or any(_attributes(node, "transA", "transBatchA", "transBatchB").values())
    ):
        return None
    weight = tensor.numpy().T if attribute(node, "transB") else tensor.numpy()
    scaled = editor.constant(
        f"{tensor.name}_scaled", np.ascontiguousarray(weight * weight.dtype.type(attribute(node, "alpha", 1.0)))
    )
    product = editor.node(graph_of(node), "MatMul", [node.inputs[0], scaled])
    editor.replace(node, product.outputs[0])
    return product


def _attention(editor: Editor, node: ir.Node) -> ir.Node | None:
    """One product for the queries, keys and values, and the same attention without its weights."""
    graph, weight = graph_of(node), stored(node.inputs[1])
    has_cache = input_of(node, 4) is not None or any(value.name for value in node.outputs[1:])
    if weight is None or has_cache or attribute(node, "do_rotary"):
        return None
    product = editor.node(graph, "MatMul", node.inputs[:2])
    value = (
        product.outputs[0] if input_of(node, 2) is None else editor.op(graph, "Add", product.outputs[0], node.inputs[2])
    )
    widths = attribute(node, "qkv_hidden_sizes") or [weight.shape.numpy()[1] // 3] * 3
    parts = editor.node(graph, "Split", [value, editor.constant("widths", np.array(widths, np.int64))], 3, axis=2)
    inputs = (*parts.outputs, None, input_of(node, 3), input_of(node, 5))
    settings = _attributes(node, "num_heads", "scale", "mask_filter_value", "unidirectional")
    editor.replace(node, _vendor_op(editor, graph, "MultiHeadAttention", *inputs, **settings))
    return product


def _embedding(editor: Editor, node: ir.Node) -> ir.Node | None:
    ids, segments, words, places, segment_table, gain, shift, mask, positions = (input_of(node, i) for i in range(9))
    graph = graph_of(node)
    op, integers = partial(editor.op, graph), partial(editor.constant, "index")
    if stored(words) is None:
        return None
    if positions is None:
        length = op("Gather", op("Shape", ids), integers(np.array(1)))
        positions = op(
            "Unsqueeze", op("Range", integers(np.array(0)), length, integers(np.array(1))), integers(np.array([0]))
        )
    lookup = editor.node(graph, "Gather", [words, ids])
    tokens, placed = lookup.outputs[0], op("Gather", places, positions)
    if segments is not None and segment_table is not None:
        tokens = op("Add", tokens, op("Gather", segment_table, segments))
    # Without a mask, the op gives lengths of zero.
    counted = op("Mul", ids, integers(np.int32(0))) if mask is None else mask
    results = (
        _vendor_op(
            editor, graph, "SkipLayerNormalization", tokens, placed, gain, shift, **_attributes(node, "epsilon")
        ),
        op("ReduceSum", counted, integers(np.array([1])), keepdims=0),
        op("Add", tokens, placed),
    )
    for old, new in zip(node.outputs, results, strict=False):
        if old.name:
            editor.hand_over(old, new)
    remove(node)
    return lookup


_RULES: dict[str, Rule] = {
    "Einsum": einsum_as_matmul,
    f"{RUNTIME_DOMAIN}.Attention": _attention,
    f"{RUNTIME_DOMAIN}.EmbedLayerNormalization": _embedding,
    f"{RUNTIME_DOMAIN}.FusedConv": _conv,
    f"{RUNTIME_DOMAIN}.FusedGemm": _gemm,
    f"{RUNTIME_DOMAIN}.FusedMatMul": _matmul,
}
