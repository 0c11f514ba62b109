"""ONNX Runtime's own kernels on x86."""

from collections.abc import Iterator

import onnx_ir as ir

from calib.graph.layers import Kind, Layer
from calib.numerics.schemes import Scheme
from calib.targets.forms import Form
from calib.targets.ort_fusions import integer_barrier
from calib.targets.target import METADATA_KEY, MULTIPLYING, Accepted, KernelRates, Rates, Target, types

PAIR_LIMIT = 128
"""x86 without VNNI adds two uint8 x int8 products in 16 bits. 255 x 128 is the most that fits."""
NO_SATURATION = {"session.x64quantprecision": "1"}
"""Where they would saturate, int8 weights are made uint8 at load. The sums are then exact, and slower."""
EXACT_ACTIVATIONS = {"session.qdq_matmulnbits_accuracy_level": "1"}
"""Without it, a product that has no integer kernel here still rounds its input to 8 bits."""


def takes_unsigned_weights(layer: Layer, form: Form, scheme: Scheme) -> bool:
    """Where there is a uint8 kernel and no int8 one. Products of two uint8 never saturate."""
    if form is not Form.STATIC:
        return form.is_integer and layer.kind is Kind.CONV
    return layer.kind is Kind.PRODUCT and scheme.lowest == 0


def _has_fast_kernel(layer: Layer) -> bool:
    """It needs int8 weights and, in a convolution, whole groups of four input channels."""
    is_uneven = layer.kind is Kind.CONV and not layer.is_depthwise and layer.weights[0].shape[1] % 4
    return not is_uneven and layer.kind is not Kind.PRODUCT


def _notes(model: ir.Model) -> Iterator[str]:
    if made_for := model.metadata_props.get(METADATA_KEY):
        yield (
            f"It was made for {made_for}, so its weights may saturate on x86 without VNNI. Quantize it for cpu, or "
            "set session.x64quantprecision to 1 when you load it."
        )


# Measured without VNNI, where integers gain least, so a plan that is faster there should be on newer CPUs too.
# `benchmarks/rates.py` checks them.
RATES = Rates(
    float_dense=KernelRates(0.022, 0.1, 0.1),
    integer_dense=KernelRates(0.0105, 0.2, 0.03),
    float_depthwise=KernelRates(0.03, 0.25, 0.0),
    integer_depthwise=KernelRates(0.045, 0.3, 0.0),
    has_fast_kernel=_has_fast_kernel,
    per_node=1000.0,
    quantize=0.3,
    dequantize=0.14,
    find_range=0.06,
    elementwise=0.17,
    relayout=0.45,
)

CPU = Target(
    "cpu",
    Accepted(types("uint8 int8 uint16 int16"), types("uint8 int8 uint4 int4"), notes=_notes),
    schemes=("qasymmu8", "qasymms8", "qsymms8", "qsymm16", "qasymmu16"),
    forms=frozenset(Form),
    rates=RATES,
    weights=("int8", "int4"),
    aims_at_speed=True,
    integer_kinds=MULTIPLYING - {Kind.CONV_TRANSPOSE},
    pair_limit=PAIR_LIMIT,
    takes_unsigned_weights=takes_unsigned_weights,
    integer_barrier=integer_barrier,
)
