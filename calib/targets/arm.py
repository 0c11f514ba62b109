"""ONNX Runtime's own kernels on arm64."""

from dataclasses import replace

from calib.targets.cpu import CPU

ARM = replace(CPU, name="arm", schemes=("qasymms8", "qasymmu8", "qsymms8"), aims_at_speed=False)
