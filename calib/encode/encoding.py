"""Every weight and bias of a plan, as the numbers that the model will hold."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from calib.encode.quantizer import QuantizedWeight, WeightQuantizer, WeightSpec, widened
from calib.graph.layers import Kind, Layer, Weight
from calib.graph.walk import constant, name_of, op_of, operand
from calib.numerics.weights import INT8, Floats, GridSpec, WeightFormat
from calib.plan.model import Form
from calib.plan.placement import Placement
from calib.runtime.workers import map_threads
from calib.targets.cpu import PAIR_LIMIT

# Half of int32, which leaves the other half for the products that are added to it.
_BIAS_LIMIT = 2**30
# A bias's scale must stay a normal float32, with a little room.
_LEAST_BIAS_SCALE = 1e-36
_SEARCHED_SCALES_REVISION = 3


@dataclass(frozen=True, eq=False)
class EncodedWeight:
    layer: Layer
    weight: Weight
    """Its first use, whose layout the rows are in."""
    format: WeightFormat
    quantized: QuantizedWeight
    per_tensor: bool
    stored_unsigned: bool


@dataclass(frozen=True, eq=False)
class EncodedLayer:
    form: Form
    bias: Floats | None
    """After bias correction."""
    input_scale: float | None
    """Set where the bias is an integer, whose scale is this times the weights'."""
    unsigned: bool
    """Whether its kernel takes uint8 weights."""


@dataclass(frozen=True, eq=False)
class Encoding:
    layers: dict[Layer, EncodedLayer]
    """Those that have integer weights or run on integers."""
    weights: dict[ir.Value, EncodedWeight]
    cached: dict[str, QuantizedWeight]
    """By layer, what the weight quantizer gave for its first weight."""
    floats: dict[Layer, WeightFormat]
    """The layers whose weights are only stored in a narrower float type."""


def encode(placement: Placement, quantizer: WeightQuantizer) -> Encoding:
    quantized_layers = [layer for layer in placement.topology.layers if placement.has_integer_weights(layer)]
    first_uses: dict[ir.Value, tuple[Layer, Weight]] = {}
    for layer in quantized_layers:
        for weight in layer.weights:
            first_uses.setdefault(weight.source, (layer, weight))
    each = map_threads(lambda use: _encode_weight(placement, quantizer, *use), first_uses.values(), quantizer.threads)
    weights = dict(zip(first_uses, each, strict=True))
    cached = {layer.name: weights[layer.weights[0].source].quantized for layer in quantized_layers if layer.weights}
    layers = {layer: _encode_layer(placement, layer, cached.get(layer.name)) for layer in quantized_layers}
    for layer, encoded in layers.items():
        if encoded.bias is not None and encoded.input_scale is not None:
            source = layer.weights[0].source
            weights[source] = _with_room_for_bias(weights[source], encoded.bias, encoded.input_scale)
    others = (layer for layer in placement.topology.layers if layer not in layers)
    stored = [layer for layer in others if placement.form(layer) is Form.WEIGHTS]
    return Encoding(
        layers, weights, cached, {layer: placement.plan.layers[layer.name].weight_format for layer in stored}
    )


def _encode_weight(placement: Placement, quantizer: WeightQuantizer, layer: Layer, weight: Weight) -> EncodedWeight:
    spec = _spec(placement, layer, weight)
    quantized = quantizer.quantize(layer, weight, spec, _input_means(placement, layer))
    unsigned = not spec.format.is_expanded and all(_is_unsigned(placement, one) for one in _sharers(placement, weight))
    return EncodedWeight(layer, weight, spec.format, quantized, spec.grid.per_tensor or weight.axis is None, unsigned)


def _sharers(placement: Placement, weight: Weight) -> list[Layer]:
    return [layer for layer in placement.topology.sharers[weight.source] if placement.has_integer_weights(layer)]


