"""The strategy for a model that can be hooked whole, and run again for each candidate plan."""

import hashlib
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import onnx_ir as ir
from threadpoolctl import threadpool_limits

from calib.collect.batches import digest
from calib.collect.collector import gather, warm_up
from calib.collect.file import load_statistics, load_with_header, save_checkpoint, save_statistics
from calib.collect.statistics import Origin, Statistics
from calib.collect.summary import Summary, summarize
from calib.collect.validation import check_fits
from calib.compare.reference import Reference
from calib.compare.runner import Runner, is_huge
from calib.data.dataset import Dataset
from calib.encode.quantizer import WeightQuantizer
from calib.errors import InputError
from calib.files import check_outputs, is_plain_file, not_ours
from calib.graph.topology import Topology
from calib.job import Job, because
from calib.objective.resolve import Request
from calib.plan.file import load_plan, save_plan
from calib.plan.model import Plan
from calib.plan.observed import ObservedTensors
from calib.plan.planner import Planner
from calib.plan.settings import Settings, check_for_target
from calib.plan.validation import check_plan
from calib.prepare.prepared import Prepared
from calib.record import QuantizationRecord
from calib.rewrite.build import build
from calib.search.evaluator import Evaluator
from calib.search.search import Found, Search
from calib.search.trials import Trials
from calib.strategies.calibration import Calibration
from calib.strategies.float_model import FloatModel, check_has_layers, check_quantizes
from calib.strategies.samples import Samples
from calib.strategies.strategy import Planned, SavePlan

_RECHECKED_BATCHES = 4


class Searched:
    """As it stands it serves one graph. A family of several overrides the methods that follow `collect`."""

    def __init__(self, source: FloatModel, job: Job, request: Callable[[], Request]) -> None:
        """`request` tells what accuracy means for this model. Only a search asks."""
        check_for_target(job.options)
        self.source, self.job, self._request = source, job, request

    def search(self, samples: Samples) -> Planned:
        warm_up(self.job.machine)
        request = self._request()
        prepared, origin = self.prepared_for(samples.calibration)
        calibration = self._calibration(prepared, origin, samples)
        candidates: list[SavePlan] = []

        def choose(trials: Trials) -> Found:
            found, reopen = self.choose(trials), cache(self.reopen(origin))
            quantizer = trials.evaluator.quantizer
            quantizer.keep_only(())
            candidates.extend(partial(_save_rounded, reopen, one, quantizer) for one in found.plans)
            return found

        plan, record = calibration.search(request, self.planner, self.evaluator(samples.calibration), choose)
        planned = self._planned(prepared, plan, record=record, gated=calibration.samples.gated)
        return replace(planned, candidates=candidates)

    def follow(self, plan: Path, samples: Samples | None) -> Planned:
        given = load_plan(plan)
        prepared = self.prepared_as(given.origin, plan)
        self.check_plan(given, plan)
        if samples is None:
            check_plan(plan, given, Topology(prepared.model))
            return self._planned(prepared, given)
        calibration = self._calibration(prepared, given.origin, samples)
        return self._planned(
            prepared, given, record=calibration.follow(given, plan)[1], gated=calibration.samples.gated
        )

    def from_statistics(self, path: Path) -> Planned:
        cause = "these statistics do not tell which layers can spare bits"
        fix = "Leave it out, or use `calib run`, which fits any model to a size."
        self.job.refuse(because(cause, "max_size", "max_memory", fix=fix))
        collected = load_statistics(path)
        prepared = self.prepared_as(collected.origin, path)
        topology = Topology(prepared.model)
        check_fits(path, collected, topology)
        planner = self.planner(Settings(topology, self.job.options), ObservedTensors(topology, collected))
        plan = planner.from_statistics()
        return self._planned(
            prepared, plan, *summarize(collected).warnings, *planner.notes, *planner.settings.server.named
        )

    def collect(self, samples: Dataset, output: Path, shard: tuple[int, int]) -> Summary:
        """A long pass keeps OUTPUT.checkpoint up to date."""
        job, checkpoint = self.job, Path(f"{output}.checkpoint")
        check_outputs([checkpoint], [*self.source.files, *job.inputs])
        if os.path.lexists(checkpoint) and not _is_checkpoint(checkpoint):
            raise not_ours([checkpoint])
        warm_up(job.machine)
        prepared, origin = self.prepared_for(samples)
        self.source.unload()
        topology, samples = Topology(prepared.model), self.as_fed(samples)
        check_has_layers(prepared.path, topology)
        facts = {"samples": _names_digest(samples), "batch_size": job.batch_size, "shard": list(shard)}
        statistics = gather(
            topology,
            origin,
            samples,
            job.machine,
            batch_size=job.batch_size,
            shard=shard,
            earlier=_resumed(checkpoint, origin, facts, samples) if job.resume and checkpoint.exists() else None,
            checkpoint=lambda so_far: save_checkpoint(so_far, checkpoint, facts),
            progress=job.progress,
        )
        save_statistics(statistics, output)
        checkpoint.unlink(missing_ok=True)
        return summarize(statistics)

    def prepared_for(self, samples: Dataset) -> tuple[Prepared, Origin]:
        return self.source.prepared_for(samples)

    def prepared_as(self, origin: Origin, stored_in: Path) -> Prepared:
        return self.source.prepared_as(origin, stored_in)

    def reopen(self, origin: Origin) -> Callable[[], Prepared]:
        """What prepares the model anew from its files, once this strategy and its weights are gone."""
        return partial(self.source.prepared_as, origin, self.source.path)

    def choose(self, trials: Trials) -> Found:
        return Search(trials).run()

    def reference(self, prepared: Prepared, samples: Dataset) -> Reference:
        """The float model that candidates are held against, on these samples."""
        path, is_frugal = self.source.path, is_huge(self.source.files)
        runner = Runner(path, path, self.job.machine.provider, frugal=is_frugal)
        return Reference.of(runner, self.source.graph)

    def as_fed(self, samples: Dataset) -> Dataset:
        """From samples as the gate takes them, to samples as the prepared model does."""
        return samples

    def planner(self, settings: Settings, observed: ObservedTensors) -> Planner:
        return Planner(settings, observed)

    def evaluator(self, samples: Dataset) -> Callable[..., Evaluator]:
        return Evaluator

    def check_plan(self, plan: Plan, path: Path) -> None:
        """For a plan that someone may have edited."""

    def build(self, prepared: Prepared, plan: Plan) -> Mapping[Path, ir.Model]:
        return {prepared.path: build(prepared.path, prepared.model, plan).model}

    @property
    def notes(self) -> list[str]:
        return []

    def _calibration(self, prepared: Prepared, origin: Origin, samples: Samples) -> Calibration:
        job, reference = self.job, self.reference(prepared, samples.calibration)
        self.source.unload()
        samples = replace(samples, as_fed=self.as_fed)
        return Calibration(prepared, reference, origin, job.options, samples, job.machine, job.batch_size, job.progress)

    def _planned(
        self,
        prepared: Prepared,
        plan: Plan,
        *notes: str,
        record: QuantizationRecord | None = None,
        gated: Dataset | None = None,
    ) -> Planned:
        check_quantizes(prepared.path, plan)
        self.source.unload()
        return Planned(
            partial(self.build, prepared, plan),
            partial(save_plan, plan),
            plan.layers,
            (*notes, *self.notes, *plan.rules.warnings),
            record and replace(record, notes=(*record.notes, *self.notes)),
            gated,
            partial(_with_fixed_ranges, prepared, plan),
        )


