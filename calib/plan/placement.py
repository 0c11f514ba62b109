"""Where the quantizers go. It follows from the layers' forms, so a plan does not store it."""

import numpy as np
import onnx_ir as ir

from calib.graph.layers import Kind, Layer
from calib.graph.ops import Role, data_inputs, role_of
from calib.graph.topology import Topology, connector_outputs, input_layout, is_float_tensor, joining_nodes, past_clamp
from calib.graph.types import tensor_type
from calib.graph.walk import constant, name_of, op_of, operand, stored
from calib.numerics.schemes import SCHEMES, Parameters, Range, Scheme
from calib.numerics.weights import FLOAT16
from calib.plan.half import can_be_half
from calib.plan.masks import without_mask
from calib.plan.model import Equalization, Form, Plan


class Placement:
    def __init__(self, topology: Topology, plan: Plan) -> None:
        self.topology, self.plan, self.target = topology, plan, plan.rules
        self.integer_layers = {layer for layer in topology.layers if self.form(layer).is_integer}
        static = [layer for layer in topology.multiplying if self.form(layer) is Form.STATIC]
        graph = topology.model.graph
        ports = [value for value in (*graph.inputs, *graph.outputs) if plan.quantized_io and is_float_tensor(value)]
        self.ports = [value for value in dict.fromkeys(ports) if name_of(value) in plan.tensors]
        """The model's inputs and outputs that become integers."""
        self.integer_tensors = dict.fromkeys(self.ports, SCHEMES[plan.scheme])
        """The tensors that exist only as integers, such as those that integer kernels write."""
        for layer in static:
            if layer.kind in self.target.quantized_outputs:
                self.integer_tensors[past_clamp(layer.result)] = self.scheme(layer)
        self.integer_inputs = [
            (layer.node, index, self.scheme(layer)) for layer in static for index in layer.activations
        ]
        """The inputs of nodes that take integers."""
        candidates = (node for node in topology.connectors if self.target.quantized_outputs and self._may_join(node))
        wanted = {value for layer in static for value in layer.inputs}
        self.connectors = {
            node: self._join(node) for node in joining_nodes(candidates, set(self.integer_tensors), wanted)
        }
        for node, scheme in self.connectors.items():
            self.integer_inputs += [(node, index, scheme) for index in range(len(data_inputs(node)))]
        self.integer_constants: list[tuple[ir.Node, int, Parameters]] = []
        """The constant inputs of nodes other than layers that take integers."""
        if plan.integer_only and self.target.wide_scheme:
            self._join_the_rest(SCHEMES[self.target.wide_scheme])
        tensors = [
            *(value for layer in topology.multiplying for value in layer.inputs if layer in self.integer_layers),
            *self.integer_tensors,
        ]
        self.equalizations = {
            member: equalization for value in tensors for member, equalization in self._usable_equalizations(value)
        }

    def form(self, layer: Layer) -> Form:
        decided = self.plan.layers.get(layer.name)
        return decided.form if decided else Form.FLOAT

    def has_integer_weights(self, layer: Layer) -> bool:
        return self.form(layer) is not Form.FLOAT and self.plan.layers[layer.name].weight_format.grid is not None

    def half_nodes(self) -> list[ir.Node]:
        """Those that compute in float16."""
        if self.plan.float_type != FLOAT16.name:
            return []
        # A Cast must not come between an integer kernel and its quantizers, unless those are in float16 too.
        tables = (
            layer for layer in self.topology.layers if layer.kind is Kind.TABLE and self.has_integer_weights(layer)
        )
        integer = {layer.node for layer in tables}
        if not self.target.accepts.half_scales:
            integer |= {node for layer in self.integer_layers for node in (layer.node, layer.bias_add) if node}
            integer |= {*self.connectors, *filter(None, (value.producer() for value in self.integer_tensors))}
        nodes = filter(can_be_half, self.topology.model.graph.all_nodes())
        return [node for node in nodes if node not in integer and name_of(node) not in self.plan.float32_nodes]

    def scheme(self, layer: Layer) -> Scheme:
        return SCHEMES[self.plan.layers[layer.name].scheme]

    def quantized(self) -> dict[ir.Value, Scheme]:
        """Each tensor that has static parameters."""
        return {operand(node, index): scheme for node, index, scheme in self.integer_inputs} | self.integer_tensors

    def source(self, value: ir.Value) -> ir.Value:
        """The tensor whose range `value` is quantized over."""
        while (node := value.producer()) and node in self.connectors and role_of(node) is Role.PASS_THROUGH:
            value = data_inputs(node)[0]
        return value

    def parameters(self, value: ir.Value, scheme: Scheme, reader: ir.Node | None = None) -> Parameters:
        source = self.source(value)
        span = (self.equalizations.get(value) or self.plan.tensors[name_of(source)]).range
        return self.target.passes.parameters(source, reader, span, scheme)

    def _may_join(self, node: ir.Node) -> bool:
        has_range = role_of(node) is Role.PASS_THROUGH or name_of(past_clamp(node.outputs[0])) in self.plan.tensors
        nodes = (node, past_clamp(node.outputs[0]).producer() or node)
        return has_range and self.plan.excluded.isdisjoint(map(name_of, nodes))

    def _join(self, node: ir.Node) -> Scheme:
        scheme = max(
            (self.integer_tensors[value] for value in data_inputs(node) if value in self.integer_tensors),
            key=lambda s: s.bits,
        )
        self.integer_tensors |= dict.fromkeys(connector_outputs(node), scheme)
        return scheme

    def _join_the_rest(self, wide: Scheme) -> None:
        """Sums, norms and Softmax lose too much at 8 bits, so what is not a layer gets 16."""
        layers = (layer for layer in self.topology.layers if self.form(layer) is not Form.FLOAT)
        done = {node for layer in layers for node in (layer.node, layer.bias_add)}
        done |= {*self.connectors, *(value.producer() for value in self.integer_tensors if value not in self.ports)}
        for node in self.topology.model.graph:
            inputs = {i: v for i, v in enumerate(node.inputs) if v is not None and tensor_type(v) == ir.DataType.FLOAT}
            inputs = {i: value for i, value in inputs.items() if op_of(node) != "Resize" or i == 0}
            outputs = [value for value in node.outputs if is_float_tensor(value)]
            tensors = [*outputs, *(value for value in inputs.values() if stored(value) is None)]
            if node in done or not outputs or any(name_of(value) not in self.plan.tensors for value in tensors):
                continue
            scheme = wide
            if role_of(node) is Role.PASS_THROUGH and stored(inputs[0]) is None:
                scheme = self.connectors[node] = self.integer_tensors.get(inputs[0], wide)
            for value in outputs:
                self.integer_tensors.setdefault(value, scheme)
            for index, value in inputs.items():
                if (array := constant(value)) is None:
                    self.integer_inputs.append((node, index, scheme))
                elif array.size:
                    span = Range(*np.nan_to_num([array.min(), array.max()]).tolist())
                    self.integer_constants.append((node, index, scheme.parameters(without_mask(value, span))))

    def _usable_equalizations(self, value: ir.Value) -> list[tuple[ir.Value, Equalization]]:
        """Gains need weights to go into, on each side where the tensor is an integer."""
        tensor, layout = self.plan.tensors.get(name_of(value)), self.topology.channels.get(value)
        if tensor is None or tensor.equalization is None or layout is None or layout.axis != tensor.axis:
            return []
        if value in self.integer_tensors and not can_emit_gains(self.topology, value):
            return []
        family = [member for member in pooled_family(value) if member is value or member.producer() in self.connectors]
        joined = (node for member in family for node in member.consumers() if node in self.connectors)
        if any(member in self.ports for member in family) or not all(node.outputs[0] in family for node in joined):
            return []
        readers = [
            layer
            for member in family
            for layer in self.topology.readers.get(member, ())
            if layer in self.integer_layers
        ]
        if any(self.topology.channels.get(member) != layout for member in family):
            return []
        is_absorbed = all(can_absorb_gains(self.topology, layer) for layer in readers)
        return [(member, tensor.equalization) for member in family] if is_absorbed else []


def pooled_family(value: ir.Value) -> list[ir.Value]:
    """A tensor and its max-pooled copies, whose channels keep any gain that it has."""
    return [value, *(node.outputs[0] for node in value.consumers() if op_of(node) == "MaxPool")]


def can_absorb_gains(topology: Topology, layer: Layer) -> bool:
    """Whether a gain for each channel of a layer's input can be multiplied into its weights."""
    if layer.kind not in (Kind.CONV, Kind.LINEAR) or len(topology.sharers[layer.weights[0].source]) > 1:
        return False
    return topology.channels.get(layer.inputs[0]) == input_layout(layer)


def can_emit_gains(topology: Topology, value: ir.Value) -> bool:
    """Whether the layer that writes a tensor can divide each of its channels by a gain."""
    layer = topology.writers.get(value)
    if layer is None or not layer.takes_bias or len(topology.sharers[layer.weights[0].source]) > 1:
        return False
    same_axis = topology.channels[value].axis == (1 if layer.kind is Kind.CONV else -1)
    return same_axis and (value is layer.result or op_of(value.producer()) == "Relu")
