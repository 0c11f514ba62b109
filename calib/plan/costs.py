"""What each form costs in time and in size, by a target's rates.

No clock is read while planning, so the same inputs give the same plan on any machine, however busy.
"""

from dataclasses import replace
from functools import cached_property

import onnx_ir as ir

from calib.graph.layers import Kind, Layer
from calib.graph.ops import Role, role_of
from calib.graph.topology import past_clamp
from calib.graph.walk import op_of, stored
from calib.plan.evidence import Evidence
from calib.plan.model import Form, LayerPlan
from calib.targets.target import Rates

# The scales, the nodes and their names that come with a quantized weight.
_OVERHEAD_BYTES = 120


class Costs:
    """Times are in nanoseconds."""

    def __init__(self, evidence: Evidence, rates: Rates) -> None:
        self._evidence, self._topology, self._rates = evidence, evidence.topology, rates
        self._connectors = set(self._topology.connectors)

    @cached_property
    def elements(self) -> dict[ir.Value, float]:
        """Measured where a tensor was hooked. Any other is taken to be as large as the largest it is made from."""
        sizes: dict[ir.Value, float] = {}
        for node in self._topology.model.graph.all_nodes():
            for value in node.inputs:
                if value is not None and value not in sizes and stored(value) is None:
                    sizes[value] = self._evidence.elements(value) or 0
            largest = max((sizes.get(value, 0) for value in node.inputs if value is not None), default=0)
            guess = 0 if op_of(node) in ("Shape", "Size", "GlobalAveragePool") else largest
            for value in node.outputs:
                sizes[value] = self._evidence.elements(past_clamp(value)) or guess
        return sizes

    @cached_property
    def float_time(self) -> float:
        layers = sum(self._kernel(layer, integer=False) for layer in self._topology.layers)
        return layers + sum(
            self._rates.per_node + self.elements[node.outputs[0]] * self._rates.elementwise / 2
            for node in self._topology.model.graph
        )

    def time(self, layer: Layer, choice: LayerPlan) -> float:
        """The kernel, and the conversions that it needs whatever its neighbours are."""
        if not choice.form.is_integer:
            return self._kernel(layer, integer=False)
        time = self._kernel(layer, integer=True) + self._rates.per_node
        for value in layer.inputs:
            if layer.kind is not Kind.CONV or not self._can_be_integer(value.producer(), value):
                rate = self._rates.quantize + (choice.form is not Form.STATIC) * self._rates.find_range
                time += (self._rates.per_node + self.elements[value] * rate) / len(self._topology.readers[value])
        result = past_clamp(layer.result)
        if choice.form is Form.STATIC and layer.bias_add is not None and not _becomes_gemm(layer):
            # Only the dynamic kernel takes the bias in. Here it is dequantized and added on every run.
            time += 2 * self._rates.per_node + layer.output_channels + self.elements[result] * self._rates.elementwise
        if layer.kind is Kind.CONV and not all(self._can_be_integer(node) for node in result.consumers()):
            # A float convolution would also have taken its activation function in.
            time += 2 * self._rates.per_node + self.elements[result] * (
                self._rates.dequantize + 2 * self._rates.elementwise
            )
        return time

    def border(self, value: ir.Value, reader: ir.Node) -> float:
        """What it costs when only one of a tensor's writer and this reader is in an integer region of convolutions."""
        converts = self._can_be_integer(value.producer(), value) and self._can_be_integer(reader)
        rate = self._rates.relayout + converts * (self._rates.quantize + self._rates.dequantize) / 2
        return (2 * self._rates.per_node + self.elements[value] * rate) / len(value.consumers())

    def size(self, layer: Layer, choice: LayerPlan) -> float:
        """In bytes, with a shared weight split among its layers."""
        total = 0.0
        for weight in layer.weights:
            channels = 1 if weight.axis is None else weight.shape[weight.axis]
            size = 4 * weight.size if choice.form is Form.FLOAT else weight.size + 4 * channels + _OVERHEAD_BYTES
            total += size / len(self._topology.sharers[weight.source])
        return total

    def _can_be_integer(self, node: ir.Node | None, made: ir.Value | None = None) -> bool:
        if made is not None and node is not None and role_of(node) is Role.CLAMP:
            source = node.inputs[0]
            node = source.producer() if source is not None and past_clamp(source) is made else None
        return node in self._connectors or op_of(node) == "Conv"

    def _kernel(self, layer: Layer, *, integer: bool) -> float:
        if layer.kind is Kind.TABLE:
            return self._rates.per_node
        outputs = self.elements[layer.node.outputs[0]] if layer.bias_add is None else self.elements[layer.result]
        weights = sum(weight.size for weight in layer.weights)
        if layer.kind in (Kind.CONV, Kind.LINEAR) and layer.weights:
            products = outputs * weights / max(layer.output_channels, 1)
        elif layer.kind is Kind.PRODUCT:
            # The sizes of [m, k], [k, n] and [m, n] multiply to (m * k * n) squared. Stacked matrices make it more.
            sizes = [self.elements.get(value) or weights for value in layer.node.inputs[:2] if value is not None]
            products = (outputs * sizes[0] * sizes[1]) ** 0.5 / 2
        else:
            products = outputs * weights**0.5
        rates = self._rates
        if layer.is_depthwise:
            kernel = rates.integer_depthwise if integer else rates.float_depthwise
        else:
            kernel = rates.integer_dense if integer else rates.float_dense
        if integer and not rates.has_fast_kernel(layer):
            kernel = replace(kernel, per_product=rates.float_dense.per_product)
        return rates.time(kernel, products, outputs, weights)


def _becomes_gemm(layer: Layer) -> bool:
    shape = layer.inputs[0].shape
    return shape is not None and (len(shape) == 2 or shape.is_static())
