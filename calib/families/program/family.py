"""How a program is recognized, fed and quantized."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from calib.data.dataset import Dataset
from calib.data.open import DataSource
from calib.data.options import DataOptions
from calib.families.family import Family, Measured, Source
from calib.families.program.files import open_files, path_of
from calib.families.program.folder_trial import FolderTrial, add_files_read
from calib.families.program.gate import PROGRAM, ProgramGate
from calib.families.program.graphs import ProgramGraphs
from calib.families.program.output import ProgramFolder
from calib.families.program.process import WorkFolder
from calib.families.program.program import open_program
from calib.families.program.recording import Recorder
from calib.families.program.strategy import ProgramStrategy
from calib.job import Job, Refusals, because, given_paths, plan_files
from calib.output.destination import Destination, QuantizedModel
from calib.output.file import FileDestination
from calib.record import QuantizationRecord
from calib.strategies.float_model import FloatModel
from calib.strategies.samples import Samples
from calib.strategies.strategy import Strategy


class ProgramFamily(Family):
    refusals: ClassVar[Refusals] = {
        **because("the program feeds its graphs and reads them as floats", "io"),
        **because("the program opens its graphs by their present names", "file_names"),
        **because("a program makes its own batches", "batch_size", "serve_batch", "batches"),
        **because("a program's answers have no perplexity", "max_perplexity_rise", fix="Gate it with --max-kl."),
        **because(
            "the program reads the files itself",
            *("loader", "inputs", "state", "columns", "text_columns", "preprocess", "size", "mean", "std"),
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
        self._folder: ProgramFolder | None = None

    @cached_property
    def recorder(self) -> Recorder:
        return Recorder(self._program, self.graphs, self.resources.enter_context(WorkFolder()), self.job.progress)

    @cached_property
    def _gate(self) -> ProgramGate:
        return ProgramGate(self.recorder, self.job)

    def samples(self) -> Samples:
        return self._samples

    def open(self, data: DataSource, options: DataOptions, *, labels: bool) -> Dataset:
        inner = given_paths(self.job.evaluation if data != self.job.evaluation else None)
        files = open_files(data, options, [*self._apart, *inner], labelled=labels)
        return self.recorder.without_bad(files) if options.skip_bad else files

    def strategy(self) -> Strategy:
        return ProgramStrategy(self.job, self.recorder, self._gate)

    def destination(self) -> Destination:
        if not self.source.path.is_dir():
            return FileDestination(FloatModel(self.source.path), self.job)
        gated = self._samples.gated
        files = (*self._samples.calibration, *gated, *(gated.spare or ()))
        self._folder = ProgramFolder(self.graphs, self.job, [*self.job.inputs, *self._apart, *map(path_of, files)])
        return self._folder

    def counterpart(self, path: Path) -> QuantizedModel:
        self.job.refuse(because("the program is timed on the threads that it picks", "serve_threads"))
        twins = self.graphs.counterparts(path)
        return QuantizedModel({self.graphs.paths[name]: twin for name, twin in twins.items()}, path)

    def preflight(self, gated: Dataset) -> None:
        self._gate.start(gated)
        if self._folder:
            add_files_read(self._folder, [self._gate.first])
            self._folder.check()

    def measure(self, quantized: QuantizedModel, gated: Dataset, record: QuantizationRecord | None) -> Measured:
        paths, opened = self.graphs.paths, self._gate.first.opened
        if record is None:
            twins = self.graphs.counterparts(quantized.shown_path, opened)
            graphs = {name: twin for name, twin in twins.items() if name in opened}
        else:
            ran = self._gate.calibrated[0].called
            graphs = {name: quantized.graphs.get(paths[name], paths[name]) for name in ran}
        measured = self._gate.measure(graphs, quantized.shown_path, record)
        if self._folder is None:
            return measured
        add_files_read(self._folder, self._gate.recordings)
        if not any(check.kind == PROGRAM and check.passed for check in measured.checks):
            return measured
        proof, found = FolderTrial(self._folder, self.recorder, self._gate).prove(), measured.comparison
        found = replace(found, tasks=(*found.tasks, *proof.tasks), warnings=(*proof.notes, *found.warnings))
        return Measured(found, [*measured.checks, *proof.checks])

    @property
    def _apart(self) -> list[Path]:
        """What may lie among the data, and is none of it."""
        job = self.job
        named = job.output, job.thresholds.baseline, job.options.cache, job.data_options.labels
        return [*job.side_outputs, *plan_files(job.plan), *given_paths(*named)]

    @cached_property
    def _samples(self) -> Samples:
        """The checks for likely mistakes would see only the files' paths."""
        return replace(super().samples(), mistakes=[])
