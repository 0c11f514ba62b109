"""Qualcomm's NPUs, through ONNX Runtime's QNN provider. The rules are what its emulator was seen to do."""

import math
from collections.abc import Iterator

import onnx_ir as ir

from calib.graph.edit import Editor
from calib.graph.layers import Kind
from calib.graph.walk import attribute, op_of, operand
from calib.numerics.schemes import Range
from calib.targets import cpu
from calib.targets.forms import Form
from calib.targets.qdq import dequantizer, float_ops, has_many_scales, integer_type, is_weight, quantized_from
from calib.targets.target import MULTIPLYING, QLINEAR_OPS, RUNTIME_RANGE_OPS, Accepted, Target, types


def _max_with_itself(editor: Editor, graph: ir.Graph, value: ir.Value) -> ir.Value:
    return editor.op(graph, "Max", value, value)


def _is_misread_hard_swish(node: ir.Node) -> bool:
    """The provider computes `Mul(x, HardSigmoid(x))` as x times HardSwish(x). With the operands swapped it is right."""
    gate = operand(node, 1).producer() if op_of(node) == "Mul" else None
    if gate is None or op_of(gate) != "HardSigmoid" or gate.inputs[0] is not node.inputs[0]:
        return False
    return math.isclose(attribute(gate, "alpha", 0.2), 1 / 6, rel_tol=1e-5) and attribute(gate, "beta", 0.5) == 0.5


def _swap_hard_swishes(model: ir.Model) -> None:
    for node in filter(_is_misread_hard_swish, model.graph.all_nodes()):
        for index, value in enumerate(node.inputs[::-1]):
            node.replace_input_with(index, value)


def _node_rules(node: ir.Node) -> Iterator[str]:
    if op_of(node) in ("Sum", "Max", "Min") and len(node.inputs) == 1:
        yield f"{node.op_type} needs at least two inputs"
    if op_of(node) == "Erf":
        yield "Erf has no kernel. If it is part of a GELU, write that as one op"
    if _is_misread_hard_swish(node):
        yield "x * HardSigmoid(x) goes wrong, unless its operands are swapped"
    if op_of(node) == "Mul" and _is_wide_swish(node):
        yield "a 16-bit x * Sigmoid(x) behind a layer often goes wrong, unless the Sigmoid reads x at another scale"
    if op_of(node) in ("Conv", "ConvTranspose", "Gemm", "MatMul") and (weight := dequantizer(node.inputs[1])):
        dtype, data = integer_type(weight), dequantizer(node.inputs[0])
        if has_many_scales(weight) and not dtype.is_signed():
            yield "weights with a scale for each channel must be signed"
        if data and is_weight(operand(weight, 0)) and dtype.bitwidth > integer_type(data).bitwidth:
            yield "16-bit weights need 16-bit activations"


def _is_wide_swish(node: ir.Node) -> bool:
    sources = [dequantizer(value) for value in node.inputs]
    for data, gate in (sources, sources[::-1]):
        if data is None or gate is None or min(integer_type(data).bitwidth, integer_type(gate).bitwidth) < 16:
            continue
        sigmoid = quantized_from(gate)
        gated = dequantizer(sigmoid.inputs[0]) if sigmoid is not None and op_of(sigmoid) == "Sigmoid" else None
        if gated is not None and gated.inputs[0] is data.inputs[0]:
            return op_of(quantized_from(data)) in ("Conv", "ConvTranspose", "Gemm", "MatMul")
    return False


def _notes(model: ir.Model) -> Iterator[str]:
    if counts := float_ops(model):
        listed = ", ".join(f"{count} {op_type}" for op_type, count in counts.most_common())
        yield f"These nodes stay in float, which needs an NPU with float16: {listed}. --integer-only avoids that."


QNN = Target(
    "qnn",
    Accepted(
        activations=types("uint8 int8 uint16 int16"),
        weights=types("uint4 int4 uint8 int8 uint16 int16"),
        blocked_weights=False,
        forbidden_ops=RUNTIME_RANGE_OPS | QLINEAR_OPS | {"If", "Loop", "Scan"},
        static_shapes=True,
        node_rules=_node_rules,
        notes=_notes,
    ),
    schemes=("qasymmu8", "qasymmu16"),
    forms=frozenset({Form.STATIC, Form.WEIGHTS, Form.FLOAT}),
    stored_kinds=frozenset({Kind.TABLE}),
    casts_integers=False,
    wide_scheme="qasymmu16",
    quantized_outputs=MULTIPLYING,
    has_erf=False,
    least_range=1e-4,  # as in ONNX Runtime's own preset for QNN
    sixteen_bit_sigmoid=True,
    # Behind a layer, the emulator gets a 16-bit swish wrong for about one shape in five, unless the Sigmoid has
    # an input of its own. Beyond 12 it is within half a step of 0 or 1, so clipping there is free.
    gate_input_range=Range(-12, 12),
    takes_unsigned_weights=cpu.takes_unsigned_weights,
    float_barrier=_max_with_itself,
    work_around=_swap_hard_swishes,
    cpu_settings=cpu.NO_SATURATION | cpu.EXACT_ACTIVATIONS,
    provider="qnn",
)
