"""The targets by name. Each has a file of its own."""

from calib.targets.arm import ARM
from calib.targets.cpu import CPU
from calib.targets.openvino import OPENVINO
from calib.targets.qnn import QNN
from calib.targets.tensorrt import TENSORRT

TARGETS = {target.name: target for target in (CPU, ARM, OPENVINO, TENSORRT, QNN)}
