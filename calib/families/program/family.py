"""How a program is recognized, fed and quantized."""

from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import ClassVar

from calib.collect.collector import warm_up
from calib.collect.summary import Summary
from calib.data.dataset import Dataset
from calib.data.open import DataSource
from calib.errors import InputError
from calib.families.family import Family, Measured, Source
from calib.families.program.files import open_files, path_of
from calib.families.program.gate import PROGRAM, ProgramGate
from calib.families.program.graphs import ProgramGraphs
from calib.families.program.output import TwinFolder
from calib.families.program.plans import save_plans, unpack_plans
from calib.families.program.process import Workplace
from calib.families.program.program import open_program
from calib.families.program.quantizer import GraphQuantizer, joined_record
from calib.families.program.recording import Recorder, Recording
from calib.families.program.replacement import Replacement, add_files_read
from calib.families.program.search import Found, ProgramSearch
from calib.job import Job, Refusals, because, given_paths, plan_files
from calib.options import DEFAULT_LIMIT
from calib.output.destination import Destination, QuantizedModel
from calib.output.file import FileDestination
from calib.output.folder import ONE_GRAPH
from calib.overview.model import Overview
from calib.plan.settings import check_for_target
from calib.record import QuantizationRecord
from calib.report.advice import with_advice
from calib.report.report import NextStep, Report
from calib.report.trades import aim_flags
from calib.report.wording import some_of
from calib.strategies.float_model import FloatModel
from calib.strategies.samples import Samples, hold_back
from calib.strategies.strategy import Planned, Strategy

# Half the error's amplitude.
_MORE_DB = 6.0


