"""What each form costs in time and in size, by a profile's rates.

No clock is read while planning, so the same inputs give the same plan on any machine, however busy.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import onnx_ir as ir

from calib.graph.layers import Kind, Layer, Weight
from calib.graph.ops import Role, role_of
from calib.graph.rows import has_plain_patches, taps
from calib.graph.topology import past_clamp
from calib.graph.walk import op_of, operand, stored
from calib.numerics.rotation import group_size
from calib.numerics.rounding import Format
from calib.numerics.weights import INT8
from calib.plan.model import Form, LayerPlan
from calib.plan.observed import ObservedTensors
from calib.profile.rates import Kernel, Rates, Work
from calib.profile.work import conv_work, linear_work, plain_work, recurrent_work, transposed_conv_work

# The scales, the nodes and their names that come with a quantized weight, and the nodes that expand or rotate one.
_OVERHEAD_BYTES, _EXPANSION_BYTES, _ROTATION_BYTES = 120, 560, 400
# Taken for a stack of matrices whose size the graph does not state. The time goes only with its square root.
_USUAL_HEADS = 8


class Costs:
    """Times are in nanoseconds, for one sample."""

    def __init__(self, observed: ObservedTensors, rates: Rates) -> None:
        self._observed, self._topology, self._rates = observed, observed.topology, rates
        self._connectors = set(self._topology.connectors)

    @cached_property
    def elements(self) -> dict[ir.Value, float]:
        """Measured where a tensor was hooked. Any other is taken to be as large as the largest it is made from."""
        sizes: dict[ir.Value, float] = {}
        for node in self._topology.model.graph.all_nodes():
            for value in node.inputs:
                if value is not None and value not in sizes and stored(value) is None:
                    sizes[value] = self._observed.elements(value) or 0
            largest = max((sizes.get(value, 0) for value in node.inputs if value is not None), default=0)
            guess = 0 if op_of(node) in ("Shape", "Size", "GlobalAveragePool") else largest
            for value in node.outputs:
                sizes[value] = self._observed.elements(past_clamp(value)) or guess
        return sizes

    @cached_property
    def float_time(self) -> float:
        layers = {layer.node: layer for layer in self._topology.layers}
        others = (node for node in self._topology.model.graph if node not in layers and not self._is_absorbed(node))
        kernels = (self._kernel(layer, Form.FLOAT) for layer in layers.values())
        return self._rates.time([*kernels, *map(self._plain, others)])

    def time(self, layer: Layer, choice: LayerPlan) -> float:
        """The kernel, and the conversions that it needs whatever its neighbours are."""
        time = self._rates.time([self._kernel(layer, choice.form)])
        if not choice.form.is_integer:
            return time
        quantizer = Kernel.QUANTIZE if choice.form is Form.STATIC else Kernel.DYNAMIC_QUANTIZE
        for value in layer.inputs:
            may_be_integer = layer.kind is Kind.CONV and self._can_be_integer(value.producer(), value)
            if choice.form is not Form.STATIC or not may_be_integer:
                time += self._passes(value, quantizer) / len(self._topology.readers.get(value, [layer]))
        if choice.form.scales_rows:
            time += self._rates.time(self._row_work(layer, choice.form))
        return time + sum(
            self._around_patches(layer, choice.form)
            if _as_product(layer, choice.form)
            else self._after(layer, choice.form)
        )

    def border(self, value: ir.Value, reader: ir.Node) -> float:
        """What it costs when only one of a tensor's writer and this reader is in an integer region of convolutions."""
        time = self._passes(value, Kernel.REORDER, Kernel.INTEGER_TRANSPOSE)
        if self._can_be_integer(value.producer(), value) and self._can_be_integer(reader):
            time += self._passes(value, Kernel.QUANTIZE, Kernel.DEQUANTIZE) / 2
        return time / len(value.consumers())

    def size(self, layer: Layer, choice: LayerPlan) -> float:
        """In bytes, with a shared weight split among its layers."""
        return sum(_stored_bytes(layer, one, choice) / len(self._topology.sharers[one.source]) for one in layer.weights)

    def memory(self, layer: Layer, choice: LayerPlan) -> float:
        """The same once it is loaded. A float kernel's weights are floats again by then."""
        if choice.weight_format.is_blocked:
            return self.size(layer, choice)
        is_narrow = choice.form.is_integer or (layer.kind is Kind.TABLE and choice.weight_format.grid is not None)
        return self.size(layer, choice.stored_as(INT8) if is_narrow else replace(choice, form=Form.FLOAT))

    def _can_be_integer(self, node: ir.Node | None, made: ir.Value | None = None) -> bool:
        if made is not None and node is not None and role_of(node) is Role.CLAMP:
            source = node.inputs[0]
            node = source.producer() if source is not None and past_clamp(source) is made else None
        return node in self._connectors or op_of(node) == "Conv"

    def _after(self, layer: Layer, form: Form) -> Iterator[float]:
        """What an integer kernel adds to the nodes behind it, or saves of them."""
        result = past_clamp(layer.result)
        if layer.bias_add is not None and not _becomes_gemm(layer):
            # A float product leaves its bias to an Add. The dynamic kernel takes it in, and the static one does not.
            if form.shares_ranges:
                yield -self._rates.time([self._plain(layer.bias_add)])
            else:
                yield self._rates.time([Work(Kernel.DEQUANTIZE, outputs=layer.output_channels)])
        if layer.kind is Kind.CONV and not all(self._can_be_integer(node) for node in result.consumers()):
            # A float convolution would also have taken its activation function in.
            yield self._passes(result, Kernel.DEQUANTIZE) + self._rates.time([self._pass_over(result)])
        for node in result.consumers() if layer.kind is Kind.CONV else ():
            if op_of(node) == "Add" and node in self._connectors and self._absorber(node) is layer.node:
                yield self._rates.time([self._plain(node)._replace(kernel=Kernel.INTEGER_ARITHMETIC)])

    def _around_patches(self, layer: Layer, form: Form) -> Iterator[float]:
        """A convolution that is a matrix product changes its layout twice, and takes no neighbour in."""
        yield self._passes(layer.inputs[0], Kernel.REORDER) + self._passes(layer.result, Kernel.REORDER)
        yield self._rates.time([self._pass_over(layer.result)])
        yield from (self._rates.time([self._plain(n)]) for n in layer.result.consumers() if self._absorber(n))
        if taps(layer) > 1:
            # Each value is sliced out and then joined. A copy is priced by the float, and dynamic patches are bytes.
            copied = 2 * self._kernel(layer, form).inputs / (4 if form is Form.DYNAMIC else 1)
            yield self._rates.time([Work(Kernel.COPY, outputs=copied, calls=sum(layer.weights[0].shape[2:]))])

    def _row_work(self, layer: Layer, form: Form) -> Iterator[Work]:
        """Any rotation, finding each row's peak and dividing by it, and undoing that in the result."""
        product = self._kernel(layer, Form.PER_ROW)
        inputs = self.elements[layer.inputs[0]]
        yield from (self._pass_over(layer.inputs[0]), plain_work("Mul", product.inputs, product.inputs))
        yield Work(Kernel.REDUCTION, inputs, calls=3)
        yield Work(Kernel.DYNAMIC_QUANTIZE, outputs=max(product.inputs - inputs, 0), calls=0)
        yield from (plain_work(op, product.outputs, product.outputs) for op in ("Mul", "Add"))
        if form is Form.ROTATED:
            group = group_size(layer.input_channels)
            yield from (self._pass_over(layer.inputs[0]), Work(Kernel.VIEW, calls=2))
            yield linear_work(inputs / group, group, group, integer=False)

    def _passes(self, value: ir.Value, *kernels: Kernel) -> float:
        return self._rates.time(Work(kernel, outputs=self.elements[value]) for kernel in kernels)

    def _pass_over(self, value: ir.Value) -> Work:
        return plain_work("", self.elements[value], self.elements[value])

    def _plain(self, node: ir.Node) -> Work:
        inputs = sum(self.elements.get(value, 0) for value in node.inputs if value is not None)
        return plain_work(node.op_type, inputs, self.elements[node.outputs[0]])

    def _is_absorbed(self, node: ir.Node) -> bool:
        """Whether the runtime makes it part of a float layer's kernel."""
        if role_of(node) is Role.CLAMP:
            source = operand(node, 0).producer()
            return source is not None and (op_of(source) == "Conv" or self._absorber(source) is not None)
        return self._absorber(node) is not None or node in self._gemm_biases

    @cached_property
    def _gemm_biases(self) -> set[ir.Node | None]:
        return {layer.bias_add for layer in self._topology.layers if layer.bias_add and _becomes_gemm(layer)}

    def _absorber(self, node: ir.Node) -> ir.Node | None:
        """For an Add, the float convolution that can add its own result to the other operand."""
        sources = (value.producer() for value in node.inputs if value is not None and len(value.consumers()) == 1)
        return next((source for source in sources if op_of(source) == "Conv"), None) if op_of(node) == "Add" else None

    def _kernel(self, layer: Layer, form: Form) -> Work:
        outputs, integer = self.elements[layer.result], form.is_integer
        inputs, weights = self.elements.get(operand(layer.node, 0), 0), sum(one.size for one in layer.weights)
        if layer.kind is Kind.PRODUCT:
            # The sizes of [m, k], [k, n] and [m, n] multiply to (m * k * n) squared. Stacked matrices make it more.
            left, right = (self.elements.get(operand(layer.node, index)) or weights for index in (0, 1))
            kernel = Kernel.INTEGER_PRODUCT if integer else Kernel.FLOAT_PRODUCT
            return Work(kernel, left + right, outputs, (outputs * left * right / _stacked(layer)) ** 0.5)
        if layer.kind in (Kind.TABLE, Kind.STACK) or not weights:
            return Work(Kernel.VIEW)
        shape = layer.weights[0].shape
        if layer.kind is Kind.CONV and not _as_product(layer, form):
            dynamic = integer and form is not Form.STATIC
            return conv_work(shape, layer.groups, inputs, outputs, integer=integer, dynamic=dynamic)
        if layer.kind is Kind.CONV_TRANSPOSE:
            return transposed_conv_work(shape, inputs, outputs)
        if layer.kind is Kind.RECURRENT:
            steps = max(inputs / shape[-1], 1)
            return recurrent_work(steps, steps, weights, integer=integer)
        rows = outputs / layer.output_channels
        return linear_work(rows, layer.input_channels * taps(layer), layer.output_channels, integer=integer)


