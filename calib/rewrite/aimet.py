"""A quantized model as a float graph and AIMET encodings, which is how Qualcomm's converters take one.

The float weights are the dequantized integers, so rounding them again gives calib's own.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from calib.graph.edit import Editor, tidy
from calib.graph.walk import attribute, constant, graph_of, input_of, name_of, op_of, operand
from calib.targets.qdq import is_weight

# AIMET gives their results no quantizer, so it can load no encoding there but that of their input.
_MOVING = ("Compress", "Flatten", "Gather", "Identity", "Reshape", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze")


@dataclass(frozen=True, eq=False)
class Quantizer:
    tensor: ir.Value
    is_weight: bool
    dtype: ir.DataType
    scales: NDArray[np.float32]
    zero_points: NDArray[np.int64]
    axis: int
    block_size: int | None

    @property
    def grid(self) -> tuple[ir.DataType, bytes, bytes]:
        return self.dtype, self.scales.tobytes(), self.zero_points.tobytes()


def strip_quantizers(model: ir.Model) -> list[Quantizer]:
    """Take the quantizers out of a model that calib built with float inputs and outputs, and list them."""
    editor = Editor(model)
    found: list[Quantizer] = []
    for node in list(model.graph.all_nodes()):
        if op_of(node) in ("Sum", "Max") and len(set(node.inputs)) == 1 and _is_barrier(node):
            node.outputs[0].replace_all_uses_with(operand(node, 0))
    tidy(model)
    for node in [node for node in model.graph.all_nodes() if op_of(node) == "DequantizeLinear"]:
        if is_weight(operand(node, 0)) and op_of(operand(node, 0).producer()) != "QuantizeLinear":
            quantizer = _restore_weight(editor, node)
        else:
            quantizer = _restore_activation(editor, node, {one.tensor: one for one in found})
        # A converter works out a bias's scale from the input's and the weights'.
        found += [quantizer] if quantizer.dtype != ir.DataType.INT32 else []
    tidy(model)
    return found


def in_layout_1(quantizers: list[Quantizer]) -> dict[str, Any]:
    return {
        "version": "1.0.0",
        "activation_encodings": [_entry_1(one) for one in quantizers if not one.is_weight],
        "param_encodings": [_entry_1(one) for one in quantizers if one.is_weight],
    }


def in_layout_2(quantizers: list[Quantizer]) -> dict[str, Any]:
    return {"version": "2.0.0", "encodings": [_entry_2(one) for one in quantizers]}


def _entry_1(one: Quantizer) -> dict[str, Any]:
    """It knows only unsigned integers, and lists blocks channel by channel."""
    shape = "PER_BLOCK" if one.block_size else "PER_CHANNEL" if one.scales.ndim else "PER_TENSOR"
    entry = {
        "name": name_of(one.tensor),
        "enc_type": shape,
        "dtype": "INT",
        "bw": one.dtype.bitwidth,
        "is_sym": one.dtype.is_signed() and not one.zero_points.any(),
        "scale": one.scales.T.ravel().tolist(),
        "offset": (int(one.dtype.min) - one.zero_points).T.ravel().tolist(),
    }
    return entry | ({"block_size": one.block_size} if one.block_size else {})


def _entry_2(one: Quantizer) -> dict[str, Any]:
    entry = {
        "name": name_of(one.tensor),
        "output_dtype": one.dtype.name.lower(),
        "y_scale": one.scales.tolist(),
        "y_zero_point": one.zero_points.tolist() if one.zero_points.any() else None,
        "axis": one.axis if one.scales.ndim else None,
        "block_size": one.block_size,
    }
    return {key: value for key, value in entry.items() if value is not None}


def _is_barrier(node: ir.Node) -> bool:
    return (op_of(node) == "Max" or len(node.inputs) == 1) and not node.outputs[0].is_graph_output()


def _quantizer(node: ir.Node, tensor: ir.Value, *, is_weight: bool) -> Quantizer:
    scales, zero_points = np.asarray(constant(node.inputs[1])), constant(input_of(node, 2))
    if zero_points is None:
        zero_points = np.zeros(scales.shape, np.int32)
    dtype, layout = (
        ir.DataType.from_numpy(zero_points.dtype),
        (attribute(node, "axis", 1), attribute(node, "block_size")),
    )
    return Quantizer(tensor, is_weight, dtype, scales, zero_points.astype(np.int64), *layout)


def _restore_weight(editor: Editor, node: ir.Node) -> Quantizer:
    codes, one = _integers(operand(node, 0)), _quantizer(node, node.outputs[0], is_weight=True)

    def spread(table: NDArray[Any]) -> NDArray[Any]:
        if one.block_size:
            return np.repeat(table, one.block_size, one.axis).take(range(codes.shape[one.axis]), one.axis)
        return table.reshape(-1, *[1] * (codes.ndim - 1 - one.axis)) if table.ndim else table

    floats = (codes.astype(np.float32) - spread(one.zero_points).astype(np.float32)) * spread(one.scales)
    restored = editor.constant(name_of(operand(node, 0)).removesuffix("_q"), floats)
    node.outputs[0].replace_all_uses_with(restored)
    return _quantizer(node, restored, is_weight=True)


def _integers(value: ir.Value) -> NDArray[Any]:
    """A stored weight, after the nodes that turn it or shift it to another type."""
    node = value.producer()
    if node is None:
        return np.asarray(constant(value))
    inputs = [_integers(operand(node, index)) for index in range(len(node.inputs))]
    if op_of(node) == "Transpose":
        return inputs[0].T
    shifted: NDArray[Any] = inputs[0].astype(np.int32) + (inputs[1] if op_of(node) == "Add" else 0)
    return shifted


def _restore_activation(editor: Editor, node: ir.Node, taken: dict[ir.Value, Quantizer]) -> Quantizer:
    """An encoding holds for all of a tensor's readers. Where the tensor cannot bear it, they get a copy."""
    quantize = operand(node, 0).producer()
    assert quantize is not None
    tensor = operand(quantize, 0)
    others = [reader for reader in tensor.consumers() if reader is not quantize and op_of(reader) != "Shape"]
    if others or tensor in taken or tensor.is_graph_output() or _is_moved_off_its_grid(tensor, node, taken):
        tensor = editor.op(graph_of(node), "Max", tensor, tensor)
    if tensor.is_graph_input():
        node.outputs[0].replace_all_uses_with(tensor)
    else:
        editor.hand_over(node.outputs[0], tensor)
    quantize.replace_input_with(0, None)
    return _quantizer(node, tensor, is_weight=False)


def _is_moved_off_its_grid(tensor: ir.Value, dequantize: ir.Node, taken: dict[ir.Value, Quantizer]) -> bool:
    mover = tensor.producer()
    if mover is None or op_of(mover) not in _MOVING:
        return False
    before = taken.get(operand(mover, 0))
    return before is None or before.grid != _quantizer(dequantize, tensor, is_weight=False).grid
