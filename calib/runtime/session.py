"""ONNX Runtime sessions, from files or from graphs in memory."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from numpy.typing import NDArray

from calib.errors import InputError
from calib.graph.detached import attach_weights
from calib.graph.detached import detach_weights as detach_weights
from calib.runtime.machine import CPU_PROVIDER


class RuntimeRefusal(Exception):
    """ONNX Runtime would not load or run a model. The caller knows whose fault that is."""

    def of_model(self, path: Path) -> InputError:
        fix = "Export it again, or install an ONNX Runtime that has its ops."
        return InputError(path, f"ONNX Runtime cannot load it ({self})", fix)

    def of_sample(self, name: str) -> InputError:
        return InputError(name, f"the float model fails on this sample ({self})", "Check its shapes and values.")


@dataclass(frozen=True)
class PackedModel:
    """A graph with its large weights beside it: no copy, no 2 GB limit, and it can be sent to a worker."""

    graph: bytes
    weights: dict[str, NDArray[Any]]


def unpack(packed: PackedModel) -> ir.Model:
    weights = {name: ir.Tensor(array, name=name) for name, array in packed.weights.items()}
    return attach_weights(onnx.load_model_from_string(packed.graph), weights)


def pack(model: ir.Model, *, keep_files: bool = False) -> PackedModel:
    proto, weights = detach_weights(model, keep_files=keep_files)
    # ONNX Runtime drops what nothing reads, and then refuses to be handed it.
    unread = {
        name for name in weights if not ((value := model.graph.initializers[name]).uses() or value.is_graph_output())
    }
    arrays = {name: np.ascontiguousarray(tensor.numpy()) for name, tensor in weights.items() if name not in unread}
    return PackedModel(proto.SerializeToString(), arrays)


def resolve_provider(name: str) -> str:
    """The provider's full name, from that or its short form in any letter case."""
    available: list[str] = ort.get_available_providers()
    for provider in available:
        if name.lower() in (provider.lower(), provider.lower().removesuffix("executionprovider")):
            return provider
    fix = f"Install the ONNX Runtime build that has it, or choose from {', '.join(available)}."
    raise InputError("--provider", f"ONNX Runtime has no provider {name!r} here", fix)


def session_options(threads: int = 1, *, optimize: bool = True) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    # Idle sessions would otherwise spin on cores that the working one needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


class Session:
    """One loaded model. `run` may be called from several threads at once."""

    def __init__(
        self,
        model: Path | ir.Model | PackedModel,
        options: ort.SessionOptions | None = None,
        provider: str = CPU_PROVIDER,
    ) -> None:
        options = options or session_options()
        provider = resolve_provider(provider)
        source = pack(model, keep_files=True) if isinstance(model, ir.Model) else model
        if isinstance(model, ir.Model) and (folder := _data_folder(model)):
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        try:
            if isinstance(source, PackedModel):
                values = [ort.OrtValue.ortvalue_from_numpy(array) for array in source.weights.values()]
                self._borrowed = source.weights, values  # the session reads this memory without owning it
                if values:
                    options.add_external_initializers(list(source.weights), values)
            loadable = source.graph if isinstance(source, PackedModel) else source
            self.native = ort.InferenceSession(loadable, options, providers=[provider], enable_fallback=False)
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise RuntimeRefusal(_plain(error)) from error
        if provider not in self.native.get_providers():
            raise InputError("--provider", f"{provider} did not start", "Check its drivers and libraries.")
        self.outputs: list[str] = [output.name for output in self.native.get_outputs()]

    def run(self, feed: Mapping[str, Any], outputs: Sequence[str] | None = None) -> dict[str, Any]:
        names = list(outputs or self.outputs)
        try:
            return dict(zip(names, self.native.run(names, feed), strict=True))
        except Exception as error:
            raise RuntimeRefusal(_plain(error)) from error


def _data_folder(model: ir.Model) -> str | None:
    tensors = (value.const_value for graph in model.graphs() for value in graph.initializers.values())
    return next((str(Path(t.base_dir).resolve()) for t in tensors if isinstance(t, ir.ExternalTensor)), None)


def _plain(error: Exception) -> str:
    """The message on one line, without ONNX Runtime's status code."""
    return " ".join(re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error)).split())
