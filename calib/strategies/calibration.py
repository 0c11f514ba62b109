"""From a prepared model and samples to a plan."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from calib.collect.cache import Cache
from calib.collect.collector import gather, observe_all
from calib.collect.observer import Observer
from calib.collect.outliers import outlier_batches
from calib.collect.statistics import Origin, Statistics
from calib.compare.reference import Reference
from calib.data.dataset import Dataset
from calib.graph.topology import Topology
from calib.objective.resolve import Request
from calib.options import Options
from calib.plan.account import account
from calib.plan.model import Form, Plan
from calib.plan.observed import ObservedTensors
from calib.plan.planner import Planner, sample_seconds
from calib.plan.settings import Settings
from calib.plan.validation import check_plan
from calib.prepare.noise import all_seeded
from calib.prepare.prepared import Prepared
from calib.progress import Progress
from calib.record import QuantizationRecord
from calib.runtime.machine import Machine
from calib.search.evaluator import Evaluator
from calib.search.hessians import needs_few_bits
from calib.search.search import Found, Search
from calib.search.trials import Trials
from calib.strategies.float_model import check_has_layers, check_quantizes
from calib.strategies.samples import Samples, split_off

# Predicted seconds on one core, which keeps calibration about as long as the search.
_CALIBRATION_SECONDS = 8.0
# Half of these judge the candidates, and half are for fitting the weights' rounding.
_LEAST_CALIBRATED = 32
# A sample that takes seconds holds hundreds of frames or tokens, so half as many will do.
_MOST_CALIBRATION_SECONDS = 32.0
_PILOT_SAMPLES = 2
# Rounding to under 8 bits needs this many times the samples, to see how all of a wide layer's inputs correlate.
_FOR_FEW_BITS = 3


class Calibration:
    """Outliers, wherever they are found, go to both the search and the gate, and `samples` changes to suit."""

    def __init__(
        self,
        prepared: Prepared,
        reference: Reference,
        origin: Origin,
        options: Options,
        samples: Samples,
        machine: Machine,
        batch_size: int,
        progress: Progress,
    ) -> None:
        self._prepared, self._origin, self._options, self.samples = prepared, origin, options, samples
        self._machine, self._batch_size, self._progress = machine, batch_size, progress
        self._reference = reference
        self._topology = Topology(reference.pinned(prepared.path, prepared.model), every_tensor=options.integer_only)
        self._outliers: list[str] = []
        self._notes: list[str] = []
        self._cache = Cache()
        check_has_layers(prepared.path, self._topology)

    def search(
        self,
        request: Request,
        make_planner: Callable[[Settings, ObservedTensors], Planner] = Planner,
        make_evaluator: Callable[..., Evaluator] = Evaluator,
        choose: Callable[[Trials], Found] = lambda trials: Search(trials).run(),
    ) -> tuple[Plan, QuantizationRecord]:
        settings = Settings(self._topology, self._options)
        planner = make_planner(
            settings, self._collect(needs_few_bits(self._topology, self._options, request.thresholds))
        )
        if self._options.effort == "fast" or all(choice.form is Form.FLOAT for choice in planner.fastest.values()):
            found, notes = Found(planner.from_statistics()), list[str]()
            check_quantizes(self._prepared.path, found.plan)
        else:
            # The search has threads of its own, and one BLAS thread gives the same sums on any number of cores.
            with threadpool_limits(1):
                trials = Trials(
                    self._prepared,
                    planner,
                    self._reference,
                    replace(request, gate_samples=self.samples.provable_on),
                    self.samples.as_fed(self.samples.calibration),
                    self._machine,
                    self._progress,
                    fits_rounding=self.samples.measured_on != "calibration",
                    always_judged=self._outliers,
                    make_evaluator=make_evaluator,
                    cache=self._cache,
                )
                found, notes = choose(trials), trials.evaluator.notes
        record = self._account(planner.observed, found, [*planner.notes, *notes])
        return found.plan, replace(
            record, profile=settings.server.profile.name if settings.target.aims_at_speed else None
        )

    def follow(self, plan: Plan, path: Path) -> tuple[Plan, QuantizationRecord]:
        check_plan(path, plan, self._topology)
        check_quantizes(path, plan)
        return plan, self._account(self._collect(), Found(plan), [])

    def _collect(self, few_bits: bool = False) -> ObservedTensors:
        observer = Observer(self._topology, self._origin, self._machine.provider)
        self._thin(observer, _FOR_FEW_BITS if few_bits else 1)
        whole = statistics = self._gather(observer, self.samples.calibration)
        if far := self.samples.unseen_outliers(ObservedTensors(self._topology, whole)):
            self.samples = replace(self.samples, calibration=self.samples.calibration + far)
            whole = self._gather(observer, self.samples.calibration)
        batches = (whole.batches[index] for index in np.flatnonzero(outlier_batches(whole)).tolist())
        self._outliers = list(dict.fromkeys([*(name for batch in batches for name in batch.samples), *far.names]))
        if self._outliers:
            loud, usual = split_off(self.samples.calibration, self._outliers)
            self.samples = self.samples.also_gating(loud)
            # Their share of the channels' totals cannot be taken out again.
            statistics = self._gather(observer, usual)
        del observer
        return ObservedTensors(self._topology, statistics, whole)

    def _thin(self, observer: Observer, factor: int) -> None:
        """A slow model has large tensors, whose ranges settle after fewer samples."""
        given = self.samples.calibration
        if not self.samples.may_thin or self._options.effort == "max" or len(given) <= _LEAST_CALIBRATED // 2:
            return
        pilot = observe_all(observer, self._seeded(self.samples.as_fed(given.spread(_PILOT_SAMPLES))), self._machine)
        seconds = sample_seconds(ObservedTensors(self._topology, pilot))
        least = np.clip(_MOST_CALIBRATION_SECONDS // seconds, _LEAST_CALIBRATED // 2, _LEAST_CALIBRATED)
        if (count := factor * int(max(_CALIBRATION_SECONDS / seconds, least))) < len(given):
            order = np.random.default_rng(0).permutation(len(given)).tolist()
            self.samples = self.samples.thinned(sorted(order[:count]), sorted(order[count:]))
            self._notes.append(
                f"To save time, {count} of the {len(given)} calibration samples were used. --limit 0 uses them all."
            )

    def _seeded(self, samples: Dataset) -> Dataset:
        return all_seeded(samples) if self._reference.runner.is_pinned else samples

    def _gather(self, observer: Observer, samples: Dataset) -> Statistics:
        samples, size = self.samples.as_fed(samples), self._batch_size
        facts = self._origin, self._machine.provider, size, self._topology.every_tensor
        self._cache = Cache.open(self._options.cache).under(*facts).for_samples(samples)
        job = self._topology, self._origin, self._seeded(samples), self._machine
        return self._cache.statistics(lambda: gather(*job, batch_size=size, progress=self._progress, observer=observer))

    def _account(self, observed: ObservedTensors, found: Found, notes: list[str]) -> QuantizationRecord:
        record = account(observed, found.plan, found.shortfall, [*self._notes, *notes])
        outliers = tuple(dict.fromkeys([*self._outliers, *record.outliers]))
        return replace(record, outliers=outliers, candidates=found.candidates)
