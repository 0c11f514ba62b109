"""The comparison of two models that write a token at a time. Their family says only how they are driven."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import onnx_ir as ir

from calib.compare.accuracy import Measurement, draw_until_decided, spread_order, timed_samples
from calib.compare.batches import compare_in_batches, stack_samples
from calib.compare.layers.analysis import analyse_layers
from calib.compare.layers.draw import GatedSamples
from calib.compare.layers.forms import RecordedLayers, with_errors
from calib.compare.opened import OpenedModels
from calib.compare.pair import SampleResult
from calib.compare.reference import Reference
from calib.compare.results import BatchComparison, Comparison, LayerComparison
from calib.compare.runner import Runner, is_huge
from calib.compare.serving import Latency, predict, stacked, time_models
from calib.compare.shipping import ShippedRunner
from calib.compare.timing import Calls, KernelRun, profile_kernels
from calib.data.dataset import Dataset, Sample
from calib.files import sha256, total_size
from calib.objective.check import Check
from calib.objective.expected import Array, Expected, Outputs
from calib.objective.loss import Loss
from calib.objective.objective import Objective
from calib.objective.options import CompareOptions
from calib.objective.results import TaskFigure
from calib.objective.tasks.forced_logits import ForcedLogits
from calib.objective.thresholds import Thresholds
from calib.options import Serving
from calib.progress import Progress
from calib.runtime.cluster import map_job
from calib.runtime.machine import Machine
from calib.runtime.workers import map_threads

FORCED_STEPS = 12
"""For the check of batches. Ranges are shared at every step, so a few show it."""
# Enough for an interval, and each costs about as much as one of the gate's samples.
_BATCHED_SAMPLES = 6
# A step takes milliseconds, so a steady ratio takes many turns.
TIMED_SAMPLES, _TIMING_SECONDS, _MOST_TURNS = 3, 2.0, 24
_NOT_TRACED = "The layers' errors were not traced. --layers default does that."


@dataclass(frozen=True)
class Workload:
    """One kind of work to time. Each model has the calls for a few pieces of it."""

    before: Sequence[Calls]
    after: Sequence[Calls]
    figure: str = ""
    """The name of its rate in tokens a second, if that is to be shown."""
    tokens: int = 1


class Driver(ABC):
    """How a family calls its float and its quantized model. It is used from several threads, and sent to workers."""

    timed_work: ClassVar[str]
    task: ForcedLogits
    logits: str
    """The name of that output in the `traced` graphs."""

    @abstractmethod
    def outputs(self, sample: Sample) -> tuple[Outputs, Outputs]:
        """What the task needs of the float model, and of the other."""

    @abstractmethod
    def workloads(self, samples: Sequence[Sample]) -> Sequence[Workload]:
        """The first gives the latency. Its first calls are one of each graph, in order, and then any others."""

    @abstractmethod
    def forced(self, samples: Sequence[Sample]) -> list[Sample]:
        """In one shape, so that they can be stacked, and with the tokens of `FORCED_STEPS` steps."""

    @abstractmethod
    def forced_logits(self, sample: Sample, *, quantized: bool) -> Array:
        """For one of those, or several that are stacked: [sample, step, token]."""

    @abstractmethod
    def traced(self, samples: Dataset) -> tuple[ir.Model, ir.Model, Dataset]:
        """Each model as one graph that reads a whole text at once, and the samples as the float one takes them."""

    def drawn(self, samples: Dataset, threads: int) -> Iterable[Sample]:
        """One draw of the gate's samples, as `outputs` takes them."""
        return samples

    def digest(self, sample: Sample) -> bytes:
        return sample.sha256()


