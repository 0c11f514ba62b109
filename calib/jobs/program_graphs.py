"""Quantizing each of a program's graphs on its recorded calls, by the stages that suit it."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import onnx_ir as ir
from threadpoolctl import threadpool_limits

from calib.compare.runner import Runner
from calib.data.dataset import Dataset
from calib.errors import InputError, suggest
from calib.files import sha256, total_size
from calib.folders.layout import Layout, ModelFolder
from calib.graph.files import load_model
from calib.graph.walk import name_of
from calib.jobs.calibration import Calibration
from calib.jobs.float_model import FloatModel
from calib.jobs.language import layer_records
from calib.jobs.output import check_quantizes
from calib.jobs.samples import Samples
from calib.language import plan as language_plan
from calib.language import planner as language
from calib.language.encode import worth_rotating
from calib.language.interface import has_cache, is_cache
from calib.language.moments import recorded_moments
from calib.language.prepared import PreparedDecoder, checked, prepare_decoder
from calib.language.recipe import check_honoured
from calib.language.rewrite import rewrite
from calib.language.statistics import Source, keep_moments
from calib.objective.clues import config_folder, read_config
from calib.objective.options import CompareOptions
from calib.objective.thresholds import Thresholds
from calib.options import Options
from calib.plan.file import load_plan, save_plan
from calib.plan.model import Plan
from calib.plan.settings import matches
from calib.prepare.prepared import Prepared
from calib.programs.calls import calls_of, in_rows
from calib.programs.judged import qualified
from calib.programs.prices import ProgramPlanner, Share
from calib.programs.recording import Recording, read_feed
from calib.programs.request import graph_request, reference_for
from calib.progress import Progress
from calib.record import QuantizationRecord
from calib.rewrite.build import build
from calib.runtime.machine import Machine
from calib.runtime.memory import release_memory
from calib.scratch import Scratch

logger = logging.getLogger(__name__)
# With fewer calls than the search takes samples, each row of a call is a sample.
_ENOUGH_CALLS = 16


@dataclass(frozen=True)
class QuantizedGraph:
    model: ir.Model
    record: QuantizationRecord
    has_external_data: bool
    save_plan: Callable[[Path], None]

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
        source = FloatModel(self.recording.graphs.paths[graph])
        if json.loads(plan.read_bytes()).get("format") == language_plan.FORMAT:
            identity, decoder = Source(source.path.name, sha256(source.files)), _prepared_decoder(source)
            return _from_decoder(source, decoder, language_plan.load_plan(plan, identity, decoder.matrices), 0)
        given = load_plan(plan)
        prepared, calls = source.prepared_as(given.origin, plan), calls_of([self.recording], graph, by_file=False)
        if not calls:
            raise InputError(graph, "no call was recorded", "Feed it arrays.")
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
            try:
                return job._decoder(source, calls)
            except InputError as error:
                notes.append(f"{graph} was not quantized as a language model. {error.subject}: {error.cause}.")
                source = FloatModel(source.path)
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
        prepared, origin = source.prepared_for(calls)
        size = total_size(source.files)
        del source
        release_memory(size)
        gated = Dataset([""] * self.gated_files, lambda index: None)  # the search needs only their number
        samples = Samples(calls, gated, "evaluation", [], self.may_thin)
        job = Calibration(prepared, reference, origin, self.options, samples, self.machine, 1, self.progress)
        plan, record = job.search(request, partial(ProgramPlanner, share))
        del job, reference
        release_memory(size)
        check_quantizes(path, plan)
        return _from_plan(prepared, plan, record)

    def _decoder(self, source: FloatModel, calls: Dataset) -> QuantizedGraph:
        options, path, threads = replace(self.options, cache=None, aim=None), source.path, self.machine.threads
        check_honoured(options)
        decoder = _prepared_decoder(source)
        planner = language.Planner(decoder.matrices, options, None, lambda weights: 0)
        feeds = [call.feed for call in calls]
        tokens = sum(
            feed[decoder.interface.tokens].shape[0] * feed[decoder.interface.tokens].shape[1] for feed in feeds
        )
        with Scratch() as scratch, threadpool_limits(1):
            moments = keep_moments(recorded_moments(decoder, feeds, self.machine, self.progress), tokens, scratch)
            evidence = language.Evidence(
                moments, worth_rotating(planner.blocked, moments, threads, self.progress), None
            )
            plan = planner.plan(Source(path.name, sha256(source.files)), evidence, threads, self.progress)
        return _from_decoder(source, decoder, plan, len(calls))


def _from_plan(prepared: Prepared, plan: Plan, record: QuantizationRecord) -> QuantizedGraph:
    model = build(prepared.path, prepared.model, plan).model
    return QuantizedGraph(model, record, prepared.has_external_data, partial(save_plan, plan))


def _prepared_decoder(source: FloatModel) -> PreparedDecoder:
    """It takes the loaded graph from `source`, to save memory."""
    folder = ModelFolder(source.path.parent, Layout.OPTIMUM, {}, read_config(config_folder(source.path)), {})
    decoder = prepare_decoder(folder, source.path, source.graph, is_recorded=True)
    del source.graph
    return checked(decoder)


def _from_decoder(source: FloatModel, decoder: PreparedDecoder, plan: language_plan.Plan, calls: int) -> QuantizedGraph:
    record = layer_records(plan, {matrix.name: matrix.nodes[0].op_type for matrix in decoder.matrices}, calls)
    model = rewrite(decoder, plan.weights)
    return QuantizedGraph(model, record, len(source.files) > 1, partial(language_plan.save_plan, plan))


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
