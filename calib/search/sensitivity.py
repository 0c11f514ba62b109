"""Measuring each layer's sensitivity: the loss when that layer alone takes a form.

Running a slow model on to its outputs for every layer would take longer than the rest of the search. So each layer is
then run only to the end of its stage, and the one that drifts most there shows how much of such drift the outputs get.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from calib.collect.cache import Cache
from calib.compare.batches import Batch
from calib.graph.layers import Layer
from calib.graph.walk import name_of
from calib.plan.model import LayerPlan
from calib.plan.planner import Planner
from calib.progress import Progress
from calib.runtime.cluster import map_job
from calib.runtime.session import pack
from calib.search.evaluator import Evaluator
from calib.search.probing import Finding, Prober, StageProbe

Trial = tuple[Layer, LayerPlan]
# So that a high enough price moves any layer.
_LEAST_NOISE = 1e-12
_STAGE = "Measuring each layer's sensitivity"


class Sensitivities:
    def __init__(
        self,
        planner: Planner,
        evaluator: Evaluator,
        count: int,
        progress: Progress,
        cache: Cache,
        *,
        estimates: bool,
        worst: str,
    ) -> None:
        """On `count` samples, of which `worst` is one. Without `estimates`, every trial is run on to the outputs."""
        self._planner, self._evaluator, self._progress, self._estimates = planner, evaluator, progress, estimates
        self._batches = _first(evaluator.batches, count, worst)
        self._prober = Prober(planner.topology, [*map(evaluator.feed, self._batches)], evaluator.machine.provider)
        stages = enumerate(self._prober.staged.stages)
        self._stage_of = {name_of(node): index for index, stage in stages for node in stage.model.graph.all_nodes()}
        self._gains = np.full(len(self._prober.staged.stages), np.nan)
        """By stage: the loss for each unit of drift, once that is known."""
        self._cache = cache.under(count, estimates, worst)

    def measure(self, trials: Sequence[Trial], method: str) -> dict[Trial, float]:
        self._cache = self._cache.under([(layer.name, choice) for layer, choice in trials], method)
        losses, self._gains = self._cache.arrays(2, np.float64, lambda: [self._losses(trials, method), self._gains])
        return dict(zip(trials, losses.tolist(), strict=True))

    def _losses(self, trials: Sequence[Trial], method: str) -> NDArray[np.float64]:
        drifts = {trial: found.drift for trial, found in self._run(trials, method, False)} if self._estimates else {}
        drifts = {trial: drift for trial, drift in drifts.items() if math.isfinite(drift)}
        leaders = {self._stage(trial): trial for trial in sorted(drifts, key=drifts.__getitem__)}
        followed = [trial for trial in trials if trial not in drifts]
        followed += [trial for stage, trial in leaders.items() if np.isnan(self._gains[stage]) and drifts[trial]]
        losses = {}
        for trial, found in self._run(followed, method, True):
            parts = (part for batch, one in zip(self._batches, found.outputs, strict=True) for part in batch.split(one))
            members = (one for batch in self._batches for one in batch.members)
            losses[trial] = self._evaluator.loss.mean(list(map(self._evaluator.loss.errors, members, parts)))
            if trial in drifts:
                self._gains[self._stage(trial)] = losses[trial] / drifts[trial]
        losses = {trial: drift and drift * self._gains[self._stage(trial)] for trial, drift in drifts.items()} | losses
        return np.maximum([losses[trial] for trial in trials], _LEAST_NOISE)

    def _stage(self, trial: Trial) -> int:
        return self._stage_of[trial[0].name]

    def _run(self, trials: Sequence[Trial], method: str, goes_on: bool) -> Iterator[tuple[Trial, Finding]]:
        """Only the stage that holds a layer is rebuilt."""

        def probe(trial: Trial) -> StageProbe:
            part = self._prober.staged.stages[self._stage(trial)].model
            built = self._evaluator.build(self._planner.plan_alone(*trial, method), part)
            return StageProbe(self._stage(trial), pack(built.model), goes_on)

        ordered = sorted(trials, key=self._stage)
        findings = map_job(self._prober, map(probe, ordered), self._evaluator.machine) if ordered else ()
        for done, (trial, found) in enumerate(zip(ordered, findings, strict=True), 1):
            self._progress(_STAGE, done, len(ordered))
            yield trial, found


def _first(batches: Sequence[Batch], count: int, worst: str) -> list[Batch]:
    """The batches that hold the first `count` samples, once the worst is moved to the front."""
    kept = []
    for batch in sorted(batches, key=lambda batch: all(one.sample.name != worst for one in batch.members)):
        if count > 0:
            kept.append(replace(batch, members=sorted(batch.members, key=lambda one: one.sample.name != worst)[:count]))
        count -= len(batch.members)
    return kept
