"""Running a quantized model as it will run when it ships, where a plain session would tell otherwise."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import onnx_ir as ir

from calib.runtime.half import HalfSimulation, has_half
from calib.runtime.machine import CPU_PROVIDER
from calib.runtime.openvino import OpenVinoModel
from calib.runtime.providers import resolve_provider
from calib.runtime.qnn import QnnModel


class Shipped(Protocol):
    """Loading and running raise `RuntimeRefusal`. `run` may be called from several threads at once."""

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]: ...

    @property
    def notes(self) -> Sequence[str]:
        """For the report, once it has run."""


Loader = Callable[[ir.Model], Shipped]
RUNTIMES: dict[str, Loader] = {"qnn": QnnModel, "openvino": OpenVinoModel}


def shipping_runtime(model: ir.Model, provider: str) -> Loader | None:
    """What the gate must load a quantized model with, or None if a `Session` will do."""
    provider = resolve_provider(provider)
    return HalfSimulation if provider == CPU_PROVIDER and has_half(model) else RUNTIMES.get(provider)
