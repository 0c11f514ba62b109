"""Quantizing each of a program's graphs on its recorded calls, by the stages that suit it."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from calib.compare.runner import Runner, detached
from calib.data.dataset import Dataset
from calib.decoding.interface import has_cache, is_cache
from calib.errors import InputError, suggest
from calib.families.program.calls import calls_of, in_rows
from calib.families.program.judged import qualified
from calib.families.program.prices import ProgramPlanner, Share
from calib.families.program.recording import Recording, read_feed
from calib.families.program.request import graph_request, reference_for
from calib.files import total_size
from calib.graph.files import load_model, weight_bytes
from calib.graph.walk import name_of, stored
from calib.language import plan as language_plan
from calib.language.rewrite import rewrite
from calib.objective.intervals import decibels
from calib.objective.options import CompareOptions
from calib.objective.thresholds import Thresholds
from calib.options import Options
from calib.plan.file import load_plan, save_plan
from calib.plan.model import Plan
from calib.plan.settings import matches
from calib.prepare.prepared import Prepared
from calib.progress import Progress
from calib.record import QuantizationRecord
from calib.rewrite.build import build
from calib.runtime.machine import Machine
from calib.runtime.session import pack
from calib.runtime.workers import map_threads
from calib.search.evaluator import Evaluator, Verdict
from calib.strategies.calibration import Calibration
from calib.strategies.float_model import FloatModel, check_quantizes
from calib.strategies.recorded import Matrices, honoured
from calib.strategies.samples import Samples
from calib.strategies.stagewise import layer_records

logger = logging.getLogger(__name__)
# With fewer calls than the search takes samples, each row of a call is a sample.
_ENOUGH_CALLS = 16
# Up to here, a few layers in another form make up for it.
_FAR_OFF_DB = 3.0
# At 8 bits, the rotation needs only each channel's size.
_ROTATED_CALLS = 16


@dataclass(frozen=True)
class QuantizedGraph:
    model: ir.Model
    record: QuantizationRecord
    has_external_data: bool
    save_plan: Callable[[Path], None]
    fidelity: float | None = None
    """In decibels, where it was measured."""

    def __post_init__(self) -> None:
        ir.external_data.load_to_model(self.model)  # its float weights may lie in a temporary folder


@dataclass(frozen=True)
class GraphQuantizer:
    recording: Recording
    options: Options
    thresholds: Thresholds
    compare_options: CompareOptions
    gated_files: int
    may_thin: bool
    machine: Machine
    progress: Progress

    @property
    def decodes(self) -> bool:
        """Whether the program has a decoder with a cache."""
        feeds = (read_feed(kept[0][1]) for graph in self.recording.called if (kept := self.recording.kept(graph)))
        return any(is_cache(name) for feed in feeds for name in feed)

    def follow(self, graph: str, plan: Path) -> QuantizedGraph:
        path, calls = self.recording.graphs.paths[graph], calls_of([self.recording], graph, by_file=False)
        if not calls:
            raise InputError(graph, "no call was recorded", "Feed it arrays.")
        if json.loads(plan.read_bytes()).get("format") == language_plan.FORMAT:
            matrices = Matrices.of(path, next(iter(calls)).feed)
            return _from_matrices(matrices, matrices.stored_plan(plan), 0)
        source, given = FloatModel(path), load_plan(plan)
        prepared = source.prepared_as(given.origin, plan)
        reference = reference_for(Runner(source.path, source.path, self.machine.provider), source.graph)
        samples = Samples(calls.spread(1), calls.subset([]), "evaluation", [])
        job = Calibration(prepared, reference, given.origin, self.options, samples, self.machine, 1, self.progress)
        return _from_plan(prepared, *job.follow(given, plan))

    def check_patterns(self) -> None:
        """Each graph sees only the rules that are for it, so none would miss one that names nothing."""
        unused = [*self.options.exclude, *(rule.match for rule in self.options.rules)]
        names = list(self.recording.graphs.paths)
        for graph in self.recording.called if unused else ():
            nodes = list(load_model(self.recording.graphs.paths[graph]).graph.all_nodes())
            unused = [one for one in unused if one not in self.recording.graphs.paths and not _local(one, graph, nodes)]
            names += (qualified(graph, name_of(node)) for node in nodes if unused)
        for pattern in unused:
            raise InputError(pattern, "no graph that ran has a layer of this name or op type", suggest(pattern, names))

    def quantize(self, graph: str, share: Share, most_bytes: int | None) -> QuantizedGraph:
        """It raises InputError for a graph that has to stay as it is."""
        if graph in self.options.exclude:
            raise InputError(graph, "it is excluded", "Exclude fewer graphs.")
        source, calls = FloatModel(self.recording.graphs.paths[graph]), calls_of([self.recording], graph, by_file=False)
        if not calls:
            raise InputError(graph, self.recording.unrecorded.get(graph, "no call was recorded"), "Feed it arrays.")
        job, notes = replace(self, options=_own_options(self.options, graph, source.graph)), []
        job = replace(job, progress=lambda stage, done, total: self.progress(f"{graph}: {stage}", done, total))
        job.progress("Preparing the model", 0, None)
        if has_cache(source.graph.graph):
            path = source.path
            del source
            try:
                return job._as_matrices(path, calls)
            except InputError as error:
                notes.append(f"{graph} was not quantized as a language model. {error.subject}: {error.cause}.")
                source = FloatModel(path)
        result = job._searched(graph, source, calls, share, most_bytes)
        return replace(result, record=replace(result.record, notes=(*notes, *result.record.notes)))

    def _searched(
        self, graph: str, source: FloatModel, calls: Dataset, share: Share, most_bytes: int | None
    ) -> QuantizedGraph:
        path, recordings = source.path, [self.recording]
        request = graph_request(graph, source.graph, recordings, self.thresholds, self.compare_options)
        request = request or graph_request(graph, source.graph, recordings, Thresholds(), self.compare_options)
        assert request is not None
        request = replace(request, thresholds=replace(request.thresholds, max_size=most_bytes))
        reference = reference_for(Runner(path, path, self.machine.provider), source.graph)
        if len(calls) < _ENOUGH_CALLS and (rows := in_rows(calls, reference)):
            calls, request = rows[0], replace(request, options=replace(request.options, batches=True))
        may_rotate = most_bytes is None and not reference.noise_names and _is_mostly_matrices(source.graph)
        prepared, origin = source.prepared_for(calls)
        total_size(source.files)
        del source
        gated = Dataset([""] * self.gated_files, lambda index: None)  # the search needs only their number
        samples = Samples(calls, gated, "evaluation", [], self.may_thin)
        job = Calibration(prepared, reference, origin, self.options, samples, self.machine, 1, self.progress)
        search = partial(job.search, request, partial(ProgramPlanner, share))
        try:
            plan, record = search(_Scout if may_rotate else Evaluator)
        except _FarOff as far_off:
            if rotated := self._rotated(path, calls, far_off.evaluator):
                return rotated
            plan, record = search(Evaluator)
        del job, reference, search
        check_quantizes(path, plan)
        return _from_plan(prepared, plan, record)

    def _as_matrices(self, path: Path, calls: Dataset) -> QuantizedGraph:
        honoured(self.options)
        feeds = [call.feed for call in calls]
        matrices = Matrices.of(path, feeds[0])
        return _from_matrices(matrices, matrices.plan(feeds, self.options, self.machine, self.progress), len(feeds))

    def _rotated(self, path: Path, calls: Dataset, evaluator: Evaluator) -> QuantizedGraph | None:
        """None unless it meets the search's aim, on the calls that the search judges by."""
        judged = {one.sample.name for one in evaluator.expected}
        others = calls.subset(index for index, name in enumerate(calls.names) if name not in judged)
        try:
            result = self._as_matrices(path, (others or calls).spread(_ROTATED_CALLS))
            runner = Runner(pack(result.model), path, self.machine.provider)
            outputs = map_threads(lambda one: detached(runner(one.sample)), evaluator.expected, self.machine.threads)
            fidelity = decibels(1, evaluator.loss.worst(list(map(evaluator.loss.errors, evaluator.expected, outputs))))
        except InputError as error:
            logger.info("Its products cannot be rotated: %s", error.cause)
            return None
        logger.info("Rotated, with a scale for each token: fidelity %.1f dB", fidelity)
        note = f"a few loud channels spoil 8 bits, so it was rotated, for a fidelity of {fidelity:.0f} dB."
        record = replace(result.record, notes=(note, *result.record.notes))
        return replace(result, record=record, fidelity=fidelity) if fidelity >= evaluator.loss.aim_db else None


