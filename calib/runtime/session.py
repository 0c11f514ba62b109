"""The one owner of ONNX Runtime sessions. It loads them from files or from graphs in memory."""

import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from numpy.typing import NDArray

from calib.errors import InputError
from calib.files import total_size
from calib.graph.detached import attach_weights, detach_weights
from calib.graph.files import known_files, load_model, loadable, weight_bytes
from calib.runtime.machine import CPU_PROVIDER
from calib.runtime.memory import LARGE_BYTES, release_memory, with_shared_arena
from calib.runtime.providers import working_provider
from calib.runtime.saturation import saturates
from calib.runtime.versions import has_runtime
from calib.targets.cpu import NO_SATURATION
from calib.targets.ort_fusions import unshare_weights
from calib.targets.table import marked_target
from calib.targets.target import METADATA_KEY

# Metadata stands at the end of a model file, and calib's entry is the last.
_TAIL_BYTES = 1 << 20
# Before 1.21, ONNX Runtime looks for the external data of a model in memory in the working directory.
_FINDS_DATA_FILES = has_runtime(1, 21)
_libraries: list[str] = []
# Loading takes a multiple of a model's size for a moment, so two never load at once.
_LOADING = threading.RLock()
_Loaded = TypeVar("_Loaded")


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


def custom_op_libraries() -> tuple[str, ...]:
    return tuple(_libraries)


class OnDemand(Generic[_Loaded]):
    """Holds what is loaded when it is first needed, by whichever thread. A cluster's worker gets it empty."""

    def __init__(self, loaded: _Loaded | None = None) -> None:
        self.loaded = loaded

    def __reduce__(self) -> tuple[Any, ...]:
        return OnDemand, ()

    def get(self, load: Callable[[], _Loaded]) -> _Loaded:
        if (loaded := self.loaded) is not None:
            return loaded
        with _LOADING:
            if self.loaded is None:
                self.loaded = load()
            return self.loaded

    def close(self) -> None:
        self.loaded = None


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
        release_memory(size := _bytes_of(model))
        if size >= LARGE_BYTES and options.enable_mem_pattern:
            with_shared_arena(options)
        if provider == CPU_PROVIDER:
            model = _as_on_its_target(model, options)
        source = pack(model, keep_files=_FINDS_DATA_FILES) if isinstance(model, ir.Model) else model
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
            start = time.perf_counter()
            self.native = ort.InferenceSession(given, options, providers=provider and [provider], enable_fallback=False)
            self.load_seconds = time.perf_counter() - start
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise RuntimeRefusal(_plain(error)) from error
        if provider and provider not in self.native.get_providers():
            raise InputError("--provider", f"{provider} did not start", "Check its drivers and libraries.")
        self.outputs: list[str] = [output.name for output in self.native.get_outputs()]

    def run(self, feed: Mapping[str, Any], outputs: Sequence[str] | None = None) -> dict[str, Any]:
        names = list(outputs or self.outputs)
        try:
            return dict(zip(names, self.native.run(names, feed), strict=True))
        except Exception as error:
            raise RuntimeRefusal(_plain(error)) from error


def _as_on_its_target(
    model: Path | ir.Model | PackedModel, options: ort.SessionOptions
) -> Path | ir.Model | PackedModel:
    """Add the settings of the target that a model is marked for, and give the model in a form that loads with them."""
    if not isinstance(model, ir.Model) and METADATA_KEY.encode() not in _tail(model):
        return model
    graph = model if isinstance(model, ir.Model) else load_model(model) if isinstance(model, Path) else unpack(model)
    target = marked_target(graph.metadata_props)
    if target is None or not target.cpu_settings:
        return model
    for key, value in target.cpu_settings.items():
        # ONNX Runtime applies the cure with VNNI too, where it only makes the model up to three times slower.
        if key not in NO_SATURATION or saturates():
            options.add_session_config_entry(key, value)
    if not saturates():
        return model  # only the cure needs each weight to have one reader
    graph = graph.clone()
    unshare_weights(graph, only_zero_points=False)
    return graph


def _bytes_of(model: Path | ir.Model | PackedModel) -> int:
    if isinstance(model, Path):
        status = model.stat()
        return _file_bytes(model.absolute(), status.st_size, status.st_mtime_ns)
    return weight_bytes(model) if isinstance(model, ir.Model) else sum(one.nbytes for one in model.weights.values())


@lru_cache(16)
def _file_bytes(path: Path, size: int, changed_at: int) -> int:
    """With its external data, unless the file alone is large. `changed_at` only keeps the cache fresh."""
    return size if size >= LARGE_BYTES else total_size(known_files(path))


def _tail(model: Path | PackedModel) -> bytes:
    if isinstance(model, PackedModel):
        return model.graph[-_TAIL_BYTES:]
    with model.open("rb") as file:
        file.seek(max(0, model.stat().st_size - _TAIL_BYTES))
        return file.read()


def _data_folder(model: ir.Model) -> str | None:
    tensors = (value.const_value for graph in model.graphs() for value in graph.initializers.values())
    return next((str(Path(t.base_dir).resolve()) for t in tensors if isinstance(t, ir.ExternalTensor)), None)


def _plain(error: Exception) -> str:
    """The message on one line, without ONNX Runtime's status code."""
    return " ".join(re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error)).split())
