"""Writing each layer's weights and bias in the form that the plan gives it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from calib.graph.edit import Editor, set_input
from calib.graph.layers import Kind, Layer, Weight
from calib.graph.rows import from_rows
from calib.graph.walk import attribute, constant, graph_of, name_of, op_of, operand
from calib.numerics.weights import Floats
from calib.plan.model import Form
from calib.plan.placement import Placement
from calib.rewrite.coder import Coder, Codes, recipe_for, takes_unsigned_weights, widened
from calib.rewrite.runtime_ranges import RuntimeRanges

# Half of int32, which leaves the other half for the products that are added to it.
_BIAS_LIMIT = 2**30
_UNSIGNED_ZERO = 128


@dataclass(frozen=True, eq=False)
class _Stored:
    """A weight's integers, in its own layout."""

    value: ir.Value
    codes: Codes
    per_tensor: bool


class WeightWriter:
    """Reads the placement when it is made, before any edit, and edits in `write`."""

    def __init__(self, editor: Editor, placement: Placement, coder: Coder) -> None:
        self._editor, self._placement = editor, placement
        self._layers = [layer for layer in placement.topology.layers if placement.form(layer) is not Form.FLOAT]
        self._forms = {layer: placement.form(layer) for layer in self._layers}
        self._unsigned = {layer for layer in self._layers if takes_unsigned_weights(placement, layer)}
        self._ranges = RuntimeRanges(editor, self._layers)
        self._first_use: dict[ir.Value, tuple[Layer, Weight, bool]] = {}
        self.codes: dict[ir.Value, Codes] = {}
        for layer in self._layers:
            for weight in layer.weights:
                if weight.source not in self.codes:
                    recipe = recipe_for(placement, layer, weight)
                    self.codes[weight.source] = coder.codes(layer, weight, recipe, self._input_means(layer))
                    self._first_use[weight.source] = layer, weight, recipe.per_tensor or weight.axis is None
        self._stored: dict[ir.Value, _Stored] = {}

    def write(self, input_scales: Mapping[ir.Node, float], output_gains: Mapping[Layer, Floats]) -> None:
        biases = {layer: self._bias(layer) for layer in self._layers}
        integer_bias = [
            layer
            for layer in self._layers
            if self._forms[layer] is Form.STATIC and biases[layer] is not None and self._placement.target.integer_bias
        ]
        codes = dict(self.codes)
        for layer in integer_bias:
            source = layer.weights[0].source
            least = np.abs(np.asarray(biases[layer])) / np.float32(input_scales[layer.node] * _BIAS_LIMIT)
            least = np.maximum(least, np.float32(1e-36 / input_scales[layer.node]))
            per_tensor, rows = self._first_use[source][2], len(codes[source].rows)
            codes[source] = widened(codes[source], np.full(rows, least.max()) if per_tensor else least)
        self._stored = {source: self._store(source, coded) for source, coded in codes.items()}
        with_integer_bias = set(integer_bias)
        for layer in self._layers:
            gains, bias = output_gains.get(layer), biases[layer]
            bias = bias if gains is None or bias is None else bias / gains
            input_scale = input_scales[layer.node] if layer in with_integer_bias else None
            self._write_layer(layer, bias, gains, input_scale)

    def _input_means(self, layer: Layer) -> NDArray[np.float16] | None:
        # At 4 bits the mean error is worth an Add of its own.
        is_packed = op_of(layer.node) == "MatMul" and self._placement.plan.layers[layer.name].weights == "int4"
        if not (layer.takes_bias or is_packed) or len(self._placement.topology.sharers[layer.weights[0].source]) > 1:
            return None
        tensor = self._placement.plan.tensors.get(name_of(layer.inputs[0]))
        return tensor.means if tensor and tensor.axis == (1 if layer.kind is Kind.CONV else -1) else None

    def _bias(self, layer: Layer) -> Floats | None:
        bias, drift = constant(layer.bias), self.codes[layer.weights[0].source].drift if layer.weights else None
        return bias if drift is None else (0 if bias is None else bias) - drift

    def _store(self, source: ir.Value, codes: Codes) -> _Stored:
        layer, weight, per_tensor = self._first_use[source]
        array = from_rows(layer, weight, codes.rows)
        if self._is_stored_unsigned(source):
            array = array.view(np.uint8) ^ np.uint8(_UNSIGNED_ZERO)
        tensor = ir.Tensor(np.ascontiguousarray(array)) if codes.grid.low else _uint4(codes.rows.T)
        return _Stored(self._editor.constant(f"{name_of(source)}_q", tensor), codes, per_tensor)

    def _is_stored_unsigned(self, source: ir.Value) -> bool:
        return all(
            layer in self._unsigned for layer in self._placement.topology.sharers[source] if layer in self._forms
        )

    def _write_layer(self, layer: Layer, bias: Floats | None, gains: Floats | None, input_scale: float | None) -> None:
        form = self._forms[layer]
        for weight in layer.weights:
            stored = self._stored[weight.source]
            scales = stored.codes.grid.scales if gains is None else stored.codes.grid.scales / gains[:, None]
            if not stored.codes.grid.low:
                layer.node.replace_input_with(weight.index, self._blocks(layer, stored, scales))
                continue
            scales = scales[0, 0] if stored.per_tensor and gains is None else scales[:, 0]
            if layer.kind is Kind.TABLE:
                self._write_table(layer, stored.value, scales)
            elif form is Form.WEIGHTS:
                layer.node.replace_input_with(weight.index, self._restored(layer, weight, stored.value, scales))
            elif form is Form.STATIC:
                layer.node.replace_input_with(weight.index, self._dequantized(layer, weight, stored.value, scales))
                if bias is not None and input_scale is not None:
                    return self._set_bias(layer, self._integer_bias(layer, bias, np.float32(input_scale) * scales))
            else:
                turned = weight.transposed != bool(attribute(layer.node, "transB"))
                return self._ranges.replace(layer, form, self._integers(layer, stored.value, turned), scales, bias)
        if bias is not None:
            self._set_bias(layer, self._editor.constant("bias", bias))

    def _integers(self, layer: Layer, value: ir.Value, turned: bool) -> ir.Value:
        """The stored weight as the layer's kernel takes it. Runtimes fold these nodes when they load the model."""
        editor, graph = self._editor, graph_of(layer.node)
        if turned:
            value = editor.op(graph, "Transpose", value, perm=[1, 0])
        if layer in self._unsigned and not self._is_stored_unsigned(layer.weights[0].source):
            wide = editor.op(graph, "Cast", value, to=ir.DataType.INT32)
            shifted = editor.op(graph, "Add", wide, editor.scalar("zero", np.int32(_UNSIGNED_ZERO)))
            value = editor.op(graph, "Cast", shifted, to=ir.DataType.UINT8)
        return value

    def _restored(self, layer: Layer, weight: Weight, value: ir.Value, scales: Floats) -> ir.Value:
        """Cast and Mul, unlike DequantizeLinear, are folded at load, so the layer runs as fast as it did."""
        editor, graph = self._editor, graph_of(layer.node)
        if scales.ndim and weight.axis is not None:
            scales = scales.reshape(-1, *[1] * (len(weight.shape) - 1 - weight.axis))
        floats = editor.op(graph, "Cast", value, to=ir.DataType.FLOAT)
        restored = editor.op(graph, "Mul", floats, editor.constant("scale", scales))
        return editor.op(graph, "Transpose", restored, perm=[1, 0]) if weight.transposed else restored

    def _dequantized(self, layer: Layer, weight: Weight, value: ir.Value, scales: Floats) -> ir.Value:
        editor = self._editor
        zeros = (
            np.full(scales.shape, _UNSIGNED_ZERO, np.uint8)
            if layer in self._unsigned
            else np.zeros(scales.shape, np.int8)
        )
        inputs = (
            self._integers(layer, value, weight.transposed),
            editor.constant("scale", scales),
            editor.constant("zero", zeros),
        )
        axis = {"axis": (weight.axis or 0) ^ weight.transposed} if scales.ndim else {}
        return editor.op(graph_of(layer.node), "DequantizeLinear", *inputs, **axis)

    def _blocks(self, layer: Layer, stored: _Stored, scales: Floats) -> ir.Value:
        """As [inputs, outputs], the one layout that becomes MatMulNBits."""
        editor, grid = self._editor, stored.codes.grid
        layer.node.attributes.pop("transB", None)
        inputs = (
            stored.value,
            editor.constant("scale", scales.T.copy()),
            editor.constant("zero", _uint4(grid.zero_points.T)),
        )
        return editor.op(graph_of(layer.node), "DequantizeLinear", *inputs, axis=0, block_size=grid.block)

    def _write_table(self, layer: Layer, table: ir.Value, scales: Floats) -> None:
        """Only the rows that are looked up are turned back into floats."""
        editor, graph, rows = self._editor, graph_of(layer.node), layer.node.outputs[0]
        factors = editor.constant("scale", scales[:, None] if scales.ndim else scales)
        if scales.ndim:
            factors = editor.op(graph, "Gather", factors, operand(layer.node, 1))
        layer.node.replace_input_with(0, table)
        cast = editor.node(graph, "Cast", [rows], to=ir.DataType.FLOAT)
        editor.hand_over(rows, editor.op(graph, "Mul", cast.outputs[0], factors), keep=[cast])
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
            add = self._editor.node(graph_of(layer.node), "Add", [layer.result, bias])
            self._editor.hand_over(layer.result, add.outputs[0], keep=[add])


def _uint4(codes: NDArray[np.int8]) -> ir.TensorProtocol:
    return ir.Tensor(np.ascontiguousarray(codes).view(np.uint8), dtype=ir.DataType.UINT4)
