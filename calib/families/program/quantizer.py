"""One of a program's graphs, quantized on its recorded calls by the stages that suit it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import onnx_ir as ir
from threadpoolctl import threadpool_limits

from calib.compare.reference import Reference
from calib.compare.runner import Runner
from calib.data.dataset import Dataset
from calib.decoding.interface import has_cache
from calib.errors import InputError, suggest
from calib.families.program.calls import calls_of, in_rows
from calib.families.program.findings import qualified
from calib.families.program.float16 import store_in_float16
from calib.families.program.prices import ProgramPlanner, Share
from calib.families.program.recording import Recording
from calib.families.program.request import graph_request, reference_for
from calib.families.program.search import GraphSearch
from calib.graph.files import load_model
from calib.graph.walk import name_of
from calib.job import Job, because
from calib.objective.resolve import Request
from calib.objective.thresholds import Thresholds
from calib.options import Options
from calib.plan.account import account
from calib.plan.matrix_plan import is_matrix_plan
from calib.plan.observed import ObservedTensors
from calib.plan.planner import Planner
from calib.plan.settings import Settings, matches
from calib.plan.solver import Choices
from calib.prepare.prepared import Prepared
from calib.search.search import Found
from calib.search.trials import Trials
from calib.strategies.float_model import FloatModel
from calib.strategies.recorded import as_decoder, follow_matrix_plan
from calib.strategies.samples import Samples
from calib.strategies.searched import Searched
from calib.strategies.strategy import Planned

# With fewer calls than the search takes samples, each row of a call is a sample.
_ENOUGH_CALLS = 16


@dataclass(frozen=True, eq=False)
class QuantizedGraph:
    planned: Planned
    """Its model is built once, for the program's trials and for the output."""
    search: GraphSearch | None = None
    """None for a decoder, a given plan or --effort fast."""
    choices: Choices | None = None
    has_float16: bool = False
    """Whether the weights that its plan passes over are stored so."""

    @property
    def noise(self) -> float:
        return self.search.trials.judge(self.choices).noise if self.search and self.choices else 0.0

    @property
    def error(self) -> float:
        return self.noise / self.search.allowed_noise if self.search else 0.0

    @property
    def model(self) -> ir.Model:
        (only,) = self.planned.build().values()
        return only


class RecordedGraph(Searched):
    """It keeps its trials, so that the program's search can ask for other choices."""

    def __init__(self, graph: str, recording: Recording, job: Job, share: Share) -> None:
        """It raises InputError, here or in `quantized`, for a graph that has to stay as it is."""
        self._name, self._recording, self._share = graph, recording, share
        self._calls = calls_of([recording], graph, by_file=False)
        if not self._calls:
            raise InputError(graph, recording.unrecorded.get(graph, "no call was recorded"), "Feed it arrays.")
        source = FloatModel(recording.graphs.paths[graph], job.machine.threads)

        def progress(stage: str, done: int, total: int | None) -> None:
            job.progress(f"{graph}: {stage}", done, total)

        own = replace(job, options=_own_options(job.options, graph, source.graph), progress=progress)
        super().__init__(source, own, self._own_request)
        asked = job.thresholds.max_size, job.thresholds.max_memory
        size, memory = (most and int(most * share.size) for most in asked)
        self._limits = Thresholds(max_size=size, max_memory=memory)
        """Its share of these, for where it is quantized as a language model and cannot be moved later."""
        self._notes: list[str] = []
        self._has_rows = False
        self._search: GraphSearch | None = None
        self._choices: Choices | None = None

    def quantized(self, files: Samples) -> QuantizedGraph:
        """As cheaply as this graph's own aim allows."""
        self.job.progress("Preparing the model", 0, None)
        if has_cache(self.source.graph.graph):
            try:
                return QuantizedGraph(_built_once(self._as_decoder()))
            except InputError as error:
                self._notes.append(f"it was not quantized as a language model. {error.subject}: {error.cause}.")
        if len(self._calls) < _ENOUGH_CALLS and (rows := in_rows(self._calls, self._reference())):
            self._calls, self._has_rows = rows[0], True
        gated = Dataset([""] * files.provable_on, lambda index: None)  # the search needs only their number
        planned = self.search(Samples(self._calls, gated, "evaluation", [], files.may_thin))
        self._record = planned.record
        return self._result(planned, self._choices)

    def planned_as(self, plan: Path, *, has_float16: bool) -> QuantizedGraph:
        if is_matrix_plan(plan):
            planned = follow_matrix_plan(self.source, plan)
            return QuantizedGraph(_built_once(planned, has_float16=has_float16), has_float16=has_float16)
        samples = Samples(self._calls.spread(1), self._calls.subset([]), "evaluation", [])
        return self._result(self.follow(plan, samples), None)

    def with_choices(self, choices: Choices) -> QuantizedGraph:
        """After `quantized`, if that made a search."""
        assert self._search and self._record
        trials = self._search.trials
        with threadpool_limits(1):
            trials.judge(choices)
            plan = trials.finished(choices)
        record = replace(self._record, layers=account(trials.planner.observed, plan, None, []).layers)
        return self._result(self._planned(self._prepared, plan, record=record), choices)

    def _result(self, planned: Planned, choices: Choices | None) -> QuantizedGraph:
        if self._search is None or choices is None:
            return QuantizedGraph(_built_once(planned))
        return QuantizedGraph(_built_once(planned), self._search, choices)

    @property
    def notes(self) -> list[str]:
        return self._notes

    def _own_request(self) -> Request:
        job = self.job
        request = partial(graph_request, self._name, self.source.graph, [self._recording], options=job.compare_options)
        found = request(job.thresholds) or request(Thresholds())
        assert found is not None
        return replace(found, options=replace(found.options, batches=self._has_rows))

    def reference(self, prepared: Prepared, samples: Dataset) -> Reference:
        self._prepared = prepared
        return self._reference()

    def _reference(self) -> Reference:
        path = self.source.path
        return reference_for(Runner(path, path, self.job.machine.provider), self.source.graph)

    def planner(self, settings: Settings, observed: ObservedTensors) -> Planner:
        return ProgramPlanner(self._share, settings, observed)

    def choose(self, trials: Trials) -> Found:
        self._search = GraphSearch(trials, self._share)
        found = self._search.run()
        self._choices = found.choices
        return found

    def _as_decoder(self) -> Planned:
        self.job.refuse(because("each token gets its range at run time", "export_encodings"))
        own = self.job
        job = Job(options=own.options, thresholds=self._limits, machine=own.machine, progress=own.progress)
        return as_decoder(self.source, job).search(Samples(self._calls, self._calls.subset([]), "evaluation", []))


