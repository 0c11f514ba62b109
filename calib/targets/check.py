"""Checking a quantized model, from any tool, against a target's rules."""

from collections.abc import Iterator
from dataclasses import dataclass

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
from calib.targets.forms import Form
from calib.targets.qdq import dequantizer, has_offset, integer_type, is_op, is_weight, quantizes_activation
from calib.targets.target import Target

_KINDS = {"Conv": Kind.CONV, "ConvTranspose": Kind.CONV_TRANSPOSE, "Gemm": Kind.LINEAR, "MatMul": Kind.LINEAR}
# Well under the half per cent from which ONNX Runtime no longer fuses a Conv.
_BIAS_SCALE_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Breach:
    node: str
    rule: str


@dataclass(frozen=True)
class TargetVerdict:
    breaches: tuple[Breach, ...]
    notes: tuple[str, ...]


def check_rules(graph: ir.Model, rules: Target) -> TargetVerdict:
    """For a model in normal form, with its types inferred."""
    nodes = list(graph.graph.all_nodes())
    breaches = [Breach(name_of(node), rule) for node in nodes for rule in _broken_rules(node, rules)]
    notes = [*rules.accepts.notes(graph)]
    narrow = (
        (tensor.dtype.is_integer() and tensor.dtype.bitwidth <= 8) or tensor.dtype == ir.DataType.FLOAT16
        for tensor in map(stored, all_values(graph))
        if tensor is not None
    )
    if not any(narrow) and not any(is_op(node, "DequantizeLinear") for node in nodes):
        breaches.append(Breach(graph.graph.name or "", "nothing in the model is quantized"))
    open_inputs = [name_of(value) for value in graph.graph.inputs if value.shape is None or value.shape.is_dynamic()]
    if rules.accepts.static_shapes and open_inputs:
        notes.append(
            f"{rules.name} runs only fixed shapes, and {', '.join(open_inputs)} has open ones. Fix them in the export, "
            "or at load with SessionOptions.add_free_dimension_override_by_name."
        )
    return TargetVerdict(tuple(breaches), tuple(notes))


def _broken_rules(node: ir.Node, target: Target) -> Iterator[str]:
    accepts = target.accepts
    yield from accepts.node_rules(node)
    if node.op_type in accepts.forbidden_ops or (node.domain == "com.microsoft" and not accepts.vendor_ops):
        yield f"{op_of(node)} is not supported"
    elif quantizes_activation(node):
        yield from _activation_rules(node, target)
    elif op_of(node) in _KINDS:
        yield from _layer_rules(node, target)


def _activation_rules(node: ir.Node, target: Target) -> Iterator[str]:
    dtype, scale = integer_type(node), constant(node.inputs[1])
    if dtype not in target.accepts.activations:
        yield f"activations must be {_listed(target.accepts.activations)}, not {dtype.name.lower()}"
    elif has_offset(node) and target.accepts.symmetric_only:
        yield f"{dtype.name.lower()} activations must have a zero point of 0"
    if scale is None:
        yield from [] if Form.DYNAMIC in target.forms else ["the scale must be a constant"]
    elif scale.size > 1 and dtype.is_integer():
        yield "activations must have one scale for the whole tensor"
    elif scale.size == 1 and not 0 < scale.item() < np.inf:
        yield f"the scale must be positive and finite, not {scale.item():g}"


def _layer_rules(node: ir.Node, target: Target) -> Iterator[str]:
    data, weight = dequantizer(node.inputs[0]), dequantizer(node.inputs[1])
    bias = dequantizer(_bias_of(node))
    if weight is not None and is_weight(operand(weight, 0)):
        yield from _weight_rules(node, weight, target)
    if bias is not None and integer_type(bias) == ir.DataType.INT32:
        if not target.accepts.integer_bias:
            yield "the bias must stay in float"
        elif data is not None and weight is not None and not _is_product(bias, data, weight):
            yield "the bias's scale must be the input's scale times the weights'"
    if data and weight and _KINDS[node.op_type] in target.quantized_outputs and not _gets_quantized(node):
        yield "its output must be quantized too, or it runs in float"


def _weight_rules(layer: ir.Node, weight: ir.Node, target: Target) -> Iterator[str]:
    dtype, scales = integer_type(weight), constant(weight.inputs[1])
    if dtype not in target.accepts.weights:
        yield f"weights must be {_listed(target.accepts.weights)}, not {dtype.name.lower()}"
    elif target.accepts.symmetric_only and has_offset(weight):
        yield "weights must have zero points of 0"
    if attribute(weight, "block_size") and not target.accepts.blocked_weights:
        yield "weights must have one scale, or one for each output channel, not blocks"
    if scales is None or scales.size == 1 or attribute(weight, "block_size"):
        return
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
    source = dequantizer(other)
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
    return not value.is_graph_output() and all(is_op(reader, "QuantizeLinear") for reader in value.consumers())


def _listed(dtypes: frozenset[ir.DataType]) -> str:
    return " or ".join(dtype.name.lower() for dtype in sorted(dtypes))
