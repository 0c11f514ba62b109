"""NVIDIA's TensorRT, by its documented rules for explicit quantization."""

from calib.targets import cpu
from calib.targets.forms import Form
from calib.targets.target import QLINEAR_OPS, RUNTIME_RANGE_OPS, Target

TENSORRT = Target(
    "tensorrt",
    schemes=("qsymms8",),
    forms=frozenset({Form.STATIC, Form.FLOAT}),
    rates=cpu.RATES,
    quantized_outputs=frozenset(),
    joins_regions=False,
    integer_bias=False,
    quantized_skip=True,
    pair_limit=cpu.PAIR_LIMIT,
    takes_unsigned_weights=cpu.takes_unsigned_weights,
    forbidden_ops=RUNTIME_RANGE_OPS | QLINEAR_OPS,
    vendor_ops=False,
)
