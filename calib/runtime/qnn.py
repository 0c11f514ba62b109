"""Running a model on Qualcomm's NPU or, on a machine with none, on its emulator."""

import os
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from calib.errors import some_of
from calib.graph.files import MAKER_KEY
from calib.graph.walk import name_of
from calib.runtime.providers import EXTRAS
from calib.runtime.session import Session, session_options

_PROVIDER = "QNNExecutionProvider"
CHIP_WITH_FLOAT16 = "57"
"""Snapdragon 8 Gen 3. The emulator's default chip has no float16, and refuses any node that is left in float."""
_LISTED_NODES = 5
# The emulator keeps global state, and its start moves the process's output aside.
_ONE_AT_A_TIME = threading.Lock()


class QnnModel:
    """It is compiled again for each shape of its inputs, since the NPU takes only fixed ones."""

    def __init__(self, model: ir.Model, chip: str | None = CHIP_WITH_FLOAT16) -> None:
        self._model, self._chip = model, chip
        self._session = lru_cache(maxsize=1)(self._compile)
        self.fallen_back: dict[str, str] = {}
        """The op type of each node that ran on the CPU."""
        self._noise_nodes = {name_of(node) for node in model.graph.all_nodes() if MAKER_KEY in node.metadata_props}
        """Those that stand in for random ops while calib measures."""

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        with _ONE_AT_A_TIME:
            return self._session(tuple((name, np.shape(value)) for name, value in feed.items())).run(feed)

    @property
    def notes(self) -> list[str]:
        place = "Qualcomm's NPU" if _has_npu() else "Qualcomm's emulator"
        untried = [f"Its random ops read fixed noise, so they were not tried on {place}."] * bool(self._noise_nodes)
        if not self.fallen_back:
            return [f"The quantized model ran wholly on {place}.", *untried]
        kinds = ", ".join(f"{count} {op_type}" for op_type, count in Counter(self.fallen_back.values()).most_common())
        names = some_of([*self.fallen_back], _LISTED_NODES)
        return [f"On {place}, these nodes fell back to the CPU: {kinds} ({names}).", *untried]

    def _compile(self, shapes: tuple[tuple[str, tuple[int, ...]], ...]) -> Session:
        model, given = self._model.clone(), dict(shapes)
        for value in model.graph.inputs:
            if name_of(value) in given:
                value.shape = ir.Shape(given[name_of(value)])
        settings = {
            "backend_path": import_module(EXTRAS["qnn"]).get_qnn_htp_path(),
            "offload_graph_io_quantization": "0",
        }
        if self._chip and not _has_npu():
            settings["soc_model"] = self._chip
        options = session_options()
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        options.add_provider_for_devices(_devices(), settings)
        with _without_banner():
            session = Session(model, options, provider=None)
        for part in session.native.get_provider_graph_assignment_info():
            if part.ep_name != _PROVIDER:
                own = (node for node in part.get_nodes() if node.name not in self._noise_nodes)
                self.fallen_back |= {node.name: node.op_type for node in own}
        return session


@cache
def _devices() -> list[Any]:
    if all(device.ep_name != _PROVIDER for device in ort.get_ep_devices()):
        ort.register_execution_provider_library(_PROVIDER, import_module(EXTRAS["qnn"]).get_library_path())
    return [device for device in ort.get_ep_devices() if device.ep_name == _PROVIDER]


def _has_npu() -> bool:
    return any(device.device.type == ort.OrtHardwareDeviceType.NPU for device in _devices())


@contextmanager
def _without_banner() -> Iterator[None]:
    """The emulator writes to standard output from C, and has no switch for that."""
    saved = os.dup(1)
    try:
        with Path(os.devnull).open("wb") as sink:
            os.dup2(sink.fileno(), 1)
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
