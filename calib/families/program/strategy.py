"""One search for all of a program's graphs.

Each graph first gets the cheapest plan that meets its own aim, with time and bytes priced as shares of the program's.
All then move along one price of error: up to the speed that was asked for, or as far as accuracy is nearly free.
The program is run, and more is asked of the graphs whose errors its answers turn out to feel. Last, bits are taken
where they cost least, if the graphs are too large.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn
from weakref import WeakKeyDictionary

from calib.data.dataset import Dataset
from calib.errors import InputError, some_of
from calib.families.program.calibration import CalibrationPass
from calib.families.program.findings import qualified
from calib.families.program.gate import ProgramGate
from calib.families.program.plans import save_plans, unpack_plans
from calib.families.program.prices import Share, shares
from calib.families.program.quantizer import QuantizedGraph, RecordedGraph, check_names
from calib.families.program.recording import Recorder, Recording
from calib.families.program.search import fast_enough, small_enough
from calib.files import total_size
from calib.graph.files import load_model, model_files, save_model, weight_bytes
from calib.graph.held import held_bytes
from calib.job import Job
from calib.objective.intervals import decibels
from calib.plan.settings import check_for_target
from calib.plan.solver import Choices
from calib.record import CandidateRecord, QuantizationRecord
from calib.strategies.samples import Samples
from calib.strategies.strategy import Planned

logger = logging.getLogger(__name__)
# Rounds of asking for more accuracy. Each halves the error's amplitude, whatever it costs.
# After three, little is left that 8 bits can give.
_ROUNDS = 3

_BUDGETS: dict[str, Callable[[Path], int]] = {
    "max_memory": lambda path: held_bytes(load_model(path)),
    "max_size": lambda path: total_size(model_files(path)),
}


class ProgramStrategy:
    def __init__(self, job: Job, recorder: Recorder, gate: ProgramGate) -> None:
        check_for_target(job.options)
        self._job, self._recorder, self._gate = job, recorder, gate
        self._sources: dict[str, RecordedGraph] = {}
        self._graphs: dict[str, QuantizedGraph] = {}
        self._kept: dict[str, InputError] = {}
        """Why each of the others that ran stays as it is."""
        self._notes: list[str] = []
        self._trial_files = WeakKeyDictionary[QuantizedGraph, Path]()

    def search(self, samples: Samples) -> Planned:
        job, recording = self._job, self._record(samples)
        check_names(job.options, recording)
        parts = shares(recording, self._calibration.start_up)
        for name, share in parts.items():
            logger.info("%s has %.0f%% of the time and %.0f%% of the bytes", name, 100 * share.time, 100 * share.size)
            try:
                if name in job.options.exclude:
                    raise InputError(name, "it is excluded", "Exclude fewer graphs.")
                self._sources[name] = RecordedGraph(name, recording, job, share)
                self._graphs[name] = self._sources[name].quantized(samples)
            except InputError as error:
                self._kept[name] = error
        if not self._graphs:
            raise next(iter(self._kept.values()))
        speedup = job.thresholds.min_speedup
        if job.options.aim is None and (speedup is None or not self._reach(speedup)):
            self._polish()
            if recording is not self._gate.first:
                self._refine()
        self._fit()
        return self._joined(samples)

    def follow(self, plan: Path, samples: Samples | None) -> Planned:
        assert samples is not None
        plans, recording = (
            unpack_plans(plan, self._recorder.work_folder.new_folder()),
            self._record(samples),
        )
        for name, (own, has_float16) in plans.items():
            try:
                if name not in recording.called:
                    raise InputError(name, "the program did not run such a graph", "Make the plan again.")
                graph = RecordedGraph(name, recording, self._job, Share(1, 1, 1))
                self._graphs[name] = graph.planned_as(own, has_float16=has_float16)
            except InputError as error:
                raise InputError(plan, f"for {name}, {error.cause}", error.fix) from error
        unnamed = (name for name in recording.called if name not in plans)
        self._kept = {name: InputError(name, "the plan does not name it", "") for name in unnamed}
        return self._joined(samples)

    def from_statistics(self, path: Path) -> NoReturn:
        raise InputError("quantize", "a program's graphs are quantized while it runs", "Use `calib run`.")

    def collect(self, samples: Dataset, output: Path, shard: tuple[int, int]) -> NoReturn:
        raise InputError("collect", "a program's graphs are quantized while it runs", "Use `calib run`.")

    def _record(self, samples: Samples) -> Recording:
        self._calibration = CalibrationPass(self._recorder, self._job, samples, self._gate.first)
        self._gate.calibrated = [self._calibration.recording]
        return self._calibration.recording

    def _fit(self) -> None:
        """Shrink to --max-memory, and then to --max-size. The graphs that cannot be moved take their part first."""
        for limit, bytes_of in _BUDGETS.items():
            if (most := getattr(self._job.thresholds, limit)) is not None:
                paths = {name: self._recorder.graphs.paths[name] for name in self._kept} | self._written(self._graphs)
                sizes = {name: bytes_of(path) for name, path in paths.items()}
                free = {n: (g.search, g.choices, sizes[n]) for n, g in self._graphs.items() if g.search and g.choices}
                if free and sum(sizes.values()) > most:
                    room = most - sum(size for name, size in sizes.items() if name not in free)
                    self._graphs = self._moved(self._graphs, small_enough(free, limit, room))

    def _reach(self, speedup: float) -> bool:
        """Move to the most accurate plans with which the program is timed at this speed, if there are any."""
        searches = {name: graph.search for name, graph in self._graphs.items() if graph.search and graph.choices}

        def timed(choices: Mapping[str, Choices]) -> float:
            return self._calibration.speedup(self._written(self._moved(self._graphs, choices)))

        if found := searches and fast_enough(searches, speedup, timed):
            self._graphs = self._moved(self._graphs, found)
        return bool(found)

    def _polish(self) -> None:
        """The noisiest graph goes first, since what it gains makes the others' errors count for more."""
        for name in sorted(self._graphs, key=lambda name: -self._graphs[name].error):
            graph = self._graphs[name]
            if graph.search and graph.choices:
                others = sum(one.error for one in self._graphs.values() if one is not graph)
                choices = graph.search.polish(graph.choices, others * graph.search.allowed_noise)
                self._graphs = self._moved(self._graphs, {name: choices})

    def _refine(self) -> None:
        """Run the program, and ask more of the graphs that make its answers miss a limit.

        A graph's own outputs do not show what the program makes of their errors, or how these build up.
        """
        graphs = self._graphs
        if not any(graph.search for graph in graphs.values()) or not self._misses(graphs):
            return
        alone = [name for name, graph in graphs.items() if len(graphs) == 1 or self._misses({name: graph})]
        for cheaply in (True, *[False] * _ROUNDS):
            suspects = ((name, graph) for name, graph in graphs.items() if name in alone or not alone)
            found = {
                n: g.search.more_accurate(g.choices, cheaply=cheaply) for n, g in suspects if g.search and g.choices
            }
            closer = {name: choices for name, choices in found.items() if choices}
            if closer and not self._misses(graphs := self._moved(graphs, closer)):
                changed = [name for name in graphs if graphs[name] is not self._graphs[name]]
                self._notes.append(f"The program's answers needed a more accurate plan for {', '.join(changed)}.")
                self._graphs = graphs
                return
        if alone:
            self._notes.append(f"On calibration files, the answers miss a limit with only {alone[0]} quantized.")

    def _moved(self, graphs: Mapping[str, QuantizedGraph], choices: Mapping[str, Choices]) -> dict[str, QuantizedGraph]:
        new = {
            name: self._sources[name].with_choices(own) for name, own in choices.items() if own != graphs[name].choices
        }
        return {**graphs, **new}

    def _misses(self, graphs: Mapping[str, QuantizedGraph]) -> bool:
        missed = self._calibration.missed(self._written(graphs))
        shown = "; ".join(f"{check.name}: {check.detail}" for check in missed) or "nothing"
        logger.info("With %s quantized, the answers miss %s", ", ".join(graphs), shown)
        return bool(missed)

    def _written(self, graphs: Mapping[str, QuantizedGraph]) -> dict[str, Path]:
        for graph in (graph for graph in graphs.values() if graph not in self._trial_files):
            self._trial_files[graph] = self._recorder.work_folder.new_folder() / "trial.onnx"
            save_model(graph.model, self._trial_files[graph], external=False)
        return {name: self._trial_files[graph] for name, graph in graphs.items()}

    def _joined(self, samples: Samples) -> Planned:
        each, paths = {name: graph.planned for name, graph in self._graphs.items()}, self._recorder.graphs.paths
        idle = [name for name in paths if name not in each and name not in self._kept]
        notes = [
            *self._notes,
            *[f"Copied in float, since calibration never ran them: {some_of(idle, 10)}."] * bool(idle),
        ]
        notes += [f"{name} was copied as it is: {error.cause.rstrip('.')}." for name, error in self._kept.items()]
        if (threads := self._job.options.serve_threads) > 1:
            notes.append(f"The plans are made for {threads} threads, and the program is timed on those that it picks.")
        records = {name: one.record for name, one in each.items() if one.record}
        record = replace(_joined_record(records, len(samples.calibration), notes), candidates=self._chosen(records))
        in_float16 = [name for name, graph in self._graphs.items() if graph.has_float16]
        return Planned(
            lambda: {path: model for one in each.values() for path, model in one.build().items()},
            partial(save_plans, {name: one.save for name, one in each.items()}, in_float16),
            {qualified(name, layer): plan for name, one in each.items() for layer, plan in one.layers.items()},
            record=record,
            gated=samples.gated,
            with_fixed_ranges=next(iter(each.values())).with_fixed_ranges,  # only a single graph has encodings
        )

    def _chosen(self, records: Mapping[str, QuantizationRecord]) -> tuple[CandidateRecord, ...]:
        """For advice on --aim, which each graph has to meet."""
        if not (searched := [(graph, graph.search) for graph in self._graphs.values() if graph.search]):
            return ()
        forms = Counter(layer.form for record in records.values() for layer in record.layers)
        time = 1 - sum(search.saving(graph.choices or search.trials.planner.fastest) for graph, search in searched)
        size = sum(weight_bytes(graph.model) for graph in self._graphs.values())
        noisiest, search = max(searched, key=lambda pair: pair[0].noise)
        fidelity = decibels(1, noisiest.noise)
        return (CandidateRecord(fidelity, time, size, dict(forms.most_common()), search.trials.method, chosen=True),)


def _joined_record(records: Mapping[str, QuantizationRecord], files: int, notes: Iterable[str]) -> QuantizationRecord:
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
