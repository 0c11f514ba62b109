"""The targets by name. Each has a file of its own."""

from collections.abc import Mapping

from calib.targets.arm import ARM
from calib.targets.cpu import CPU, CPU_WITH_VNNI
from calib.targets.openvino import OPENVINO
from calib.targets.qnn import QNN
from calib.targets.target import METADATA_KEY, Target
from calib.targets.tensorrt import TENSORRT
from calib.targets.web import WEB, WEBGPU

TARGETS = {target.name: target for target in (CPU, ARM, OPENVINO, TENSORRT, QNN, WEB, WEBGPU)}
_MARKED = TARGETS | {CPU_WITH_VNNI.name: CPU_WITH_VNNI}


def marked_target(metadata: Mapping[str, str]) -> Target | None:
    """The target that a model's metadata says it was made for."""
    return _MARKED.get(metadata.get(METADATA_KEY, ""))