class ProgramFamily(Family):
    refusals: ClassVar[Refusals] = {
        **ONE_GRAPH,
        **because("the program feeds its graphs and reads them as floats", "io"),
        **because("the program opens its graphs by their present names", "file_names"),
        **because("a program makes its own batches", "batch_size", "serve_batch", "batches"),
        **because("each of its graphs has tensors of its own", "ranges"),
        **because("a program's answers have no perplexity", "max_perplexity_rise", fix="Gate it with --max-kl."),
        **because("a program is judged by its answers and its graphs' outputs", "layers"),
        **because(
            "the program reads the files itself",
            *("skip_bad", "loader", "inputs", "state", "columns", "text_columns", "preprocess", "size", "mean", "std"),
            *("bgr", "resize", "tokenizer", "max_length", "sample_rate", "window", "hop"),
            *("source_language", "target_language"),
        ),
    }

    def __init__(self, source: Source, job: Job) -> None:
        assert job.program is not None
        self._program = open_program(job.program, job.timeout)
        super().__init__(source, job)
        self.graphs = ProgramGraphs.under(source.path)
        self.files = [*self.graphs.paths.values()]
        self._calibrated: list[Recording] = []
        self._fidelities: list[float] = []
        self._kept: list[str] = []
        self._folder: TwinFolder | None = None

    @cached_property
    def recorder(self) -> Recorder:
        return Recorder(self._program, self.graphs, self.resources.enter_context(Workplace()), self.job.progress)

    def samples(self) -> Samples:
        return self._samples

    def dataset(self, *, gated: bool) -> Dataset:
        return self.open(self.job.data, labelled=gated, limit=self.job.data_options.limit)

    def open(self, data: DataSource, *others: Path, labelled: bool, limit: int | None) -> Dataset:
        options = replace(self.job.data_options, limit=limit)
        return open_files(data, options, [*self._apart, *others], labelled=labelled)

    def strategy(self) -> Strategy:
        check_for_target(self.job.options)
        return self

    def destination(self) -> Destination:
        if not self.source.path.is_dir():
            return FileDestination(FloatModel(self.source.path), self.job)
        gated = self._samples.gated
        files = (*self._samples.calibration, *gated, *(gated.spare or ()))
        self._folder = TwinFolder(self.graphs, self.job, [*self.job.inputs, *self._apart, *map(path_of, files)])
        return self._folder

    def counterpart(self, path: Path) -> QuantizedModel:
        twins = self.graphs.counterparts(path)
        return QuantizedModel({self.graphs.paths[name]: twin for name, twin in twins.items()}, path)

    def preflight(self, gated: Dataset) -> None:
        job = self.job
        self._gate = ProgramGate(self.recorder, gated, job.thresholds, job.compare_options, job.machine)
        if self._folder:
            add_files_read(self._folder, [self._gate.first])
            self._folder.check()

    def measure(self, quantized: QuantizedModel, gated: Dataset, record: QuantizationRecord | None) -> Measured:
        paths, opened = self.graphs.paths, self._gate.first.opened
        if record is None:
            twins = self.graphs.counterparts(quantized.shown_path, opened)
            graphs = {name: twin for name, twin in twins.items() if name in opened}
        else:
            graphs = {name: quantized.graphs[path] for name, path in paths.items() if path in quantized.graphs}
            graphs |= {name: paths[name] for name in self._kept}
        measured = self._gate.measure(graphs, quantized.shown_path, record, self._calibrated)
        if self._folder is None:
            return measured
        add_files_read(self._folder, [*self._calibrated, *self._gate.recordings])
        if not any(check.kind == PROGRAM and check.passed for check in measured.checks):
            return measured
        proof, found = Replacement(self._folder, self.recorder, self._gate).prove(), measured.comparison
        found = replace(found, tasks=(*found.tasks, *proof.tasks), warnings=(*proof.notes, *found.warnings))
        return Measured(found, [*measured.checks, *proof.checks])

    def advise(self, report: Report) -> Report:
        """The usual advice reads one model's candidates, and a program has some for each graph."""
        report, fidelities = with_advice(report), self._fidelities
        if fidelities and any(check.misses and check.output and not check.is_uncomputable for check in report.checks):
            aim = NextStep("Ask more of each graph, which will be slower.", aim_flags(min(fidelities) + _MORE_DB))
            keep = NextStep("Or keep the graph at fault in float, by giving its file name to --exclude.")
            return replace(report, next_steps=(*report.next_steps, aim, keep))
        return report

    def overview(self) -> Overview:
        raise InputError("inspect", "a program has an overview of its own", "RecordedCall `calib.inspect_program`.")

    def search(self, samples: Samples) -> Planned:
        return self._planned(samples, self._search(samples).run())

    def follow(self, plan: Path, samples: Samples | None) -> Planned:
        assert samples is not None
        plans = unpack_plans(plan, self.recorder.workplace.new_folder())
        return self._planned(samples, self._search(samples).follow(plans, plan))

    def from_statistics(self, path: Path) -> Planned:
        raise InputError("quantize", "a program's graphs are quantized while it runs", "Use `calib run`.")

    def collect(self, samples: Dataset, output: Path, shard: tuple[int, int]) -> Summary:
        raise InputError("collect", "a program's graphs are quantized while it runs", "Use `calib run`.")

    @property
    def _apart(self) -> list[Path]:
        """What may lie among the data, and is none of it."""
        job = self.job
        named = job.output, job.thresholds.baseline, job.options.cache, job.data_options.labels
        return [*job.side_outputs, *plan_files(job.plan), *given_paths(*named)]

    @cached_property
    def _samples(self) -> Samples:
        job, limit = self.job, self.job.data_options.limit
        most = DEFAULT_LIMIT if limit is None else limit
        files = self.open(job.data, *given_paths(job.evaluation), labelled=job.evaluation is None, limit=most)
        if job.evaluation is not None:
            return Samples(files, self.open(job.evaluation, labelled=True, limit=None), "evaluation", [], limit is None)
        calibration, held = hold_back(files)
        return Samples(calibration, held or files, "held-back" if held else "calibration", [], limit is None)

    def _search(self, samples: Samples) -> ProgramSearch:
        job, recorder, recording = self.job, self.recorder, self._gate.first
        if samples.measured_on != "calibration":
            recording = recorder.record(list(samples.calibration), "Recording its calls")
        recorder.check_called(recording)
        warm_up(job.machine)
        self._calibrated = [recording]
        asked = job.options, job.thresholds, job.compare_options
        quantizer = GraphQuantizer(recording, *asked, samples.provable_on, samples.may_thin, job.machine, job.progress)
        return ProgramSearch(quantizer, recorder, self._gate)

    def _planned(self, samples: Samples, found: Found) -> Planned:
        graphs, paths = found.graphs, self.graphs.paths
        self._kept, self._fidelities = (
            [*found.kept],
            [one.fidelity for one in graphs.values() if one.fidelity is not None],
        )
        idle = [graph for graph in paths if graph not in self._calibrated[0].called]
        notes = [f"Copied in float, since calibration never ran them: {some_of(idle, 10)}."] * bool(idle)
        notes += [f"{graph} was copied as it is: {error.cause.rstrip('.')}." for graph, error in found.kept.items()]
        samples.gated.warnings.extend(notes)
        record = joined_record(
            {name: one.record for name, one in graphs.items()}, len(samples.calibration), found.notes
        )
        save = partial(save_plans, {name: one.save_plan for name, one in graphs.items()})
        return Planned(
            lambda: {paths[name]: one.model for name, one in graphs.items()}, save, {}, (), record, samples.gated
        )
