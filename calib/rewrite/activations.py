"""Writing the quantizers of activations."""

import json

import numpy as np
import onnx_ir as ir

from calib.graph.edit import Editor
from calib.graph.layers import Layer
from calib.graph.topology import clamp_bounds
from calib.graph.walk import attribute, constant, graph_of, name_of, op_of, operand, sole_reader
from calib.numerics.schemes import Parameters
from calib.numerics.weights import Floats
from calib.plan.model import Form
from calib.plan.placement import Placement, can_emit_gains

IO_METADATA_KEY = "calib.quantized_io"
_SHAPE_READERS = ("Shape", "Size")


class ActivationWriter:
    """Reads the placement first and edits afterwards, since edits move the names that a plan refers to."""

    def __init__(self, editor: Editor, placement: Placement) -> None:
        self._editor, self._placement = editor, placement
        self._made = {value: placement.parameters(value, scheme) for value, scheme in placement.integer_tensors.items()}
        self._reads = [
            (node, index, operand(node, index), placement.parameters(operand(node, index), scheme, node))
            for node, index, scheme in placement.integer_inputs
        ]
        dynamic = (layer for layer in placement.topology.multiplying if layer in placement.integer_layers)
        self._dynamic_reads = [
            (layer.node, layer.inputs[0]) for layer in dynamic if placement.form(layer) is not Form.STATIC
        ]
        self._integer_nodes = {layer.node for layer in placement.integer_layers}
        self.output_gains: dict[Layer, Floats] = {}
        """The layers that divide their result by these."""
        self._divided: dict[ir.Value, ir.Value] = {}
        self._pairs: dict[tuple[ir.Value, Parameters, ir.Graph], ir.Value] = {}
        self._ports: dict[str, dict[str, object]] = {}

    def write(self) -> None:
        for value, equalization in self._placement.equalizations.items():
            self._divided[value] = self._divide(value, equalization.gains)
        for value, parameters in self._made.items():
            self._make_integer(value, parameters)
        for node, index, value, parameters in self._reads:
            key = value, parameters, graph_of(node)
            if key not in self._pairs:
                self._pairs[key] = self._pair(graph_of(node), self._divided.get(value, value), parameters)
            self._pairs[key].shape = value.shape  # which a target's passes read
            node.replace_input_with(index, self._pairs[key])
        for node, index, parameters in self._placement.integer_constants:
            codes = self._editor.constant("constant", parameters.quantize(np.asarray(constant(node.inputs[index]))))
            restored = self._editor.op(graph_of(node), "DequantizeLinear", codes, *self._scale_and_zero(parameters))
            node.replace_input_with(index, restored)
        for node, value in self._dynamic_reads:
            node.replace_input_with(0, self._divided.get(value, value))
        for layer in self.output_gains:
            self._rename(layer.node.outputs[0], layer.result)
        if self._ports:
            self._editor.model.metadata_props[IO_METADATA_KEY] = json.dumps(self._ports)

    def _pair(self, graph: ir.Graph, value: ir.Value, parameters: Parameters) -> ir.Value:
        integers = self._editor.op(graph, "QuantizeLinear", value, *self._scale_and_zero(parameters))
        return self._editor.op(graph, "DequantizeLinear", integers, *self._scale_and_zero(parameters))

    def _scale_and_zero(self, parameters: Parameters) -> tuple[ir.Value, ir.Value]:
        scale = self._editor.scalar("scale", np.float32(parameters.scale))
        return scale, self._editor.scalar("zero", parameters.scheme.dtype.type(parameters.zero_point))

    def _make_integer(self, value: ir.Value, parameters: Parameters) -> None:
        editor, graph, producer = self._editor, graph_of(value), value.producer()
        if producer is not None and not _vanishes(producer, parameters):
            # A clamp that stays would keep the kernel before it from its quantizer.
            producer.replace_input_with(0, self._pair(graph, operand(producer, 0), parameters))
        is_port = value in self._placement.ports
        if is_port and producer is None:
            uses = tuple(value.uses())
            restored = editor.op(graph, "DequantizeLinear", value, *self._scale_and_zero(parameters))
            for reader, index in uses:
                reader.replace_input_with(index, restored)
            dequantized, integers, restored.shape = restored, value, value.shape
        else:
            quantizer = editor.node(graph, "QuantizeLinear", [value, *self._scale_and_zero(parameters)])
            integers = quantizer.outputs[0]
            restored = dequantized = editor.op(graph, "DequantizeLinear", integers, *self._scale_and_zero(parameters))
            if value in self._placement.equalizations:
                gains = self._broadcast(value, self._placement.equalizations[value].gains)
                restored = editor.op(graph, "Mul", dequantized, gains)
            editor.hand_over(value, restored, keep=[quantizer])
            if is_port:
                editor.hand_over(restored, integers, keep=restored.consumers())
        if is_port:
            self._describe_port(integers, parameters)
        self._pairs[value, parameters, graph] = self._divided[value] = dequantized

    def _describe_port(self, port: ir.Value, parameters: Parameters) -> None:
        port.type = ir.TensorType(ir.DataType.from_numpy(parameters.scheme.dtype))
        self._ports[name_of(port)] = {
            "dtype": parameters.scheme.dtype.name,
            "scale": parameters.scale,
            "zero_point": parameters.zero_point,
        }

    def _divide(self, value: ir.Value, gains: Floats) -> ir.Value:
        """The tensor over its gains: from its producer if nothing else needs the plain one, or else from a Mul."""
        topology = self._placement.topology
        if value in self._made:
            if value in topology.writers:
                self.output_gains[topology.writers[value]] = gains
            return value
        readers = (node for node in value.consumers() if op_of(node) not in _SHAPE_READERS)
        only_multiplied = all(node in self._integer_nodes and value not in node.inputs[1:] for node in readers)
        if only_multiplied and not value.is_graph_output():
            writer = topology.writers.get(value)
            if writer and can_emit_gains(topology, value) and self._placement.has_integer_weights(writer):
                self.output_gains[writer] = gains
                self._rename(value)
                return value
            if topology.channels[value].axis == -1 and self._fold_into_norm(value, gains):
                self._rename(value)
                return value
        return self._editor.op(graph_of(value), "Mul", value, self._broadcast(value, np.reciprocal(gains)))

    def _fold_into_norm(self, value: ir.Value, gains: Floats) -> bool:
        """Divide the scale and shift of a LayerNormalization, whether it is one op or spelled out."""
        node = value.producer()
        slots: list[tuple[ir.Node, int]] = []
        if node is not None and op_of(node) == "LayerNormalization" and attribute(node, "axis", -1) == -1:
            slots = [(node, index) for index in (1, 2) if index < len(node.inputs) and node.inputs[index] is not None]
        elif node is not None and op_of(node) in ("Add", "Mul"):
            slots = [(node, int(constant(node.inputs[1]) is not None))]
            scaled = operand(node, 1 - slots[0][1])
            if op_of(node) == "Add":
                scaler = scaled.producer()
                if scaler is None or op_of(scaler) != "Mul" or sole_reader(scaled) is not node:
                    return False
                slots.append((scaler, int(constant(scaler.inputs[1]) is not None)))
        arrays = [constant(node.inputs[index]) for node, index in slots]
        if not slots or any(array is None or array.shape != gains.shape for array in arrays):
            return False
        for (node, index), array in zip(slots, arrays, strict=True):
            node.replace_input_with(index, self._editor.constant("norm", np.asarray(array) / gains))
            self._rename(node.outputs[0])
        return True

    def _rename(self, *values: ir.Value) -> None:
        """A tensor keeps its name only while it holds what the float model's does."""
        for value in values:
            value.name = self._editor.names.fresh("balanced")

    def _broadcast(self, value: ir.Value, factors: Floats) -> ir.Value:
        rank = self._placement.topology.channels[value].rank
        return self._editor.constant("gains", factors.reshape(-1, *[1] * (rank - 2)) if rank else factors)


def _vanishes(node: ir.Node, parameters: Parameters) -> bool:
    """False for a Relu or Clip that does more than the quantizer's own saturation."""
    bounds, (low, high) = clamp_bounds(node), parameters.representable
    return bounds is None or bool(bounds.low <= np.float32(low) and np.float32(high) <= bounds.high)
