"""Running the float model with one stage replaced. It is a job that a cluster's workers can do too."""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from calib.compare.runner import detached
from calib.graph.topology import Topology
from calib.objective.expected import energy
from calib.runtime.session import PackedModel, pack, unpack
from calib.runtime.stages import USUAL_HOOKS, StagedModel, Values, stage_session


def staged_model(topology: Topology, provider: str) -> StagedModel:
    """Cut between layers."""
    hooks = [name for name, value in topology.hooks.items() if value in topology.writers or value in topology.channels]
    return StagedModel(
        topology.model,
        hooks,
        hooks_per_stage=USUAL_HOOKS,
        returns_hooks=False,
        provider=provider,
        may_cross=topology.may_cross,
    )


@dataclass(frozen=True, eq=False)
class StageProbe:
    stage: int
    model: PackedModel
    """What stands in for that stage."""
    goes_on: bool
    """Whether the later stages are run too."""


@dataclass(frozen=True, eq=False)
class Finding:
    drift: float
    """The error in what the stage hands on, as a share of its energy."""
    outputs: list[Values]
    """For each feed, if the probe went on."""


class Prober:
    """Probes should come in the order of their stages, for it keeps only the latest stages' values."""

    def __init__(self, topology: Topology, feeds: Sequence[Values], provider: str) -> None:
        self._model, self._feeds, self._provider = topology.model, list(feeds), provider
        self.staged = staged_model(topology, provider)
        self._states, self._lock = {0: self._feeds}, threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpacked, (pack(self._model), self._feeds, self._provider)

    def __call__(self, probe: StageProbe) -> Finding:
        stage, session = self.staged.stages[probe.stage], stage_session(probe.model, self._provider)
        drift, outputs = 0.0, []
        for before, after in zip(*self._around(probe.stage), strict=True):
            values = stage.carry(stage.run(before, session))
            drift += sum(_drift(after[name], values[name]) for name in sorted(after.keys() - before.keys()))
            if probe.goes_on:
                outputs.append(detached(self.staged.finish(values, probe.stage + 1)))
        return Finding(drift, outputs)

    def _around(self, index: int) -> tuple[list[Values], list[Values]]:
        """The float model's values before and after a stage."""
        with self._lock:
            for step in range(max(known for known in self._states if known <= index), index + 1):
                if step + 1 not in self._states:
                    stage, before = self.staged.stages[step], self._states[step]
                    # Another thread may still be at the stage before.
                    self._states = {at: kept for at, kept in self._states.items() if at in (0, step - 1, step)}
                    self._states[step + 1] = [stage.carry(stage.run(state)) for state in before]
            return self._states[index], self._states[index + 1]


def _unpacked(model: PackedModel, feeds: Sequence[Values], provider: str) -> Prober:
    return Prober(Topology(unpack(model)), feeds, provider)


def _drift(wanted: Any, got: Any) -> float:
    """Infinite where it cannot be told."""
    if not isinstance(wanted, np.ndarray) or wanted.shape != np.shape(got):
        return math.inf
    if np.array_equal(wanted, got):
        return 0.0
    with np.errstate(all="ignore"):
        share = np.divide(energy(got - wanted), energy(wanted)) if wanted.dtype.kind == "f" else math.inf
    return float(share) if np.isfinite(share) else math.inf
