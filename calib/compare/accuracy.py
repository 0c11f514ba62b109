"""Measuring two models against the objective, on all samples."""

import hashlib
import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from operator import attrgetter

from calib.compare.batches import compare_in_batches, form_batches
from calib.compare.pair import ModelPair, SampleResult
from calib.compare.reference import Reference
from calib.compare.results import BatchComparison
from calib.compare.runner import Runner, detached
from calib.data.dataset import Dataset, Sample
from calib.errors import InputError
from calib.objective.check import needs_more_samples
from calib.objective.loss import Loss
from calib.objective.metric import Metric, Prediction
from calib.objective.objective import Assessment, Objective, Tally
from calib.objective.resolve import Request
from calib.objective.results import MetricResult
from calib.progress import Progress
from calib.runtime.cluster import map_job
from calib.runtime.machine import Machine
from calib.runtime.workers import map_threads

# The mean of this many is within 3% of a sample's variation of the true one.
_STUDIED_SAMPLES = 32
_GOLDEN_RATIO = 0.6180339887498949


@dataclass(frozen=True)
class Measurement:
    objective: Objective
    assessment: Assessment
    drawn: Dataset
    samples: int
    """Of those drawn, how many could be read."""
    samples_sha256: str
    batches: BatchComparison | None


@dataclass(frozen=True)
class GraphMeasurement(Measurement):
    loss: Loss


def draw_until_decided(
    objective: Objective, draws: Iterable[tuple[Dataset, Iterable[SampleResult]]], progress: Progress
) -> Measurement:
    """`draws` are ever more samples, each with what they showed. One is asked for only if the gate is undecided."""
    digest, tally, count, drawn = hashlib.sha256(), Tally(objective), 0, None
    for more, results in draws:
        drawn = more if drawn is None else drawn + more
        for result in results:
            count += 1
            digest.update(result.digest)
            tally.add(result.observation)
            progress("Comparing", count, len(drawn))
        assessment = tally.assessment()
        if not needs_more_samples(objective.checks(assessment)):
            break
    assert drawn is not None
    return Measurement(objective, assessment, drawn, count, digest.hexdigest(), None)


def timed_samples(samples: Dataset, count: int) -> list[Sample]:
    timed = list(samples.spread(count)) or list(islice(samples, 1))
    if not timed:
        raise InputError("--data", "there is no sample to compare the models on", "Give at least one readable sample.")
    return timed


def spread_order(count: int) -> list[int]:
    """All positions, in an order in which any first few are spread over the whole set."""
    steps = (int(step * _GOLDEN_RATIO % 1 * count) for step in range(count))
    return list(dict.fromkeys([*steps, *range(count)]))


def measure_accuracy(
    request: Request,
    reference: Reference,
    candidate: Runner,
    samples: Dataset,
    machine: Machine,
    progress: Progress,
    *,
    shares_ranges: bool,
) -> GraphMeasurement:
    """`shares_ranges` says that the candidate finds ranges at run time. Any other need only show that a batch runs."""
    progress("Comparing", 0, len(samples))
    is_frugal, further = reference.runner.frugal, islice(samples.draws(), 1, None)
    samples = samples.as_used(candidate)
    if is_frugal:
        candidate.close()
    order = spread_order(len(samples))
    held = reference.hold(samples, order[:_STUDIED_SAMPLES], machine.threads)
    held = dict(sorted((held or reference.hold(samples, order, 1)).items()))
    studied = list(held.values())
    objective = request.objective(studied)
    loss, pair = Loss(objective, studied), ModelPair(reference, candidate, objective)
    batches = [b for b in form_batches(reference, studied) if len(b.members) > 1] if request.options.batches else []
    batches = batches if shares_ranges else [replace(batch, members=batch.members[:2]) for batch in batches[:1]]
    if is_frugal:
        reference.close()
    outputs = map_threads(lambda one: detached(candidate(one.sample.as_used)), studied, machine.threads)
    got = dict(zip(map(id, studied), outputs, strict=True))
    first = list(map_threads(lambda item: pair.result(*item, got[id(item[1])]), held.items(), machine.threads))
    in_batches = None
    if batches:
        in_batches = compare_in_batches(objective, loss, batches, lambda one: got[id(one)], candidate, machine.threads)
    rest = [position for position in range(len(samples)) if position not in held]
    for kept in (held, studied, got, batches):
        kept.clear()

    def draws() -> Iterator[tuple[Dataset, Iterable[SampleResult]]]:
        items = ((position, sample) for position in rest if (sample := samples.read(position)))
        yield samples, heapq.merge(first, _results(pair, items, machine) if rest else (), key=attrgetter("position"))
        for more in (more.as_used(candidate) for more in further):
            yield more, _results(pair, enumerate(more), machine)

    found = replace(draw_until_decided(objective, draws(), progress), batches=in_batches)
    if request.options.metric:
        metric = _measure_metric(Metric(request.options.metric), reference.runner, candidate, found.drawn, progress)
        found = replace(found, assessment=replace(found.assessment, metric=metric))
    return GraphMeasurement(**vars(found), loss=loss)


def _results(pair: ModelPair, items: Iterable[tuple[int, Sample]], machine: Machine) -> Iterable[SampleResult]:
    if machine.scheduler is None:
        return pair.in_turns(items) if pair.reference.runner.frugal else map_job(pair, items, machine)
    pair.reference.close()
    pair.candidate.close()
    return map_job(pair, items, machine)


def _measure_metric(
    metric: Metric, reference: Runner, candidate: Runner, samples: Dataset, progress: Progress
) -> MetricResult:
    def predictions(runner: Runner, stage: str) -> Iterator[Prediction]:
        for done, sample in enumerate(samples, 1):
            if runner is reference:
                yield Prediction.of(sample, reference(sample))
            else:
                yield Prediction.of(sample, runner(sample.as_used), partial(reference, sample))
            progress(stage, done, len(samples))
        if runner.frugal:
            runner.close()

    if candidate.frugal:
        candidate.close()
    before = metric.score(predictions(reference, "Scoring the float model"))
    return MetricResult(metric.name, before, metric.score(predictions(candidate, "Scoring the quantized model")))
