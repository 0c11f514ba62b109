"""Writing each layer's weights and bias in the form that the plan gives it."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from calib.encode.encoding import EncodedLayer, EncodedWeight, Encoding
from calib.graph.edit import Editor, set_input
from calib.graph.layers import Kind, Layer, Weight
from calib.graph.rows import from_rows
from calib.graph.walk import attribute, graph_of, name_of, op_of, operand
from calib.numerics.weights import Floats, WeightFormat
from calib.plan.model import Form
from calib.rewrite.expansion import Expander
from calib.rewrite.lstm import replace_lstm
from calib.rewrite.matrices import MatrixWriter
from calib.rewrite.runtime_ranges import RuntimeRanges
from calib.targets.target import Target

_UNSIGNED_ZERO = 128


class WeightWriter:
    """Reads the graph when it is made, before any edit, and edits in `write`."""

    def __init__(self, editor: Editor, encoding: Encoding, target: Target) -> None:
        self._casts_integers = target.folds_constants
        self._editor, self._layers, self._weights = editor, encoding.layers, encoding.weights
        self._floats, self._expander, self._matrices = encoding.floats, Expander(editor), MatrixWriter(editor)
        self._ranges = RuntimeRanges(editor, encoding.layers, target, self._matrices)
        self._stored: dict[ir.Value, ir.Value] = {}
        self._restorations: dict[tuple[ir.Value, ir.Graph], ir.Value] = {}

    def write(self, output_gains: Mapping[Layer, Floats]) -> None:
        self._stored = {source: self._store(encoded) for source, encoded in self._weights.items()}
        for layer, encoded in self._layers.items():
            self._write_layer(layer, encoded, output_gains.get(layer))
        narrowed: dict[ir.Value, ir.Value] = {}
        for layer, number_format in self._floats.items():
            for weight in layer.weights:
                if weight.source not in narrowed:
                    array = weight.array.astype(number_format.dtype)
                    narrowed[weight.source] = self._editor.constant(f"{name_of(weight.source)}_h", array)
                self._write_floats(layer, weight, narrowed[weight.source])

    def _write_floats(self, layer: Layer, weight: Weight, stored: ir.Value) -> None:
        editor, graph = self._editor, graph_of(layer.node)
        if weight.transposed:
            stored = editor.op(graph, "Transpose", stored, perm=[1, 0])
            stored.type = ir.TensorType(ir.DataType.from_numpy(self._floats[layer].dtype))
        layer.node.replace_input_with(weight.index, editor.op(graph, "Cast", stored, to=ir.DataType.FLOAT))

    def _store(self, encoded: EncodedWeight) -> ir.Value:
        name, rows = f"{name_of(encoded.weight.source)}_q", encoded.quantized.rows
        if encoded.format.is_expanded:
            graphs = {reader.graph for reader in encoded.weight.source.consumers()}
            is_local = len(graphs) == 1 and not encoded.weight.transposed
            return self._expander.weight(
                graph_of(encoded.layer.node) if is_local else self._editor.model.graph, encoded
            )
        if encoded.format.is_blocked:
            return self._editor.constant(name, _tensor(rows.T, encoded.format))
        array = from_rows(encoded.layer, encoded.weight, rows)
        if encoded.stored_unsigned:
            array = array.view(np.uint8) ^ np.uint8(_UNSIGNED_ZERO)
        return self._editor.constant(name, np.ascontiguousarray(array))

    def _write_layer(self, layer: Layer, planned: EncodedLayer, gains: Floats | None) -> None:
        form = planned.form
        if layer.kind is Kind.RECURRENT and form.is_integer:
            grids = [self._weights[weight.source].quantized.grid for weight in layer.weights]
            matrices = [self._stored[weight.source] for weight in layer.weights]
            return replace_lstm(self._editor, layer, matrices, [grid.scales[:, 0] for grid in grids])
        bias = planned.bias if gains is None or planned.bias is None else planned.bias / gains
        for weight in layer.weights:
            encoded, stored = self._weights[weight.source], self._stored[weight.source]
            if (centre := encoded.quantized.centre) is not None:
                self._add_after(layer, self._editor.constant("centre", centre))
            scales = encoded.quantized.grid.scales if gains is None else encoded.quantized.grid.scales / gains[:, None]
            if encoded.format.is_blocked:
                self._write_blocks(layer, encoded, stored, scales)
                continue
            scales = scales[0, 0] if encoded.per_tensor and gains is None else scales[:, 0]
            if layer.kind is Kind.TABLE:
                self._write_table(layer, stored, scales)
            elif form is Form.WEIGHTS:
                layer.node.replace_input_with(weight.index, self._restored(layer, weight, stored, scales))
            elif form is Form.STATIC:
                layer.node.replace_input_with(weight.index, self._dequantized(layer, weight, stored, scales))
                if bias is not None and planned.input_scale is not None:
                    bias_scales = np.float32(planned.input_scale) * scales
                    return self._set_bias(layer, self._integer_bias(layer, bias, bias_scales))
            else:
                turned = weight.transposed != bool(attribute(layer.node, "transB"))
                integers = self._integers(layer, stored, turned)
                return self._ranges.replace(layer, form, integers, scales, bias, encoded.quantized.rotation)
        if bias is not None:
            self._set_bias(layer, self._editor.constant("bias", bias))

    def _integers(self, layer: Layer, value: ir.Value, turned: bool) -> ir.Value:
        """The stored weight as the layer's kernel takes it. Runtimes fold these nodes when they load the model."""
        editor, graph = self._editor, graph_of(layer.node)
        if turned:
            value = editor.op(graph, "Transpose", value, perm=[1, 0])
        if self._layers[layer].unsigned and not self._weights[layer.weights[0].source].stored_unsigned:
            wide = editor.op(graph, "Cast", value, to=ir.DataType.INT32)
            shifted = editor.op(graph, "Add", wide, editor.scalar("zero", np.int32(_UNSIGNED_ZERO)))
            value = editor.op(graph, "Cast", shifted, to=ir.DataType.UINT8)
        return value

    def _restored(self, layer: Layer, weight: Weight, value: ir.Value, scales: Floats) -> ir.Value:
        """Cast and Mul, unlike DequantizeLinear, are folded at load, so the layer runs as fast as it did."""
        editor, graph = self._editor, graph_of(layer.node)
        if scales.ndim and weight.axis is not None:
            scales = scales.reshape(weight.scale_shape)
        if (restored := self._restorations.get((value, graph))) is None:
            floats = editor.op(graph, "Cast", value, to=ir.DataType.FLOAT)
            restored = editor.op(graph, "Mul", floats, editor.constant("scale", scales))
            self._restorations[value, graph] = restored
        return editor.op(graph, "Transpose", restored, perm=[1, 0]) if weight.transposed else restored

    def _dequantized(self, layer: Layer, weight: Weight, value: ir.Value, scales: Floats) -> ir.Value:
        editor = self._editor
        zeros = (
            np.full(scales.shape, _UNSIGNED_ZERO, np.uint8)
            if self._layers[layer].unsigned
            else np.zeros(scales.shape, np.int8)
        )
        inputs = (
            self._integers(layer, value, weight.transposed),
            editor.constant("scale", scales),
            editor.constant("zero", zeros),
        )
        axis = {"axis": (weight.axis or 0) ^ weight.transposed} if scales.ndim else {}
        return editor.op(graph_of(layer.node), "DequantizeLinear", *inputs, **axis)

    def _write_blocks(self, layer: Layer, encoded: EncodedWeight, stored: ir.Value, scales: Floats) -> None:
        """A product's are [inputs, outputs], the one layout of standard ops that becomes MatMulNBits."""
        editor, node, quantized, grid = self._editor, layer.node, encoded.quantized, encoded.quantized.grid
        if layer.kind is Kind.TABLE and quantized.rounded:
            return self._matrices.look_up(node, quantized.rounded)
        if quantized.rotation:
            node.replace_input_with(0, self._matrices.rotated(graph_of(node), operand(node, 0), quantized.rotation))
        node.attributes.pop("transB", None)
        inputs = (
            stored,
            editor.constant("scale", scales.T.copy()),
            editor.constant("zero", _tensor(grid.zero_points.T, encoded.format)),
        )
        node.replace_input_with(
            1, editor.op(graph_of(node), "DequantizeLinear", *inputs, axis=0, block_size=grid.block)
        )

    def _write_table(self, layer: Layer, table: ir.Value, scales: Floats) -> None:
        """Only the rows that are looked up are turned back into floats."""
        editor, graph, rows = self._editor, graph_of(layer.node), layer.node.outputs[0]
        factors = editor.constant("scale", scales[:, None] if scales.ndim else scales)
        if scales.ndim:
            factors = editor.op(graph, "Gather", factors, operand(layer.node, 1))
        if self._casts_integers:
            reader = editor.node(graph, "Cast", [rows], to=ir.DataType.FLOAT)
            floats = reader.outputs[0]
        else:
            # Runtimes see that a Gather between equal quantizers moves integers.
            unit = editor.scalar("scale", np.float32(1)) if scales.ndim else factors, editor.scalar("zero", np.int8(0))
            table = editor.op(graph, "DequantizeLinear", table, *unit)
            reader = editor.node(graph, "QuantizeLinear", [rows, *unit])
            floats = editor.op(graph, "DequantizeLinear", reader.outputs[0], *unit)
        layer.node.replace_input_with(0, table)
        is_scaled = not (self._casts_integers or scales.ndim)
        editor.hand_over(rows, floats if is_scaled else editor.op(graph, "Mul", floats, factors), keep=[reader])
        rows.type = None

    def _integer_bias(self, layer: Layer, bias: Floats, scales: Floats) -> ir.Value:
        """Kernels take the bias's scale to be the input's times the weight's, whatever is written here."""
        editor = self._editor
        inputs = editor.constant("bias", np.rint(bias / scales).astype(np.int32)), editor.constant("scale", scales)
        return editor.op(graph_of(layer.node), "DequantizeLinear", *inputs, **({"axis": 0} if scales.ndim else {}))

    def _set_bias(self, layer: Layer, bias: ir.Value) -> None:
        if op_of(layer.node) != "MatMul":
            set_input(layer.node, 2, bias)
        elif layer.bias_add is not None:
            layer.bias_add.replace_input_with(list(layer.bias_add.inputs).index(layer.bias), bias)
        else:
            self._add_after(layer, bias)

    def _add_after(self, layer: Layer, bias: ir.Value) -> None:
        add = self._editor.node(graph_of(layer.node), "Add", [layer.result, bias])
        self._editor.hand_over(layer.result, add.outputs[0], keep=[add])


def _tensor(codes: NDArray[np.int8], number_format: WeightFormat) -> ir.TensorProtocol:
    return ir.Tensor(np.ascontiguousarray(codes).view(number_format.dtype))
