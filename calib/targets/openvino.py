"""Intel's OpenVINO."""

from calib.targets import cpu
from calib.targets.forms import Form
from calib.targets.target import RUNTIME_RANGE_OPS, Target

OPENVINO = Target(
    "openvino",
    schemes=("qasymmu8", "qasymms8", "qsymms8"),
    forms=frozenset({Form.STATIC, Form.WEIGHTS, Form.FLOAT}),
    rates=cpu.RATES,
    pair_limit=cpu.PAIR_LIMIT,
    takes_unsigned_weights=cpu.takes_unsigned_weights,
    forbidden_ops=RUNTIME_RANGE_OPS,
)
