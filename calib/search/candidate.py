"""A built candidate, as a job that a cluster's workers can do too."""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from calib.compare.runner import detached
from calib.runtime.half import HalfSimulation, has_half
from calib.runtime.session import PackedModel, Session, pack, unpack


class Candidate:
    def __init__(self, model: ir.Model | PackedModel, provider: str) -> None:
        self._model, self._provider = unpack(model) if isinstance(model, PackedModel) else model, provider
        self._session = HalfSimulation(self._model) if has_half(self._model) else Session(self._model, None, provider)

    def __reduce__(self) -> tuple[Any, ...]:
        return Candidate, (pack(self._model), self._provider)

    def __call__(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        return detached(self._session.run(feed))
