"""ONNX Runtime sessions, from files or from graphs in memory."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from numpy.typing import NDArray

from calib.errors import InputError
from calib.graph.detached import attach_weights, detach_weights
from calib.graph.files import loadable
from calib.runtime.machine import CPU_PROVIDER
from calib.runtime.providers import resolve_provider as resolve_provider
from calib.runtime.providers import working_provider
from calib.targets.table import marked_target

_libraries: list[str] = []


class RuntimeRefusal(Exception):
    """ONNX Runtime would not load or run a model. The caller knows whose fault that is."""

    def of_model(self, path: Path) -> InputError:
        fix = "Export it again, install an ONNX Runtime that has its ops, or give their library with --custom-ops."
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


def session_options(threads: int = 1, *, optimize: bool = True) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    # Idle sessions would otherwise spin on cores that the working one needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


@contextmanager
def custom_ops(*libraries: str | Path) -> Iterator[None]:
    """Within this block, every model is loaded with these libraries of custom ops."""
    paths = [str(Path(library).resolve()) for library in libraries]
    for library, path in zip(libraries, paths, strict=True):
        try:
            ort.SessionOptions().register_custom_ops_library(path)
        except Exception as error:
            cause = f"ONNX Runtime cannot load custom ops from it ({_plain(error)})"
            raise InputError(library, cause, "Give the .so, .dylib or .dll that has RegisterCustomOps.") from error
    _libraries.extend(paths)
    try:
        yield
    finally:
        for path in paths:
            _libraries.remove(path)


class Session:
    """One loaded model. `run` may be called from several threads at once.

    A model that is marked for another target is run as that target would compute it, as far as settings allow. A
    provider that only `runtime.shipped` can run gives way to the CPU. With None, `options` must name the provider.
    """

    def __init__(
        self,
        model: Path | ir.Model | PackedModel,
        options: ort.SessionOptions | None = None,
        provider: str | None = CPU_PROVIDER,
    ) -> None:
        options, provider = options or session_options(), provider and working_provider(provider)
        model = loadable(model) if isinstance(model, Path) else model
        source = pack(model, keep_files=True) if isinstance(model, ir.Model) else model
        if isinstance(model, ir.Model) and (folder := _data_folder(model)):
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        try:
            for library in _libraries:
                options.register_custom_ops_library(library)
            if isinstance(source, PackedModel):
                values = [ort.OrtValue.ortvalue_from_numpy(array) for array in source.weights.values()]
                self._borrowed = source.weights, values  # the session reads this memory without owning it
                if values:
                    options.add_external_initializers(list(source.weights), values)
            given = source.graph if isinstance(source, PackedModel) else source
            self._load(given, options, provider, model.metadata_props if isinstance(model, ir.Model) else None)
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise RuntimeRefusal(_plain(error)) from error
        if provider and provider not in self.native.get_providers():
            raise InputError("--provider", f"{provider} did not start", "Check its drivers and libraries.")
        self.outputs: list[str] = [output.name for output in self.native.get_outputs()]

    def _load(
        self, given: Path | bytes, options: ort.SessionOptions, provider: str | None, metadata: Mapping[str, str] | None
    ) -> None:
        """A file's metadata is known only once it is loaded, so one for another target is loaded twice."""
        for key, value in _cpu_settings(metadata or {}, provider).items():
            options.add_session_config_entry(key, value)
        self.native = ort.InferenceSession(given, options, providers=provider and [provider], enable_fallback=False)
        if metadata is None and _cpu_settings(metadata := self.native.get_modelmeta().custom_metadata_map, provider):
            del self.native
            self._load(given, options, provider, metadata)

    def run(self, feed: Mapping[str, Any], outputs: Sequence[str] | None = None) -> dict[str, Any]:
        names = list(outputs or self.outputs)
        try:
            return dict(zip(names, self.native.run(names, feed), strict=True))
        except Exception as error:
            raise RuntimeRefusal(_plain(error)) from error


def _cpu_settings(metadata: Mapping[str, str], provider: str | None) -> Mapping[str, str]:
    target = marked_target(metadata)
    return target.cpu_settings if target and provider == CPU_PROVIDER else {}


def _data_folder(model: ir.Model) -> str | None:
    tensors = (value.const_value for graph in model.graphs() for value in graph.initializers.values())
    return next((str(Path(t.base_dir).resolve()) for t in tensors if isinstance(t, ir.ExternalTensor)), None)


def _plain(error: Exception) -> str:
    """The message on one line, without ONNX Runtime's status code."""
    return " ".join(re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error)).split())