def _spec(placement: Placement, layer: Layer, weight: Weight) -> WeightSpec:
    """The same for all the layers that share the weight, so that it is stored once."""
    sharers = _sharers(placement, weight)
    decided = [placement.plan.layers[other.name] for other in sharers]
    is_table = all(other.kind is Kind.TABLE for other in sharers)
    if len(decided) == 1 and decided[0].weight_format.is_blocked:
        searches = is_table or placement.plan.revision >= _SEARCHED_SCALES_REVISION
        return WeightSpec(decided[0].weight_format, GridSpec(decided[0].block_size), None, searches, is_table)
    stored = max((INT8 if one.weight_format.is_blocked else one.weight_format for one in decided), key=lambda f: f.bits)
    axes = {used.axis for other in sharers for used in other.weights if used.source is weight.source}
    one_layout = len(axes) == 1 and len({other.kind is Kind.CONV for other in sharers}) == 1
    integer = [other for other in sharers if other in placement.integer_layers]
    irregular = not one_layout or any(other.kind is Kind.PRODUCT for other in integer)
    per_tensor = irregular or any(one.per_tensor for one in decided)
    pair_limit = placement.target.pair_limit if any(_can_saturate(placement, other) for other in integer) else None
    if any(other.kind is Kind.RECURRENT for other in integer):
        # No session setting keeps this kernel from saturating, so the gate could not stand in for another CPU.
        pair_limit, irregular = PAIR_LIMIT, irregular or weight.shape[-1] % 2 == 1
    equalization = placement.equalizations.get(layer.inputs[0]) if layer in integer and layer.inputs else None
    # Where the kernel's pairs are not known, half the range is safe for any two.
    if pair_limit and (irregular or not placement.target.knows_pairs(layer)):
        grid = GridSpec(per_tensor=per_tensor, limit=pair_limit // 2)
    else:
        grid = GridSpec(per_tensor=per_tensor, pair_limit=pair_limit)
    return WeightSpec(stored, grid, equalization, stored.is_expanded, is_table, decided[0].form is Form.ROTATED)


def _is_unsigned(placement: Placement, layer: Layer) -> bool:
    target, form = placement.target, placement.form(layer)
    return not target.as_product(layer, form) and target.takes_unsigned_weights(layer, form, placement.scheme(layer))


def _can_saturate(placement: Placement, layer: Layer) -> bool:
    return placement.scheme(layer).bits == 8 and not layer.is_depthwise and not _is_unsigned(placement, layer)


def _input_means(placement: Placement, layer: Layer) -> NDArray[np.float16] | None:
    # At 4 bits the mean error is worth an Add of its own.
    is_coarse = op_of(layer.node) == "MatMul" and placement.plan.layers[layer.name].weight_format.bits < 8
    if not (layer.takes_bias or is_coarse) or len(placement.topology.sharers[layer.weights[0].source]) > 1:
        return None
    tensor = placement.plan.tensors.get(name_of(layer.inputs[0]))
    return tensor.means if tensor and tensor.axis == (1 if layer.kind is Kind.CONV else -1) else None


def _encode_layer(placement: Placement, layer: Layer, weight: QuantizedWeight | None) -> EncodedLayer:
    form, bias, input_scale = placement.form(layer), constant(layer.bias), None
    if weight is not None and weight.bias_correction is not None:
        bias = (0 if bias is None else bias) - weight.bias_correction
    if form is Form.STATIC and bias is not None and placement.target.accepts.integer_bias:
        input_scale = placement.parameters(operand(layer.node, 0), placement.scheme(layer)).scale
    return EncodedLayer(form, bias, input_scale, _is_unsigned(placement, layer))


def _with_room_for_bias(weight: EncodedWeight, bias: Floats, input_scale: float) -> EncodedWeight:
    """Coarsen the rows whose bias would overflow int32."""
    least: NDArray[Any] = np.abs(bias) / np.float32(input_scale * _BIAS_LIMIT)
    least = np.maximum(least, np.float32(_LEAST_BIAS_SCALE / input_scale))
    if weight.per_tensor:
        least = np.full(len(weight.quantized.rows), least.max())
    return replace(weight, quantized=widened(weight.quantized, least))