def _stored_bytes(layer: Layer, weight: Weight, choice: LayerPlan) -> float:
    stored, rows = choice.weight_format, math.prod(weight.scale_shape)
    if choice.form is Form.FLOAT or stored.grid is None:
        return weight.size * (4 if choice.form is Form.FLOAT else stored.bits / 8)
    form, columns = Format.of(stored, choice.block_size), weight.size // rows
    size = form.bytes(rows, columns) + (_EXPANSION_BYTES if stored.is_expanded else 0) + _OVERHEAD_BYTES
    size += (2 * columns + _ROTATION_BYTES) * (choice.form is Form.ROTATED)
    # A product's blocks have a float32 scale and a 4-bit zero point each, in place of one byte.
    return size + 3.5 * rows * form.blocks(columns) * (stored.is_blocked and layer.kind is Kind.LINEAR)


def _as_product(layer: Layer, form: Form) -> bool:
    return form.shares_ranges and has_plain_patches(layer)


def _stacked(layer: Layer) -> int:
    """How many matrices a product multiplies for one sample."""
    shape = layer.result.shape
    known = math.prod(size for size in (shape[:-2] if shape is not None else ()) if isinstance(size, int))
    return known if known > 1 or (shape is not None and len(shape) < 4) else _USUAL_HEADS


def _becomes_gemm(layer: Layer) -> bool:
    shape = layer.inputs[0].shape
    return shape is not None and (len(shape) == 2 or shape.is_static())
