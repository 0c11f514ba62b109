"""ONNX Runtime's own kernels on arm64. They add products in 32 bits, so weights need no limit."""

from dataclasses import replace

from calib.targets import cpu
from calib.targets.passes import Passes
from calib.targets.target import Accepted, types

TARGET = replace(
    cpu.TARGET,
    name="arm",
    accepts=Accepted(types("uint8 int8"), cpu.TARGET.accepts.weights),
    schemes=("qasymms8", "qasymmu8", "qsymms8"),
    aims_at_speed=False,
    architecture="arm",
    passes=Passes(on_quantized=cpu.FUSION_PASSES),
    pair_limit=None,
    cpu_settings=cpu.NO_SATURATION,
)
