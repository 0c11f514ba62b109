"""The usual search, on the encoder and the decoder joined into one graph."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import onnx_ir as ir

from calib.collect.statistics import Origin
from calib.compare.reference import Reference
from calib.compare.runner import Runner
from calib.compare.sequences import TIMED_SAMPLES, time_workload
from calib.data.dataset import Dataset, Sample
from calib.errors import InputError
from calib.families.encoder_decoder.gate import text_workload
from calib.families.encoder_decoder.generation import read_generation
from calib.families.encoder_decoder.joined import SCORES, ForcedTokens, Joined, force_tokens
from calib.families.encoder_decoder.loss import TextRequest
from calib.families.encoder_decoder.model import Seq2SeqModel
from calib.families.encoder_decoder.search import SystemEvaluator, SystemPlanner
from calib.families.encoder_decoder.system import System
from calib.folders.layout import part_of
from calib.job import Job
from calib.plan.model import Plan
from calib.plan.observed import ObservedTensors
from calib.plan.planner import Planner
from calib.plan.settings import Settings
from calib.prepare.prepared import Prepared
from calib.runtime.session import pack
from calib.runtime.workers import map_threads
from calib.search.evaluator import Evaluator
from calib.strategies.float_model import check_origin
from calib.strategies.searched import Searched
from calib.targets.table import TARGETS

# The others need static shapes, or have no integer form that follows each token's range.
_TARGETS = [name for name, target in TARGETS.items() if target.has_runtime_ops]


class JoinedSearch(Searched):
    def __init__(self, model: Seq2SeqModel, job: Job) -> None:
        options = job.options
        _check_target("--target", options.target)
        has_four_bits = "int4" in (options.weights, *(rule.weights for rule in options.rules))
        if options.standard_ops and has_four_bits and part_of(model.graphs.decoder).endswith("_merged"):
            cause = "the branches of a merged decoder can share 4-bit weights only in ONNX Runtime's own MatMulNBits"
            raise InputError("--standard-ops", cause, "Leave it out, or export with --no-post-process.")
        super().__init__(model.encoder, job, partial(TextRequest.for_text, job.thresholds))
        self._model, self._forced = model, Dataset([], lambda index: None)
        self._written: dict[bytes, ForcedTokens] = {}

    def prepared_for(self, samples: Dataset) -> tuple[Prepared, Origin]:
        self._rewriter, origin = self._model.prepared()
        return self._rewriter.joined.prepared, origin

    def prepared_as(self, origin: Origin, stored_in: Path) -> Prepared:
        prepared, own = self.prepared_for(self._forced)
        check_origin(origin, own, stored_in)
        return prepared

    def reopen(self, origin: Origin) -> Callable[[], Prepared]:
        model = self._model
        return lambda: model.prepared()[0].joined.prepared

    def reference(self, prepared: Prepared, samples: Dataset) -> Reference:
        """The float system writes all its texts now, so that it need not stay in memory."""
        self._forced = forced = self.as_fed(samples)
        for done, _ in enumerate(map_threads(forced.read, range(len(forced)), self.job.machine.threads), 1):
            self.job.progress("Running the float model", done, len(forced))
        self._system.close()
        return Reference(
            _Written(prepared.path, prepared.path, self.job.machine.provider, written=self._written), (), ()
        )

    def as_fed(self, samples: Dataset) -> Dataset:
        places = {name: place for place, name in enumerate(self._forced.names)}
        if places.keys() >= set(samples.names):
            return self._forced.subset(places[name] for name in samples.names)
        return teacher_forced(samples, self._system, self._rewriter.joined, self._written)

    def planner(self, settings: Settings, observed: ObservedTensors) -> Planner:
        return SystemPlanner(self._rewriter, settings, observed)

    def evaluator(self, samples: Dataset) -> Callable[..., Evaluator]:
        return partial(SystemEvaluator, self._rewriter, partial(self._speedup, samples))

    def check_plan(self, plan: Plan, path: Path) -> None:
        _check_target(path, plan.target)
        if plan.quantized_io or plan.integer_only:
            cause = "an encoder-decoder hands floats from graph to graph, and its attention needs them"
            raise InputError(path, cause, "Undo that change to the plan.")

    def build(self, prepared: Prepared, plan: Plan) -> Mapping[Path, ir.Model]:
        return self._rewriter.build(plan)

    @property
    def notes(self) -> list[str]:
        return self._rewriter.notes

    @cached_property
    def _system(self) -> System:
        return self._model.system(read_generation(self._model.folder, self.job.data_options), self.job.machine.provider)

    def _speedup(self, samples: Dataset, graphs: dict[Path, ir.Model]) -> float:
        system = partial(self._model.system, self._system.generation, self.job.machine.provider)
        candidate = system({path: pack(model) for path, model in graphs.items()})
        workload = text_workload(system(), candidate, list(samples.spread(TIMED_SAMPLES)))
        return time_workload(workload, self.job.compare_options).speedup


@dataclass
class _Written(Runner):
    """Stands in for the joined float model, whose scores the float system gave as it wrote each text."""

    written: Mapping[bytes, ForcedTokens] = field(default_factory=dict)

    def __call__(self, sample: Sample) -> dict[str, Any]:
        return {SCORES: self.written[sample.sha256()].scores[None]}


def teacher_forced(samples: Dataset, system: System, joined: Joined, texts: dict[bytes, ForcedTokens]) -> Dataset:
    """The samples as the joined model takes them. The float system writes each text once, and `texts` gets it."""

    @cache
    def forced(index: int) -> ForcedTokens | None:
        sample = samples.read(index)
        return force_tokens(system, sample) if sample else None

    def read(index: int) -> Sample | None:
        sample, written = samples.read(index), forced(index)
        if not (sample and written):
            return None
        texts[(fed := joined.sample(sample, written)).sha256()] = written
        return fed

    first = next((index for index in range(len(samples)) if forced(index)), None)
    if first is None or (sample := samples.read(first)) is None or (written := forced(first)) is None:
        raise InputError("--data", "no sample could be read", "Run without --skip-bad to see why.")
    joined.check(sample, written)
    return replace(samples, read=read, labelled=False)


def _check_target(subject: object, target: str) -> None:
    if target not in _TARGETS:
        raise InputError(
            subject, f"calib cannot write an encoder-decoder for {target}", f"Choose from {', '.join(_TARGETS)}."
        )
