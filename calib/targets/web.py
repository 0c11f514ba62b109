"""onnxruntime-web on WebAssembly. Its kernels are ONNX Runtime's, and add products in 32 bits."""

from dataclasses import replace

from calib.targets import cpu
from calib.targets.target import Accepted, types

WEB = replace(
    cpu.CPU,
    name="web",
    accepts=Accepted(types("uint8 int8"), cpu.CPU.accepts.weights),
    schemes=("qasymmu8",),
    aims_at_speed=False,
    architecture=None,
    blocks_channels=False,
    pair_limit=None,
    cpu_settings=cpu.NO_SATURATION,
)
