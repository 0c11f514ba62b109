"""What each form costs in time on a CPU, in nanoseconds.

The rates are from x86 without VNNI, where integers gain least, and `benchmarks/rates.py` checks them. A plan that
is faster there should be on newer CPUs too. No clock is read while planning, so the same inputs give the same plan
on any machine, however busy.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import onnx_ir as ir

from calib.graph.layers import Kind, Layer
from calib.graph.ops import Role, role_of
from calib.graph.topology import past_clamp
from calib.graph.walk import op_of, stored
from calib.plan.evidence import Evidence
from calib.plan.model import Form, LayerPlan


@dataclass(frozen=True)
class KernelRates:
    per_product: float
    per_output: float
    per_weight: float

    def time(self, products: float, outputs: float, weights: float) -> float:
        return PER_NODE + products * self.per_product + outputs * self.per_output + weights * self.per_weight


FLOAT_DENSE = KernelRates(0.022, 0.1, 0.1)
INTEGER_DENSE = KernelRates(0.0105, 0.2, 0.03)
FLOAT_DEPTHWISE = KernelRates(0.03, 0.25, 0.0)
INTEGER_DEPTHWISE = KernelRates(0.045, 0.3, 0.0)
# Each for one element.
QUANTIZE, DEQUANTIZE, FIND_RANGE, ELEMENTWISE = 0.3, 0.14, 0.06, 0.17
RELAYOUT = 0.45
"""Float convolutions run in a blocked layout, and integer ones with the channels last."""
PER_NODE = 1000.0
# The scales, the nodes and their names that come with a quantized weight.
_OVERHEAD_BYTES = 120


class Costs:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence, self._topology = evidence, evidence.topology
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
            PER_NODE + self.elements[node.outputs[0]] * ELEMENTWISE / 2 for node in self._topology.model.graph
        )

    def time(self, layer: Layer, choice: LayerPlan) -> float:
        """The kernel, and the conversions that it needs whatever its neighbours are."""
        if not choice.form.is_integer:
            return self._kernel(layer, integer=False)
        time = self._kernel(layer, integer=True) + PER_NODE
        for value in layer.inputs:
            if layer.kind is not Kind.CONV or not self._can_be_integer(value.producer(), value):
                rate = QUANTIZE + (choice.form is not Form.STATIC) * FIND_RANGE
                time += (PER_NODE + self.elements[value] * rate) / len(self._topology.readers[value])
        result = past_clamp(layer.result)
        if choice.form is Form.STATIC and layer.bias_add is not None and not _becomes_gemm(layer):
            # Only the dynamic kernel takes the bias in. Here it is dequantized and added on every run.
            time += 2 * PER_NODE + layer.output_channels + self.elements[result] * ELEMENTWISE
        if layer.kind is Kind.CONV and not all(self._can_be_integer(node) for node in result.consumers()):
            # A float convolution would also have taken its activation function in.
            time += 2 * PER_NODE + self.elements[result] * (DEQUANTIZE + 2 * ELEMENTWISE)
        return time

    def border(self, value: ir.Value, reader: ir.Node) -> float:
        """What it costs when only one of a tensor's writer and this reader is in an integer region of convolutions."""
        converts = self._can_be_integer(value.producer(), value) and self._can_be_integer(reader)
        rate = RELAYOUT + converts * (QUANTIZE + DEQUANTIZE) / 2
        return (2 * PER_NODE + self.elements[value] * rate) / len(value.consumers())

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
            return PER_NODE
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
        if layer.is_depthwise:
            rates = INTEGER_DEPTHWISE if integer else FLOAT_DEPTHWISE
        else:
            rates = INTEGER_DENSE if integer else FLOAT_DENSE
        # The fast kernels need int8 weights and, in a convolution, whole groups of four input channels.
        is_uneven = layer.kind is Kind.CONV and not layer.is_depthwise and integer and layer.weights[0].shape[1] % 4
        if is_uneven or (integer and layer.kind is Kind.PRODUCT):
            rates = replace(rates, per_product=FLOAT_DENSE.per_product)
        return rates.time(products, outputs, weights)


def _becomes_gemm(layer: Layer) -> bool:
    shape = layer.inputs[0].shape
    return shape is not None and (len(shape) == 2 or shape.is_static())