def _built_once(planned: Planned, *, has_float16: bool = False) -> Planned:
    def build() -> dict[Path, ir.Model]:
        return {path: store_in_float16(model) if has_float16 else model for path, model in planned.build().items()}

    return replace(planned, build=cache(build))


def check_names(options: Options, recording: Recording) -> None:
    """Each graph sees only the settings that are for it, so none would miss one that names nothing."""
    paths, patterns = recording.graphs.paths, [*options.exclude, *(rule.match for rule in options.rules)]
    patterns, ranges = [pattern for pattern in patterns if pattern not in paths], dict(options.ranges)
    names = list(paths)
    for graph in recording.called if patterns or ranges else ():
        nodes = list(load_model(paths[graph]).graph.all_nodes())
        patterns = [pattern for pattern in patterns if not _own_pattern(pattern, graph, nodes)]
        ranges = {name: span for name, span in ranges.items() if not _own_ranges({name: span}, graph, nodes)}
        names += (qualified(graph, name) for name in (*map(name_of, nodes), *_tensors(nodes)))
    for name in (*patterns, *ranges):
        kind = "layer of this name or op type" if name in patterns else "tensor of this name"
        raise InputError(name, f"no graph that ran has a {kind}", suggest(name, names))


def _own_options(options: Options, graph: str, model: ir.Model) -> Options:
    """The settings that name layers or tensors of this graph, with or without the graph's name before them."""
    nodes = list(model.graph.all_nodes())
    own = partial(_own_pattern, graph=graph, nodes=nodes)
    rules = tuple(replace(rule, match=match) for rule in options.rules if (match := own(rule.match)))
    exclude = tuple(filter(None, map(own, options.exclude)))
    return replace(options, rules=rules, exclude=exclude, ranges=_own_ranges(options.ranges, graph, nodes))


def _own_pattern(pattern: str, graph: str, nodes: Sequence[ir.Node]) -> str | None:
    pattern = "*" if pattern == graph else pattern.removeprefix(qualified(graph, ""))
    return pattern if any(matches(pattern, node) for node in nodes) else None


def _own_ranges(ranges: Mapping[str, Any], graph: str, nodes: Sequence[ir.Node]) -> dict[str, Any]:
    tensors = _tensors(nodes) if ranges else ()
    return {own: span for name, span in ranges.items() if (own := name.removeprefix(qualified(graph, ""))) in tensors}


def _tensors(nodes: Iterable[ir.Node]) -> Collection[str]:
    return {name_of(value) for node in nodes for value in (*node.inputs, *node.outputs) if value is not None}