def _save_rounded(reopen: Callable[[], Prepared], plan: Plan, quantizer: WeightQuantizer, path: Path) -> None:
    """The same Hessians give the rounding that the search ran."""
    prepared = reopen()
    with threadpool_limits(1):
        built = build(prepared.path, prepared.model, plan, quantizer)
    quantizer.keep_only(built.weights.values())
    save_plan(replace(plan, roundings=built.roundings), path)


def _with_fixed_ranges(prepared: Prepared, plan: Plan) -> ir.Model:
    if any(layer.form.finds_ranges for layer in plan.layers.values()):
        cause = "the plan finds some ranges at run time, and encodings hold only fixed ones"
        raise InputError("--export-encodings", cause, "Add --target qnn, or --activations static.")
    if any(layer.weight_format.is_expanded for layer in plan.layers.values()):
        cause = "some weights are expanded at load, which encodings cannot describe"
        raise InputError("--export-encodings", cause, "Add --target qnn, or leave out --max-size and --weights.")
    return build(prepared.path, prepared.model, replace(plan, quantized_io=False, float_type=Plan.float_type)).model


def _is_checkpoint(path: Path) -> bool:
    with suppress(InputError):
        return is_plain_file(path) and "job" in load_with_header(path)[1]
    return False


def _names_digest(samples: Dataset) -> str:
    return hashlib.sha256(ascii(list(samples.names)).encode()).hexdigest()


def _resumed(path: Path, origin: Origin, job: dict[str, object], samples: Dataset) -> Statistics:
    statistics, header = load_with_header(path)
    batches = statistics.batches[:: max(1, len(statistics.batches) // _RECHECKED_BATCHES)]
    if not statistics.origin.same_graph(origin):
        cause = "it is from another model"
    elif header.get("job") != job:
        cause = "it is from other samples, another shard or another batch size"
    elif any(
        (found := samples.read(batch.position)) is None or digest(found.feed) != batch.digests[0] for batch in batches
    ):
        cause = "the samples, or how they are read, have changed since"
    else:
        return statistics
    raise InputError(path, cause, "Repeat the interrupted command exactly, or leave --resume out to start again.")
