"""Layers whose input is quantized with a range found at run time: one for the batch, for each item or for each row."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from calib.graph.edit import Editor, remove
from calib.graph.layers import Kind, Layer
from calib.graph.rows import taps
from calib.graph.walk import graph_of, input_of, operand
from calib.numerics.rotation import Rotation
from calib.numerics.weights import Floats
from calib.plan.model import Form
from calib.rewrite.matrices import MatrixWriter
from calib.rewrite.patches import channels_first, channels_last, filters_as_matrix, kept_channels_last, patches
from calib.targets.target import Target

# An all-zero item has no range. Any positive scale quantizes it exactly.
_LEAST_SCALE = np.float32(1e-30)


class _Quantized(NamedTuple):
    integers: ir.Value
    scale: ir.Value
    zero_point: ir.Value
    peaks: ir.Value | None = None
    """What each row was divided by."""


class RuntimeRanges:
    def __init__(self, editor: Editor, layers: Iterable[Layer], target: Target, matrices: MatrixWriter) -> None:
        self._editor, self._target, self._matrices = editor, target, matrices
        self._turned: dict[tuple[ir.Value, ir.Graph], ir.Value] = {}
        self._item_axes = {layer: _within_item(layer, editor.model) for layer in layers if layer.activations}
        self._quantized: dict[tuple[ir.Value, Form, ir.Graph], _Quantized] = {}

    def replace(
        self,
        layer: Layer,
        form: Form,
        weights: ir.Value,
        scales: Floats,
        bias: Floats | None,
        rotation: Rotation | None,
    ) -> None:
        """Put an integer product, and the nodes around it, in the layer's place."""
        editor, node, graph = self._editor, layer.node, graph_of(layer.node)
        as_product = self._target.as_product(layer, form)
        integers, scale, zero_point, peaks = self._input(layer, form, rotation)
        if as_product:
            product = self._matrix_product(graph, integers, filters_as_matrix(editor, layer, weights), zero_point)
        else:
            product = self._product(layer, integers, weights, zero_point if form.shares_ranges else None)
        sums = product.outputs[0]
        if form is Form.PER_SAMPLE:
            # The integer ops take one zero point only, so each item's is taken out of the sums instead.
            offsets = editor.op(graph, "Cast", zero_point, to=ir.DataType.INT32)
            sums = editor.op(
                graph, "Sub", sums, editor.op(graph, "Mul", offsets, self._weight_sums(layer, integers, weights))
            )
        trailing = [] if as_product else [1] * (len(layer.weights[0].shape) - 2)
        steps = editor.op(graph, "Mul", scale, editor.constant("scale", scales.reshape(-1, *trailing)))
        result = editor.op(graph, "Mul", editor.op(graph, "Cast", sums, to=ir.DataType.FLOAT), steps)
        if peaks is not None:
            result = editor.op(graph, "Mul", result, peaks)
        if bias is not None:
            result = editor.op(graph, "Add", result, editor.constant("bias", bias.reshape(-1, *trailing)))
        elif (computed := input_of(node, 2)) is not None:
            shape = editor.constant("shape", np.array([-1, *trailing], np.int64))
            result = editor.op(graph, "Add", result, editor.op(graph, "Reshape", computed, shape))
        editor.replace(layer.bias_add or node, channels_first(editor, layer, result) if as_product else result)
        if layer.bias_add:
            remove(node)
        product.name = layer.name

    def _input(self, layer: Layer, form: Form, rotation: Rotation | None) -> _Quantized:
        """Layers that read one tensor in one form share its integers."""
        editor, graph, values = self._editor, graph_of(layer.node), operand(layer.node, 0)
        if as_product := self._target.as_product(layer, form):
            if (values, graph) not in self._turned:
                self._turned[values, graph] = channels_last(editor, layer, values)
            values = self._turned[values, graph]
        if rotation:
            values = self._matrices.rotated(graph, values, rotation, _rank(layer))
        if as_product and form.scales_rows:
            return self._per_patch(layer, values)
        if (key := (values, form, graph)) not in self._quantized:
            if form is Form.PER_SAMPLE:
                self._quantized[key] = self._per_item(graph, values, self._item_axes[layer])
            elif form.scales_rows:
                self._quantized[key] = self._per_row(graph, values, self._peaks(graph, editor.op(graph, "Abs", values)))
            else:
                self._quantized[key] = self._whole(graph, values)
        found = self._quantized[key]
        if as_product and form is Form.DYNAMIC:
            return found._replace(integers=patches(editor, layer, found.integers, found.zero_point))
        return found

    def _whole(self, graph: ir.Graph, values: ir.Value) -> _Quantized:
        return _Quantized(*self._editor.node(graph, "DynamicQuantizeLinear", [values], outputs=3).outputs)

    def _per_patch(self, layer: Layer, values: ir.Value) -> _Quantized:
        """A patch's peak is the highest of its positions' peaks, which are found before the patches multiply them."""
        editor, graph = self._editor, graph_of(layer.node)
        values = kept_channels_last(editor, layer, values)
        peaks = patches(editor, layer, self._peaks(graph, editor.op(graph, "Abs", values)))
        peaks = self._peaks(graph, peaks) if taps(layer) > 1 else peaks
        return self._per_row(graph, patches(editor, layer, values), peaks)

    def _peaks(self, graph: ir.Graph, sizes: ir.Value) -> ir.Value:
        return self._editor.reduce(graph, "ReduceMax", sizes, [-1])

    def _per_row(self, graph: ir.Graph, values: ir.Value, peaks: ir.Value) -> _Quantized:
        """The kernel takes one range, so each row is first brought to a peak of 1. Quiet ones then keep detail."""
        editor = self._editor
        peaks = editor.op(graph, "Max", peaks, editor.scalar("least", _LEAST_SCALE))
        scaled = editor.op(graph, "Mul", values, editor.op(graph, "Reciprocal", peaks))
        return self._whole(graph, scaled)._replace(peaks=peaks)

    def _product(self, layer: Layer, integers: ir.Value, weights: ir.Value, zero_point: ir.Value | None) -> ir.Node:
        editor, graph = self._editor, graph_of(layer.node)
        if layer.kind is not Kind.CONV:
            return self._matrix_product(graph, integers, weights, zero_point)
        inputs = [
            integers,
            weights,
            zero_point or editor.scalar("zero", np.uint8(0)),
            editor.scalar("zero", np.uint8(128)),
        ]
        product = editor.node(graph, "ConvInteger", inputs)
        product.attributes.update(layer.node.attributes)
        return product

    def _matrix_product(
        self, graph: ir.Graph, rows: ir.Value, matrix: ir.Value, zero_point: ir.Value | None
    ) -> ir.Node:
        inputs = [rows, matrix, zero_point, self._editor.scalar("zero", np.int8(0))]
        return self._editor.node(graph, "MatMulInteger", inputs if zero_point else inputs[:2])

    def _weight_sums(self, layer: Layer, integers: ir.Value, weights: ir.Value) -> ir.Value:
        """The layer's result for an input of ones. A convolution's is lower where it reaches into the padding."""
        editor, graph = self._editor, graph_of(layer.node)
        if layer.kind is not Kind.CONV:
            ones = editor.constant("ones", np.ones(layer.input_channels, np.uint8))
        else:
            start, stop = (editor.constant("bound", np.array([bound], np.int64)) for bound in (0, 1))
            shape = editor.op(graph, "Shape", editor.op(graph, "Slice", integers, start, stop))
            ones = editor.op(graph, "ConstantOfShape", shape, value=ir.tensor(np.ones(1, np.uint8)))
        return self._product(layer, ones, weights, None).outputs[0]

    def _per_item(self, graph: ir.Graph, values: ir.Value, axes: list[int] | None) -> _Quantized:
        editor = self._editor
        zero, top = editor.scalar("zero", np.float32(0)), editor.scalar("top", np.float32(255))
        low = editor.op(graph, "Min", self._reduce(graph, "ReduceMin", values, axes), zero)
        high = editor.op(graph, "Max", self._reduce(graph, "ReduceMax", values, axes), zero)
        step = editor.op(graph, "Div", editor.op(graph, "Sub", high, low), top)
        scale = editor.op(graph, "Max", step, editor.scalar("least", _LEAST_SCALE))
        zero_point = editor.op(graph, "Round", editor.op(graph, "Div", editor.op(graph, "Neg", low), scale))
        steps = editor.op(graph, "Add", editor.op(graph, "Round", editor.op(graph, "Div", values, scale)), zero_point)
        integers = editor.op(graph, "Cast", editor.op(graph, "Clip", steps, zero, top), to=ir.DataType.UINT8)
        return _Quantized(integers, scale, zero_point)

    def _reduce(self, graph: ir.Graph, op_type: str, values: ir.Value, axes: list[int] | None) -> ir.Value:
        """One number for each item, at the rank of `values`."""
        editor = self._editor
        if axes is not None:
            return editor.reduce(graph, op_type, values, axes)
        reduced = editor.reduce(graph, op_type, editor.op(graph, "Flatten", values), [1])
        rank = editor.op(graph, "Shape", editor.op(graph, "Shape", values))
        others = editor.op(graph, "Sub", rank, editor.scalar("one", np.int64(1)))
        ones = editor.op(graph, "ConstantOfShape", others, value=ir.tensor(np.ones(1, np.int64)))
        shape = editor.op(graph, "Concat", editor.constant("items", np.array([-1], np.int64)), ones, axis=0)
        return editor.op(graph, "Reshape", reduced, shape)


def _rank(layer: Layer) -> int | None:
    shape = layer.weights[0].shape if layer.kind is Kind.CONV else layer.node.outputs[0].shape
    return None if shape is None else len(shape)


def _within_item(layer: Layer, model: ir.Model) -> list[int] | None:
    """All axes of the layer's input but the batch axis, or None if its rank is not known."""
    if layer.kind is Kind.CONV:
        return list(range(1, len(layer.weights[0].shape)))
    shape = layer.inputs[0].shape
    if shape is None:
        return None
    leading = {str(value.shape[0]) for value in model.graph.inputs if value.shape and value.shape.is_dynamic(0)}
    batch_axis = next((axis for axis, size in enumerate(shape[:-1]) if str(size) in leading - {"None"}), 0)
    return [axis for axis in range(len(shape)) if axis != batch_axis] or [0]