class _FarOff(Exception):
    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator = evaluator


class _Scout(Evaluator):
    """It breaks the search off if the fastest plan is so noisy that many layers would have to give way."""

    _is_first = True

    def judge(self, plan: Plan) -> Verdict:
        verdict, is_first, self._is_first = super().judge(plan), self._is_first, False
        if is_first and verdict.db < self.loss.aim_db - _FAR_OFF_DB:
            raise _FarOff(self)
        return verdict


def _is_mostly_matrices(model: ir.Model) -> bool:
    """A first look, which spares a convolutional graph a second start of its search."""
    weights = (value for node in model.graph if node.op_type in ("MatMul", "Gemm") for value in node.inputs)
    return 2 * sum(tensor.nbytes for value in weights if (tensor := stored(value)) is not None) > weight_bytes(model)


def _from_plan(prepared: Prepared, plan: Plan, record: QuantizationRecord) -> QuantizedGraph:
    model = build(prepared.path, prepared.model, plan).model
    fidelity = next((one.fidelity_db for one in record.candidates if one.chosen), None)
    return QuantizedGraph(model, record, prepared.has_external_data, partial(save_plan, plan), fidelity)


def _from_matrices(matrices: Matrices, plan: language_plan.Plan, calls: int) -> QuantizedGraph:
    record = layer_records(plan, {one.name: one.nodes[0].op_type for one in matrices.prepared.matrices}, calls)
    model = rewrite(matrices.prepared, plan.weights)
    return QuantizedGraph(model, record, matrices.has_external_data, partial(language_plan.save_plan, plan))


