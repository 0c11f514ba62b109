"""Qualcomm's NPUs, through ONNX Runtime's QNN provider."""

from calib.targets import cpu
from calib.targets.forms import Form
from calib.targets.target import MULTIPLYING, QLINEAR_OPS, RUNTIME_RANGE_OPS, Target

QNN = Target(
    "qnn",
    schemes=("qasymmu8", "qasymmu16"),
    forms=frozenset({Form.STATIC, Form.FLOAT}),
    rates=cpu.RATES,
    wide_scheme="qasymmu16",
    quantized_outputs=MULTIPLYING,
    per_channel_matmul=False,
    least_range=1e-4,  # as in ONNX Runtime's own preset for QNN
    sixteen_bit_sigmoid=True,
    pair_limit=cpu.PAIR_LIMIT,
    takes_unsigned_weights=cpu.takes_unsigned_weights,
    forbidden_ops=RUNTIME_RANGE_OPS | QLINEAR_OPS | {"If", "Loop", "Scan"},
    static_shapes=True,
)
