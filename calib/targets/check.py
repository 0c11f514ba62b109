"""Checking a quantized model, from any tool, against a target's rules."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from calib.graph.layers import Kind
from calib.graph.ops import Role, role_of
from calib.graph.walk import (
    all_values,
    attribute,
    constant,
    input_of,
    name_of,
    op_of,
    operand,
    other_operand,
    sole_reader,
    stored,
)
from calib.numerics.schemes import SCHEMES
from calib.targets.forms import Form
from calib.targets.target import Target

_KINDS = {"Conv": Kind.CONV, "ConvTranspose": Kind.CONV_TRANSPOSE, "Gemm": Kind.LINEAR, "MatMul": Kind.LINEAR}
_WEIGHT_TYPES = {"int8": {"INT8", "UINT8"}, "int4": {"INT4", "UINT4"}}
_BIAS_SCALE_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Breach:
    node: str
    rule: str


@dataclass(frozen=True)
class TargetVerdict:
    breaches: tuple[Breach, ...]
    notes: tuple[str, ...]


def check_target(model: str | Path, target: str) -> TargetVerdict:
    import importlib

    verdict: TargetVerdict = importlib.import_module("calib.jobs.target_check").check_target(model, target)
    return verdict


def check_rules(graph: ir.Model, rules: Target) -> TargetVerdict:
    """For a model in normal form."""
    nodes = list(graph.graph.all_nodes())
    breaches = [Breach(name_of(node), rule) for node in nodes for rule in _broken_rules(node, rules)]
    notes = []
    narrow = (
        tensor.dtype.bitwidth <= 8
        for tensor in map(stored, all_values(graph))
        if tensor is not None and tensor.dtype.is_integer()
    )
    if not any(narrow) and not any(_is(node, "DequantizeLinear") for node in nodes):
        breaches.append(Breach(graph.graph.name or "", "nothing in the model is quantized"))
    open_inputs = [name_of(value) for value in graph.graph.inputs if value.shape is None or value.shape.is_dynamic()]
    if rules.static_shapes and open_inputs:
        notes.append(
            f"{rules.name} runs only fixed shapes, and {', '.join(open_inputs)} has open ones. Fix them in the export, "
            "or at load with SessionOptions.add_free_dimension_override_by_name."
        )
    return TargetVerdict(tuple(breaches), tuple(notes))


def _is(node: ir.Node | None, op_type: str) -> bool:
    return node is not None and node.op_type == op_type


def _broken_rules(node: ir.Node, target: Target) -> Iterator[str]:
    if node.op_type in target.forbidden_ops or (node.domain == "com.microsoft" and not target.vendor_ops):
        yield f"{op_of(node)} is not supported"
    elif (_is(node, "QuantizeLinear") and not _is_weight(operand(node, 0))) or (
        _is(node, "DequantizeLinear") and operand(node, 0).is_graph_input()
    ):
        yield from _activation_rules(node, target)
    elif op_of(node) in _KINDS:
        yield from _layer_rules(node, target)


def _is_weight(value: ir.Value) -> bool:
    while (node := value.producer()) is not None and node.op_type in ("QuantizeLinear", "Transpose", "Cast", "Add"):
        if node.op_type == "Add" and stored(node.inputs[1]) is None:
            return False
        value = operand(node, 0)
    return stored(value) is not None


def _integer_type(node: ir.Node) -> ir.DataType:
    """Of a QuantizeLinear's output or a DequantizeLinear's input."""
    source = operand(node, 0)
    if (zero_point := stored(input_of(node, 2))) is not None:
        return zero_point.dtype
    if _is(node, "QuantizeLinear"):
        return ir.DataType(attribute(node, "output_dtype") or ir.DataType.UINT8)
    producer = source.producer()
    return (
        _integer_type(producer) if producer and _is(producer, "QuantizeLinear") else source.dtype or ir.DataType.UINT8
    )


def _has_offset(node: ir.Node) -> bool:
    zero_points = constant(input_of(node, 2))
    return zero_points is not None and bool(zero_points.astype(np.int64).any())


def _activation_rules(node: ir.Node, target: Target) -> Iterator[str]:
    dtype, scale = _integer_type(node), constant(node.inputs[1])
    schemes = [SCHEMES[name] for name in target.schemes if SCHEMES[name].dtype.name == dtype.name.lower()]
    if not schemes:
        yield f"activations must be {' or '.join(target.schemes)}, not {dtype.name.lower()}"
    elif _has_offset(node) and all(scheme.symmetric for scheme in schemes):
        yield f"{dtype.name.lower()} activations must have a zero point of 0"
    if scale is None:
        yield from [] if Form.DYNAMIC in target.forms else ["the scale must be a constant"]
    elif scale.size > 1:
        yield "activations must have one scale for the whole tensor"
    elif not 0 < scale.item() < np.inf:
        yield f"the scale must be positive and finite, not {scale.item():g}"
    elif target.sixteen_bit_sigmoid and dtype == ir.DataType.UINT16 and _is(operand(node, 0).producer(), "Sigmoid"):
        if scale.item() != 2.0**-16 or _has_offset(node):
            yield "a 16-bit Sigmoid must have a scale of 1/65536 and a zero point of 0"
    elif scale.item() * 2**dtype.bitwidth < target.least_range:
        yield f"a range must be at least {target.least_range:g} wide"


def _dequantizer(value: ir.Value | None) -> ir.Node | None:
    node = value.producer() if value is not None else None
    return node if _is(node, "DequantizeLinear") else None


def _layer_rules(node: ir.Node, target: Target) -> Iterator[str]:
    data, weight = _dequantizer(node.inputs[0]), _dequantizer(node.inputs[1])
    bias = _dequantizer(_bias_of(node))
    if weight is not None and _is_weight(operand(weight, 0)):
        yield from _weight_rules(node, weight, target)
    if bias is not None and _integer_type(bias) == ir.DataType.INT32:
        if not target.integer_bias:
            yield "the bias must stay in float"
        elif data is not None and weight is not None and not _is_product(bias, data, weight):
            yield "the bias's scale must be the input's scale times the weights'"
    if data and weight and _KINDS[node.op_type] in target.quantized_outputs and not _gets_quantized(node):
        yield "its output must be quantized too, or it runs in float"


def _weight_rules(layer: ir.Node, weight: ir.Node, target: Target) -> Iterator[str]:
    dtype, scales = _integer_type(weight), constant(weight.inputs[1])
    symmetric_only = all(SCHEMES[name].symmetric for name in target.schemes)
    if not any(dtype.name in _WEIGHT_TYPES[name] for name in target.weights):
        yield f"weights must be {' or '.join(target.weights)}, not {dtype.name.lower()}"
    elif symmetric_only and (_has_offset(weight) or not dtype.is_signed()):
        yield "weights must be signed, with zero points of 0"
    if scales is None or scales.size == 1 or attribute(weight, "block_size"):
        return
    if layer.op_type == "MatMul" and not target.per_channel_matmul:
        yield "a MatMul's weights must have one scale"
    tensor = stored(weight.inputs[0])
    rank = len(tensor.shape) if tensor is not None else 2
    outputs = {"Conv": 0, "ConvTranspose": 1, "Gemm": 1 - attribute(layer, "transB", 0)}.get(layer.op_type, rank - 1)
    if (tensor is not None or layer.op_type in ("MatMul", "Gemm")) and attribute(weight, "axis", 1) % rank != outputs:
        yield f"the weights' scales must run along axis {outputs}, the output channels"


def _bias_add(node: ir.Node) -> ir.Node | None:
    add = sole_reader(node.outputs[0])
    if node.op_type != "MatMul" or add is None or op_of(add) != "Add":
        return None
    other = other_operand(add, node.outputs[0])
    source = _dequantizer(other)
    return add if stored(source.inputs[0] if source else other) is not None else None


def _bias_of(node: ir.Node) -> ir.Value | None:
    add = _bias_add(node)
    return other_operand(add, node.outputs[0]) if add else input_of(node, 2)


def _is_product(bias: ir.Node, data: ir.Node, weight: ir.Node) -> bool:
    stated, of_data, of_weight = (constant(node.inputs[1]) for node in (bias, data, weight))
    if stated is None or of_data is None or of_weight is None or of_data.size > 1:
        return True
    if len({stated.size, of_weight.size} - {1}) > 1:
        return False
    return bool(np.allclose(stated.ravel(), of_data.item() * of_weight.ravel(), _BIAS_SCALE_TOLERANCE, 0))


def _gets_quantized(node: ir.Node) -> bool:
    value = (_bias_add(node) or node).outputs[0]
    if (reader := sole_reader(value)) is not None and role_of(reader) is Role.CLAMP:
        value = reader.outputs[0]
    return not value.is_graph_output() and all(_is(reader, "QuantizeLinear") for reader in value.consumers())
