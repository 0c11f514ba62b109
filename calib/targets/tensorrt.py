"""NVIDIA's TensorRT, by its documented rules for explicit quantization."""

from calib.graph.layers import Kind
from calib.targets import cpu
from calib.targets.forms import Form
from calib.targets.target import QLINEAR_OPS, RUNTIME_RANGE_OPS, Accepted, Target, types

TENSORRT = Target(
    "tensorrt",
    Accepted(
        activations=types("int8 float8e4m3fn float4e2m1"),
        weights=types("int8 int4 float8e4m3fn float4e2m1"),
        symmetric_only=True,
        forbidden_ops=RUNTIME_RANGE_OPS | QLINEAR_OPS,
        vendor_ops=False,
    ),
    schemes=("qsymms8",),
    forms=frozenset({Form.STATIC, Form.WEIGHTS, Form.FLOAT}),
    stored_kinds=frozenset({Kind.TABLE}),
    casts_integers=False,
    quantized_outputs=frozenset(),
    joins_regions=False,
    integer_bias=False,
    quantized_skip=True,
    half_quantizers=True,
    cpu_settings=cpu.NO_SATURATION | cpu.EXACT_ACTIVATIONS,
)
