"""One of the two models, loaded when it is first needed."""

import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from calib.compare.interface import convert_ports
from calib.compare.results import QuantizedPort
from calib.data.dataset import Sample
from calib.errors import InputError
from calib.files import total_size
from calib.graph.files import load_model
from calib.prepare.noise import seeded, unpinned
from calib.runtime.machine import CPU_PROVIDER
from calib.runtime.session import OnDemand, PackedModel, RuntimeRefusal, Session, pack, session_options
from calib.runtime.stages import sharing_options

_HUGE_BYTES = 3 * 2**29
"""Past this size only one model is in memory at a time."""


def is_huge(files: Iterable[Path]) -> bool:
    return total_size(files) > _HUGE_BYTES


def detached(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """Copies, since an array from a session keeps that session's whole memory arena alive."""
    return {name: value.copy() if isinstance(value, np.ndarray) else value for name, value in outputs.items()}


@dataclass
class Runner:
    """It takes and gives real values, also where the model's own inputs and outputs are quantized."""

    source: Path | PackedModel
    shown_path: Path
    provider: str
    ports: tuple[QuantizedPort, ...] = ()
    frugal: bool = False
    """Save memory at some cost in speed."""
    is_pinned: bool = False
    """Whether its random ops take their noise from the sample."""
    threads: int = 1
    shares_arena: bool = False
    """For a model whose inputs have another shape at every call."""
    load_seconds: float = field(default=math.inf, init=False)
    """Of its quickest load so far."""
    _session: OnDemand[Session] = field(default_factory=OnDemand, init=False)

    @classmethod
    def holding(cls, session: Session, path: Path) -> "Runner":
        """For a session that is loaded already, with options of its own."""
        runner = cls(path, path, CPU_PROVIDER)
        runner._session.loaded = session
        return runner

    def __getstate__(self) -> dict[str, Any]:
        """A cluster's worker may not see this machine's files."""
        return vars(self) | ({"source": pack(load_model(self.source))} if isinstance(self.source, Path) else {})

    def session(self, profile_prefix: Path | None = None) -> Session:
        return self._session.get(lambda: self._load(profile_prefix))

    def _load(self, profile_prefix: Path | None) -> Session:
        options = (sharing_options if self.shares_arena else session_options)(self.threads)
        if self.frugal:
            options.add_session_config_entry("session.disable_prepacking", "1")
        if profile_prefix:
            options.enable_profiling, options.profile_file_prefix = True, str(profile_prefix)
        try:
            session = Session(self.source, options, self.provider)
        except RuntimeRefusal as error:
            raise error.of_model(self.shown_path) from error
        self.load_seconds = min(self.load_seconds, session.load_seconds)
        return session

    def close(self) -> None:
        self._session.close()

    def feed(self, sample: Sample) -> dict[str, Any]:
        return convert_ports((seeded(sample) if self.is_pinned else unpinned(sample)).feed, self.ports, "input")

    def __call__(self, sample: Sample) -> dict[str, Any]:
        return convert_ports(self.timed(sample)[0], self.ports, "output")

    def timed(self, sample: Sample) -> tuple[dict[str, Any], float]:
        """The model's own outputs, and the seconds that it took."""
        session, feed, start = self.session(), self.feed(sample), time.perf_counter()
        try:
            return session.run(feed), time.perf_counter() - start
        except RuntimeRefusal as error:
            cause = f"{self.shown_path} cannot run this sample: {error}"
            raise InputError(sample.name, cause, "Check the sample against `calib inspect` of that model.") from error