@dataclass(frozen=True)
class SequenceComparer:
    driver: Driver
    thresholds: Thresholds
    options: CompareOptions
    machine: Machine
    progress: Progress

    def compare(
        self, opened: OpenedModels, recorded: RecordedLayers, samples: Dataset
    ) -> tuple[Comparison, tuple[Check, ...], Measurement]:
        driver, options = self.driver, self.options
        workloads = driver.workloads(timed_samples(samples, TIMED_SAMPLES))
        # The time of an If is that of the kernels within it.
        kernels = [
            [run for run in profile_kernels(call.runner, call.sample) if run.op_type != "If"]
            for call in workloads[0].after[0]
        ]
        profile = predict(options, *stacked([workloads[0].before[0], workloads[0].after[0]], options.serve_batch))
        latencies = [
            time_workload(one, options, 0 if index else _TIMING_SECONDS) for index, one in enumerate(workloads)
        ]
        rates = [_rate(*one, options.serve_batch) for one in zip(workloads, latencies, strict=True) if one[0].figure]
        runners = {id(call.runner): call.runner for one in workloads for call in (*one.before[0], *one.after[0])}
        del workloads

        objective = Objective((driver.task,), {}, {}, {}, self.thresholds)
        pair, machine = _Pair(driver, objective), self.machine
        draws = (
            (more, map_job(pair, enumerate(driver.drawn(more, machine.threads)), machine)) for more in samples.draws()
        )
        found = draw_until_decided(objective, draws, self.progress)
        checks = objective.checks(found.assessment)
        if options.batches:
            found = replace(found, batches=self._in_batches(samples, shares_ranges=opened.shares_ranges))
        notes = [note for one in runners.values() if isinstance(one, ShippedRunner) for note in one.notes]
        for runner in runners.values():
            runner.close()

        layers, note, runs = recorded.rows(kernels), _NOT_TRACED, [run for call in kernels for run in call]
        if options.layers not in (None, "off"):
            traced, note = self._traced(opened, samples, runs, checks, is_own=recorded.is_own)
            layers = with_errors(layers, traced) if recorded.is_own else traced
        (task,) = found.assessment.tasks
        # Speeds go after the three figures that say most, so that a short summary has both.
        task = replace(task, figures=(*task.figures[:3], *reversed(rates), *task.figures[3:]))
        comparison = opened.comparison(
            latencies[0],
            found,
            runs,
            options,
            [*notes, *_unchanged(opened)],
            layers=layers,
            layers_note=note,
            tasks=(task,),
            profile=profile,
            timed_work=driver.timed_work,
        )
        return comparison, checks, found

    def _forced_objective(self, output: str) -> Objective:
        return Objective((ForcedLogits(output, self.driver.task.kl_limit),), {}, {}, {}, Thresholds())

    def _in_batches(self, samples: Dataset, *, shares_ranges: bool) -> BatchComparison | None:
        """A model that shares no ranges need only show that a batch runs."""
        self.progress("Trying batches", 0, None)
        driver, threads = self.driver, self.machine.threads

        def run(sample: Sample, quantized: bool = True) -> Outputs:
            return {driver.logits: driver.forced_logits(sample, quantized=quantized)}

        forced = driver.forced(list(samples.spread(_BATCHED_SAMPLES if shares_ranges else 2)))
        expected = list(map_threads(lambda one: Expected(one, run(one, False)), forced, threads))
        inputs = tuple(name for one in forced[:1] for name in one.feed)
        batches = [one for one in stack_samples(partial(run, quantized=False), inputs, expected) if one.members[1:]]
        if not batches:
            return None
        objective = self._forced_objective(driver.logits)
        return compare_in_batches(
            objective, Loss(objective, expected), batches, lambda one: run(one.sample), run, threads
        )

    def _traced(
        self,
        opened: OpenedModels,
        samples: Dataset,
        kernels: Sequence[KernelRun],
        checks: Sequence[Check],
        *,
        is_own: bool,
    ) -> tuple[tuple[LayerComparison, ...], str]:
        before, after, fed = self.driver.traced(samples)
        float_runner, candidate = (
            Runner(one.shown_path, one.shown_path, self.machine.provider, frugal=is_huge(opened.before.files))
            for one in (opened.before, opened.after)
        )
        loss = Loss(self._forced_objective(self.driver.logits), [Expected(one, {}) for one in fed.spread(1)])
        gated = GatedSamples(fed, (), all(check.passed for check in checks))
        study = Reference(float_runner, (), ()), candidate, fed.subset(spread_order(len(fed))), gated, kernels, loss
        return analyse_layers(before, after, *study, self.options, self.machine, self.progress, keeps_ranges=is_own)


@dataclass(frozen=True)
class _Pair:
    """A job for `map_job`, on samples with their positions."""

    driver: Driver
    objective: Objective

    def __call__(self, item: tuple[int, Sample]) -> SampleResult:
        position, sample = item
        wanted, got = self.driver.outputs(sample)
        return SampleResult(position, self.driver.digest(sample), self.objective.observe(Expected(sample, wanted), got))


def time_workload(workload: Workload, serving: Serving, seconds: float = _TIMING_SECONDS) -> Latency:
    before, after = (stacked(side, serving.serve_batch) for side in (workload.before, workload.after))
    return time_models(before, after, serving, seconds, _MOST_TURNS)


def _rate(workload: Workload, latency: Latency, batch: int) -> TaskFigure:
    before = 1000 * workload.tokens * batch / latency.float_ms
    return TaskFigure(workload.figure, before * latency.speedup, " tokens/s", before)


def _unchanged(opened: OpenedModels) -> Iterator[str]:
    for ours, theirs in zip(opened.before.by_graph, opened.after.by_graph, strict=False):
        if total_size(ours) == total_size(theirs) and sha256(ours) == sha256(theirs):
            yield f"{theirs[0].name} is the same file in both folders, so nothing quantized was measured in it."
