"""Folding BatchNorm, and arithmetic with per-channel constants, into the layer beside it."""

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from calib.graph.affine import Affine, as_affine
from calib.graph.edit import Editor, remove, set_input
from calib.graph.walk import attribute, constant, graph_of, input_of, op_of, operand, sole_reader, stored

# Dividing a shift by a smaller gain would cost the sum its low bits.
_LEAST_GAIN_PER_SHIFT = 1e-2


def fold_affine(editor: Editor) -> None:
    layers = [node for node in editor.model.graph.all_nodes() if _owns_float_weights(node)]
    for layer in layers:
        while _fold_follower(editor, layer):
            pass
    for layer in layers:
        while op_of(layer) == "Conv" and _fold_leader(editor, layer):
            pass


def _owns_float_weights(node: ir.Node) -> bool:
    if op_of(node) not in ("Conv", "ConvTranspose", "Gemm"):
        return False
    weight, bias = stored(node.inputs[1]), input_of(node, 2)
    if weight is None or weight.dtype != ir.DataType.FLOAT or len(operand(node, 1).uses()) > 1:
        return False
    return bias is None or stored(bias) is not None


def _fold_follower(editor: Editor, layer: ir.Node) -> bool:
    shape, groups = _weight(layer).shape, attribute(layer, "group", 1)
    axis = 0 if op_of(layer) == "Conv" or attribute(layer, "transB") else 1
    channels = shape[axis] * (groups if op_of(layer) == "ConvTranspose" else 1)
    follower = sole_reader(layer.outputs[0])
    affine = as_affine(follower, len(shape), channels)
    if follower is None or affine is None:
        return False
    gain = affine.gain.astype(np.float32)
    weight = _weight(layer) * gain.reshape(-1, *[1] * (len(shape) - 1)) if axis == 0 else _scale_columns(layer, gain)
    _set_weights(editor, layer, weight, _bias(layer) * affine.gain + affine.shift)
    editor.replace(follower, layer.outputs[0])
    return True


def _fold_leader(editor: Editor, conv: ir.Node) -> bool:
    weight, source = _weight(conv), operand(conv, 0)
    groups, leader = attribute(conv, "group", 1), source.producer()
    affine = as_affine(leader, weight.ndim, weight.shape[1] * groups)
    if leader is None or affine is None or sole_reader(source) is not conv or not _keeps_shape(leader):
        return False
    is_padded = any(attribute(conv, "pads", ())) or attribute(conv, "auto_pad", "").startswith("SAME")
    if is_padded and affine.shift.any():
        return _move_gain_past_shift(editor, conv, leader, affine)
    shifted = _scale_columns(conv, affine.shift).reshape(len(weight), -1).sum(1)
    _set_weights(editor, conv, _scale_columns(conv, affine.gain), _bias(conv) + shifted)
    conv.replace_input_with(0, affine.source)
    remove(leader)
    return True


def _keeps_shape(node: ir.Node) -> bool:
    """Whether the node is known not to broadcast its operand to more axes or channels."""
    arrays = [array for value in node.inputs if (array := constant(value)) is not None]
    source = next(value for value in node.inputs if value is not None and stored(value) is None)
    if op_of(node) == "BatchNormalization" or (arrays[0].size == 1 and arrays[0].ndim <= 1):
        return True
    return source.shape is not None and source.shape == node.outputs[0].shape


def _move_gain_past_shift(editor: Editor, conv: ir.Node, leader: ir.Node, shift: Affine) -> bool:
    """Padding keeps a shift out of the weights, but `x * a + b` is `(x + b / a) * a`, and the gain can go in."""
    rank, scaler = _weight(conv).ndim, shift.source.producer()
    gain = as_affine(scaler, rank, len(shift.gain))
    if scaler is None or gain is None or gain.shift.any() or (shift.gain != 1).any() or not _keeps_shape(scaler):
        return False
    if sole_reader(shift.source) is not leader or (abs(gain.gain) <= abs(shift.shift) * _LEAST_GAIN_PER_SHIFT).any():
        return False
    offsets = (shift.shift / gain.gain).astype(np.float32)
    offset = offsets[0] if (offsets == offsets[0]).all() else offsets.reshape(-1, *[1] * (rank - 2))
    _set_weights(editor, conv, _scale_columns(conv, gain.gain), _bias(conv))
    conv.replace_input_with(0, editor.op(graph_of(conv), "Add", gain.source, editor.constant("shift", offset)))
    remove(leader)
    remove(scaler)
    return True


def _scale_columns(layer: ir.Node, factors: NDArray[np.floating]) -> NDArray[np.floating]:
    """The weight with axis 1 scaled, where each group of rows has its own run of factors."""
    weight, groups = _weight(layer), attribute(layer, "group", 1)
    grouped = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    return (grouped * factors.reshape(groups, 1, -1, 1)).reshape(weight.shape)


def _weight(layer: ir.Node) -> NDArray[np.float32]:
    weight = constant(layer.inputs[1])
    assert weight is not None
    return weight


def _bias(layer: ir.Node) -> NDArray[np.float32]:
    bias = constant(input_of(layer, 2))
    return np.zeros(1, np.float32) if bias is None else bias


def _set_weights(editor: Editor, layer: ir.Node, weight: NDArray[np.floating], bias: NDArray[np.floating]) -> None:
    operand(layer, 1).const_value = ir.Tensor(weight.astype(np.float32, copy=False))
    if bias.any() or input_of(layer, 2) is not None:
        set_input(layer, 2, editor.constant("bias", bias.astype(np.float32)))
