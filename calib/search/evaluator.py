"""Running candidate plans on calibration samples, against the user's own float model."""

import copy
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from typing import Any

import onnx_ir as ir

from calib.compare.batches import Batch, form_batches, singles
from calib.compare.reference import Reference
from calib.compare.runner import Runner, detached
from calib.compare.serving import in_batch, time_models
from calib.compare.timing import GraphCall
from calib.data.dataset import Dataset
from calib.encode.quantizer import WeightQuantizer
from calib.errors import InputError
from calib.graph.files import MARK_BYTES, weight_bytes
from calib.graph.walk import name_of, op_of
from calib.objective.checks import metric_room
from calib.objective.expected import Expected, Outputs
from calib.objective.intervals import decibels
from calib.objective.loss import Loss
from calib.objective.metric import Metric, Prediction
from calib.objective.resolve import Request
from calib.plan.model import Plan
from calib.prepare.noise import feed_for
from calib.prepare.prepared import Prepared
from calib.rewrite.build import Built, build
from calib.runtime.cluster import map_job
from calib.runtime.machine import Machine
from calib.runtime.session import pack
from calib.runtime.stages import run_stagewise
from calib.runtime.workers import map_threads
from calib.search.candidate import Candidate

logger = logging.getLogger(__name__)
# Memory holds such a model only about once, beside the candidate's weights.
_HUGE_BYTES = 1 << 30
# Two plans' losses on the same samples rise and fall together, so this few tell which is ahead.
_LEAST_EARLY_SAMPLES = 4
# Another few dozen samples would move a plan's fidelity by about this much.
_NEAR_DB = 2.0
_TIMING_SECONDS, _TIMED_SAMPLES = 1.0, 5


@dataclass(frozen=True)
class Verdict:
    noise: float
    missed: str | None
    """The first thing that was not reached."""
    early_noise: float = math.inf
    """On the first quarter of the samples."""
    is_likely: bool = False
    """For a plan that missed: whether the gate is likely to pass it all the same."""
    worst_sample: str = ""
    is_near: bool = False
    """Whether it only just missed a default aim, and the gate is likely to pass it."""

    @property
    def db(self) -> float:
        return decibels(1, self.noise)


