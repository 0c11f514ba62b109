"""Qualcomm's NPUs, through ONNX Runtime's QNN provider. The rules are what its emulator was seen to do."""

import math
from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from calib.graph.gelu import gelu_opset, join_gelus
from calib.graph.walk import attribute, constant, op_of, operand
from calib.numerics.schemes import Parameters, Range, Scheme
from calib.targets import cpu
from calib.targets.forms import Form
from calib.targets.ort_fusions import keep_in_float
from calib.targets.passes import Passes
from calib.targets.qdq import (
    dequantizer,
    float_ops,
    has_many_scales,
    has_offset,
    integer_type,
    is_op,
    is_weight,
    quantized_from,
    quantizes_activation,
)
from calib.targets.target import MULTIPLYING, QLINEAR_OPS, RUNTIME_RANGE_OPS, Accepted, Target, types

# As in ONNX Runtime's own preset for QNN.
_LEAST_RANGE, _SIGMOID_SCALE = 1e-4, 2.0**-16
# Beyond this a Sigmoid is within half a 16-bit step of 0 or 1, so clipping there is free.
_GATE_RANGE = Range(-12, 12)


def _parameters(value: ir.Value, reader: ir.Node | None, span: Range, scheme: Scheme) -> Parameters:
    if scheme.bits == 16 and reader is not None and _gates_its_input(reader):
        # Behind a layer, the emulator gets a 16-bit swish wrong for about one shape in five, unless the Sigmoid has
        # an input of its own.
        return scheme.parameters(_GATE_RANGE)
    if scheme.bits == 16 and op_of(value.producer()) == "Sigmoid":
        return Parameters(scheme, _SIGMOID_SCALE, 0)
    low, high = span
    return scheme.parameters(Range(low, max(high, min(low, 0) + _LEAST_RANGE) if high > low else high))


def _gates_its_input(node: ir.Node) -> bool:
    readers = node.outputs[0].consumers() if op_of(node) == "Sigmoid" else ()
    return any(op_of(reader) == "Mul" and node.inputs[0] in reader.inputs for reader in readers)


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
    if quantizes_activation(node) and (scale := constant(node.inputs[1])) is not None and scale.size == 1:
        dtype = integer_type(node)
        if dtype == ir.DataType.UINT16 and is_op(operand(node, 0).producer(), "Sigmoid"):
            if scale.item() != _SIGMOID_SCALE or has_offset(node):
                yield "a 16-bit Sigmoid must have a scale of 1/65536 and a zero point of 0"
        elif 0 < float(scale.item()) * 2**dtype.bitwidth < _LEAST_RANGE:
            yield f"a range must be at least {_LEAST_RANGE:g} wide"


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


TARGET = Target(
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
    wide_scheme="qasymmu16",
    quantized_outputs=MULTIPLYING,
    folds_constants=False,
    passes=Passes(
        opset=gelu_opset,
        on_float=(join_gelus,),
        parameters=_parameters,
        on_quantized=(partial(keep_in_float, barrier=("Max", 2)),),
        on_finished=(_swap_hard_swishes,),
    ),
    cpu_settings=cpu.NO_SATURATION | cpu.EXACT_ACTIVATIONS,
    provider="qnn",
)
FIRST_PASSES = Passes(
    parameters=lambda value, reader, span, scheme: _parameters(value, None, span, scheme),
    on_quantized=TARGET.passes.on_quantized,
    on_finished=TARGET.passes.on_finished,
)
"""For plans of revision 1, which kept Erf and gave no Sigmoid an input of its own."""
