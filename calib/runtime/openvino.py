"""Running a model in OpenVINO, on this machine's CPU."""

import sys
import tempfile
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import onnx_ir as ir

from calib.graph.files import save_model
from calib.graph.walk import name_of
from calib.runtime.providers import EXTRAS
from calib.runtime.session import RuntimeRefusal

_CONVERTER = "openvino.tools.ovc"
_MULTIPLYING = ("Convolution", "Deconvolution", "FullyConnected", "MatMul")
# Where a CPU has bfloat16, the float parts would default to it, and a verdict would depend on the machine.
_SETTINGS = {"INFERENCE_PRECISION_HINT": "f32"}


class OpenVinoModel:
    def __init__(self, model: ir.Model) -> None:
        self._outputs = [name_of(value) for value in model.graph.outputs]
        core = _import_openvino().Core()
        core.set_property({"ENABLE_MMAP": False})
        with tempfile.TemporaryDirectory(prefix="calib-") as folder:
            save_model(model.clone(), Path(folder, "model.onnx"), external=True)
            try:
                self._compiled = core.compile_model(Path(folder, "model.onnx"), "CPU", _SETTINGS)
            except Exception as error:  # OpenVINO's errors share no narrower base
                raise _refusal(error) from error

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        read = {name for port in self._compiled.inputs for name in port.names}
        try:
            results = self._compiled.create_infer_request().infer({name: feed[name] for name in read & feed.keys()})
        except Exception as error:
            raise _refusal(error) from error
        return dict(zip(self._outputs, results.to_tuple(), strict=True))

    @property
    def notes(self) -> list[str]:
        facts = (op.get_rt_info() for op in self._compiled.get_runtime_model().get_ops())
        types = [
            info["runtimePrecision"].astype(str) for info in facts if info["layerType"].astype(str) in _MULTIPLYING
        ]
        narrow = sum(name in ("u8", "i8") for name in types)
        return [f"The quantized model ran in OpenVINO, with {narrow} of its {len(types)} layers in 8 bits."]


def _import_openvino() -> Any:
    """Without its converter, whose import reports usage over the network."""
    is_new = _CONVERTER not in sys.modules
    sys.modules.setdefault(_CONVERTER, None)  # type: ignore[arg-type]
    try:
        return import_module(EXTRAS["openvino"])
    finally:
        if is_new:
            del sys.modules[_CONVERTER]


def _refusal(error: Exception) -> RuntimeRefusal:
    return RuntimeRefusal("in OpenVINO: " + " ".join(str(error).split()))
