"""ONNX Runtime's own kernels on x86."""

from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from calib.graph.layers import Kind
from calib.targets.blocked_layout import keep_blocked
from calib.targets.forms import Form
from calib.targets.ort_fusions import keep_in_float, keep_integer
from calib.targets.passes import Passes
from calib.targets.target import METADATA_KEY, MULTIPLYING, Accepted, Target, types

PAIR_LIMIT = 128
"""x86 without VNNI adds two uint8 x int8 products in 16 bits. 255 x 128 is the most that fits."""
NO_SATURATION = {"session.x64quantprecision": "1"}
"""Where they would saturate, int8 weights are made uint8 at load. The sums are then exact, and slower."""
EXACT_ACTIVATIONS = {"session.qdq_matmulnbits_accuracy_level": "1"}
"""Without it, a product that has no integer kernel here still rounds its input to 8 bits."""
FUSION_PASSES = keep_in_float, keep_integer


def _notes(model: ir.Model) -> Iterator[str]:
    if made_for := model.metadata_props.get(METADATA_KEY):
        yield (
            f"It was made for {made_for}, so its weights may saturate on x86 without VNNI. Quantize it for cpu, or "
            "set session.x64quantprecision to 1 when you load it."
        )


TARGET = Target(
    "cpu",
    Accepted(types("uint8 int8 uint16 int16"), types("uint8 int8 uint4 int4"), notes=_notes),
    schemes=("qasymmu8", "qasymms8", "qsymms8", "qsymm16", "qasymmu16"),
    forms=frozenset(Form),
    weights=("int8", "int4"),
    aims_at_speed=True,
    architecture="x86",
    has_runtime_ops=True,
    integer_kinds=MULTIPLYING - {Kind.CONV_TRANSPOSE},
    pair_limit=PAIR_LIMIT,
    passes=Passes(on_quantized=(*FUSION_PASSES, keep_blocked)),
)

WITH_VNNI = replace(
    TARGET,
    name="x86 with VNNI",
    pair_limit=None,
    cpu_settings=NO_SATURATION,
    warnings=(
        "Its weights need a CPU with VNNI. Older x86 CPUs give wrong results unless session.x64quantprecision is 1, "
        "which calib sets for its own runs. For any CPU, quantize with --portable.",
    ),
)
"""What `cpu` becomes with a profile of a CPU whose products do not saturate."""
