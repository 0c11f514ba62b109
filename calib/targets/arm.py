"""ONNX Runtime's own kernels on arm64. They add products in 32 bits, so weights need no limit."""

from dataclasses import replace

from calib.targets import cpu
from calib.targets.target import Accepted, types

ARM = replace(
    cpu.CPU,
    name="arm",
    accepts=Accepted(types("uint8 int8"), cpu.CPU.accepts.weights),
    schemes=("qasymms8", "qasymmu8", "qsymms8"),
    aims_at_speed=False,
    architecture="arm",
    blocks_channels=False,
    pair_limit=None,
    cpu_settings=cpu.NO_SATURATION,
)