def _local(pattern: str, graph: str, nodes: Sequence[ir.Node]) -> str | None:
    pattern = "*" if pattern == graph else pattern.removeprefix(qualified(graph, ""))
    return pattern if any(matches(pattern, node) for node in nodes) else None


def _own_options(options: Options, graph: str, model: ir.Model) -> Options:
    """The rules that name layers of this graph, with or without the graph's name before them."""
    local = partial(_local, graph=graph, nodes=list(model.graph.all_nodes()))
    rules = [replace(rule, match=match) for rule in options.rules if (match := local(rule.match))]
    return replace(options, rules=tuple(rules), exclude=tuple(filter(None, map(local, options.exclude))))


def joined_record(records: Mapping[str, QuantizationRecord], files: int, notes: Sequence[str]) -> QuantizationRecord:
    """The tensors' ranges for each batch are left out, since each graph has batches of its own."""
    each = records.items()
    failures = [f"{graph}: {record.failure}" for graph, record in each if record.failure]
    return QuantizationRecord(
        layers=tuple(replace(one, name=qualified(graph, one.name)) for graph, record in each for one in record.layers),
        tensors=(),
        calibration_samples=files,
        batch_count=sum(record.batch_count for _, record in each),
        batch_names={},
        outliers=tuple(dict.fromkeys(name for _, record in each for name in record.outliers)),
        method=", ".join(dict.fromkeys(record.method for _, record in each)),
        failure=" ".join(failures) or None,
        notes=(*notes, *(f"{graph}: {note}" for graph, record in each for note in record.notes)),
        profile=next((record.profile for _, record in each if record.profile), None),
    )