class Evaluator:
    def __init__(
        self,
        prepared: Prepared,
        model: ir.Model,
        reference: Reference,
        request: Request,
        samples: Dataset,
        machine: Machine,
        *,
        in_batches: bool,
        aim_db: float | None = None,
    ) -> None:
        """`model` is the prepared one with its noise pinned. `in_batches` says that some plan may share ranges."""
        self._prepared, self._model, self.machine = prepared, model, machine
        self._serving, self._batched_inputs = request.options, reference.batched_inputs
        self._bytes = weight_bytes(model)
        self.quantizer = WeightQuantizer(threads=1 if self._bytes > _HUGE_BYTES else machine.threads)
        self.expected = list(reference.hold(samples, range(len(samples)), machine.threads).values())
        self.singles = singles(self.expected)
        self.batches = (
            form_batches(reference, self.expected) if in_batches and request.options.batches else self.singles
        )
        reference.close()
        self.objective = request.objective(self.expected)
        self.notes: list[str] = []
        self._metric = self._usable_metric(request)
        points = None
        if self._metric:
            points = 100 * metric_room(request.thresholds, self._metric[1]) / max(abs(self._metric[1]), 1e-30)
        self._samples, self._gate_samples = samples, request.gate_samples
        self.loss = Loss(self.objective, self.expected, points)
        self.loss_without_aim = copy.copy(self.loss)
        """What measurements depend on. They are the same for any `aim_db`."""
        self.given_aim = aim_db
        """With --aim, that alone decides whether a plan is good enough."""
        if aim_db is not None:
            self.loss.aim_at(aim_db)

    def build(self, plan: Plan, part: ir.Model | None = None) -> Built:
        """The model, or a part of it, with float inputs and outputs whatever the plan says."""
        return build(self._prepared.path, part or self._model, replace(plan, quantized_io=False), self.quantizer)

    def judge(self, plan: Plan) -> Verdict:
        verdict = self.judge_rival(plan, math.inf)
        assert verdict is not None
        return verdict

    def judge_rival(self, plan: Plan, most_early_noise: float) -> Verdict | None:
        """None as soon as the first quarter of the samples shows more noise than that."""
        batches = self._batches_for(plan)
        expected = [one for batch in batches for one in batch.members]
        results, threads = zip(expected, self._run(plan, batches), strict=True), self.machine.threads
        pairs = list(islice(results, max(len(expected) // 4, _LEAST_EARLY_SAMPLES)))
        errors = list(map_threads(lambda pair: self.loss.errors(*pair), pairs, threads))
        if (early_noise := self.loss.worst(errors)) > most_early_noise:
            return None
        pairs += results
        errors += map_threads(lambda pair: self.loss.errors(*pair), pairs[len(errors) :], threads)
        noise = self.loss.worst(errors)
        lack, missed, is_likely, is_near = self.loss.aim_db - decibels(1, noise), None, False, False
        if lack <= 0:
            missed, is_likely = self._missed(pairs)
        else:
            missed = f"the aim of {self.loss.aim_db:.3g} dB"
            is_near = lack < _NEAR_DB and self.loss.is_default and self._missed(pairs)[1]
        worst, _ = max(zip(expected, errors, strict=True), key=lambda pair: self.loss.worst([pair[1]]))
        return Verdict(noise, missed, early_noise, is_likely, worst.sample.name, is_near)

    def noise_on(self, plan: Plan, sample: str) -> float:
        """On one sample, in the batch that it is judged in."""
        batch = next(one for one in self._batches_for(plan) if sample in (each.sample.name for each in one.members))
        results = zip(batch.members, self._run(plan, [batch]), strict=True)
        return self.loss.worst([self.loss.errors(*pair) for pair in results if pair[0].sample.name == sample])

    def _batches_for(self, plan: Plan) -> Sequence[Batch]:
        return self.batches if any(layer.form.shares_ranges for layer in plan.layers.values()) else self.singles

    def _missed(self, pairs: Sequence[tuple[Expected, Outputs]]) -> tuple[str | None, bool]:
        if self.given_aim is not None:
            return None, False
        found = self.objective.assess(
            map_threads(lambda pair: self.objective.observe(*pair), pairs, self.machine.threads)
        )
        if self._metric:
            metric, before = self._metric
            after = metric.score(
                Prediction.of(one.sample, outputs, partial(dict, one.outputs)) for one, outputs in pairs
            )
            if after is None:
                return f"{metric.name} is NaN or infinite", False
            asked = self.objective.thresholds
            # Half of the room is left for the gate's samples. Where the float model has none, nothing may be lost.
            if (after - before if asked.metric_lower_is_better else before - after) > max(
                metric_room(asked, before) / 2, 0
            ):
                return f"{metric.name}: {after:.4g}, against {before:.4g} in float", False
        return self.objective.unprovable(found, self._gate_samples)

    def written(self, plan: Plan) -> list[ir.Model]:
        """The graphs as they would be written."""
        return [build(self._prepared.path, self._prepared.model, plan, self.quantizer).model]

    def size(self, plan: Plan) -> int:
        """Of the written files, or a few bytes for each weight more."""
        packed = map(pack, self.written(plan))
        return sum(MARK_BYTES + len(one.graph) + sum(array.nbytes for array in one.weights.values()) for one in packed)

    def speedup(self, plan: Plan) -> float:
        """Timed as the gate will time it."""
        path, provider = self._prepared.path, self.machine.provider
        built = build(path, self._prepared.model, replace(plan, quantized_io=False), self.quantizer)
        size = self._serving.serve_batch
        samples = [in_batch(one.sample, self._batched_inputs, size) for one in self.expected[:_TIMED_SAMPLES]]
        runners = (Runner(source, path, provider) for source in (path, pack(built.model)))
        before, after = ([[GraphCall(runner, sample)] for sample in samples] for runner in runners)
        return time_models(before, after, self._serving, _TIMING_SECONDS).speedup

    def _usable_metric(self, request: Request) -> tuple[Metric, float] | None:
        """With the float model's score. A metric may need labels or files that only the gate's samples have."""
        if not request.options.metric:
            return None
        metric = Metric(request.options.metric)
        try:
            value = metric.score(Prediction.of(one.sample, one.outputs) for one in self.expected)
        except InputError as error:
            logger.info("The metric cannot steer the search: %s", error.cause)
            value = None
        if value is None:
            self.notes.append(f"{metric.name} gives no number on the calibration samples, so it only gates the result.")
        return None if value is None else (metric, value)

    def _run(self, plan: Plan, batches: Sequence[Batch]) -> Iterator[Outputs]:
        built = self.build(plan)
        self.quantizer.keep_only(built.weights.values())
        model, samples = built.model, [batch.sample for batch in batches]
        candidate = cache(partial(Candidate, model, self.machine.provider))
        held = replace(self._samples, names=[one.name for one in samples], read=samples.__getitem__)
        held = held.as_used(lambda sample: candidate()(feed_for(self._model, sample)))
        feeds = [feed_for(self._model, sample.as_used) for sample in held]
        if self._bytes > _HUGE_BYTES:
            layers = (node for node in model.graph if op_of(node) in ("Conv", "Gemm", "MatMul", "MatMulInteger"))
            cuts = [name_of(node.outputs[0]) for node in layers]
            results: Iterator[Outputs] = map(detached, run_stagewise(model, cuts, feeds, self.machine))
        else:
            results = map_job(candidate(), feeds, self.machine)
        return (part for batch, outputs in zip(batches, results, strict=True) for part in batch.split(outputs))

    def feed(self, batch: Batch) -> dict[str, Any]:
        return feed_for(self._model, batch.sample)
