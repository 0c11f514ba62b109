"""What a job asks of a family, and what all families start from."""

import shlex
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Self

from calib.compare.results import Comparison
from calib.data.checks import likely_mistakes
from calib.data.dataset import Dataset
from calib.data.open import DataSource, open_dataset, split_source
from calib.data.options import DataOptions
from calib.data.preprocess.config_file import config_in
from calib.errors import InputError
from calib.folders.layout import ModelFolder, quantized_graph
from calib.folders.tokenizer import TOKENIZER
from calib.job import LEAVE_OUT, Job, Refusals, because, refuse
from calib.objective.check import Check
from calib.options import DEFAULT_LIMIT
from calib.output.destination import Destination, QuantizedModel
from calib.output.file import FileDestination
from calib.output.folder import FolderDestination
from calib.overview.command import given_flags, run_command
from calib.overview.model import Overview, data_overview, overview
from calib.record import QuantizationRecord
from calib.runtime.providers import EXTRAS, resolve_provider
from calib.strategies.float_model import FloatModel
from calib.strategies.samples import Samples, gated_part, hold_back
from calib.strategies.strategy import Strategy


@dataclass
class Source:
    """The float model as the user named it, before its family is known."""

    path: Path
    folder: ModelFolder | None
    """Where `path` is a model folder, or a graph that is to be taken with its folder's configs."""
    threads: int = 1
    is_compared: bool = False
    """Whether it is only held against a given model, so that a graph's file may stand for its folder."""

    @cached_property
    def graph(self) -> FloatModel:
        return FloatModel(self.folder.only_graph() if self.folder and self.path.is_dir() else self.path, self.threads)

    def completed(self, data: DataSource, options: DataOptions) -> DataOptions:
        """With the folder's own tokenizer or preprocessor config, where none was given."""
        if self.folder is None or options.loader or not isinstance(data, str | Path):
            return options
        if preprocessor := config_in(self.folder.root):
            return replace(options, preprocess=options.preprocess or preprocessor)
        return replace(options, tokenizer=options.tokenizer or self.folder.file(TOKENIZER))

    def with_tokenizer(self, command: str, options: DataOptions) -> str:
        """For a folder whose model reads or writes text."""
        if (self.folder and self.folder.file(TOKENIZER)) or " --tokenizer " in command:
            return command
        return f"{command} --tokenizer {shlex.quote(str(options.tokenizer or 'TOKENIZER.json'))}"


@dataclass(frozen=True)
class Measured:
    comparison: Comparison
    checks: Sequence[Check]
    """On accuracy. Those on size and speed are the same for all families."""


class Family(ABC):
    """One model in one job. It may hold temporary files, so it is used in a `with` block.

    Unless a family says otherwise, calib's readers make the samples, and the model is one graph.
    """

    refusals: ClassVar[Refusals] = {}
    own_data_options: ClassVar[tuple[str, ...]] = ()
    """Those that it follows itself, whatever reads the data."""
    default_limit: ClassVar[int] = DEFAULT_LIMIT
    """The most samples that `run` takes, where the user gives no limit."""
    files: list[Path]
    """Those of the float graphs."""

    def __init__(self, source: Source, job: Job) -> None:
        job.refuse(self.refusals)
        self.source, self.job, self.resources = source, job, ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.resources.close()

    @property
    def fed_graph(self) -> FloatModel:
        """The one whose inputs the data fills."""
        return self.source.graph

    @cached_property
    def reading(self) -> DataOptions:
        return self.source.completed(self.job.data, self.job.data_options)

    def open(self, data: DataSource, options: DataOptions, *, labels: bool) -> Dataset:
        model = self.fed_graph
        return open_dataset(data, model.path, options, graph=model.graph, labels=labels, progress=self.job.progress)

    def samples(self) -> Samples:
        """The data, as `run` splits it between calibration and the gate."""
        (data, set_aside), options = split_source(self.job.data), self.reading
        evaluation = set_aside if self.job.evaluation is None else gated_part(self.job.evaluation)
        may_thin = options.limit is None
        limited = replace(options, limit=self.default_limit) if may_thin else options
        samples = self.open(data, limited, labels=evaluation is None)
        if evaluation is not None:
            gated = self.open(evaluation, replace(options, limit=None), labels=True)
            return Samples(samples, gated, "evaluation", likely_mistakes(samples, gated), may_thin)
        calibration, held = hold_back(samples)
        measured_on = "held-back" if held else "calibration"
        return Samples(calibration, held or samples, measured_on, likely_mistakes(samples), may_thin)

    def dataset(self, *, gated: bool) -> Dataset:
        """The data as `compare` takes it, or with no labels, as `collect` does."""
        return self.open(gated_part(self.job.data) if gated else self.job.data, self.reading, labels=gated)

    @abstractmethod
    def strategy(self) -> Strategy: ...

    def destination(self) -> Destination:
        model, folder = self.source.graph, self.source.folder
        if folder is None:
            return FileDestination(model, self.job)
        return FolderDestination(folder, {model.path: model.files}, self.job)

    def counterpart(self, path: Path) -> QuantizedModel:
        """The model that `compare` was given."""
        folder, graph = quantized_graph(path) if self.source.folder else (None, path)
        return QuantizedModel({self.source.graph.path: graph}, graph, folder)

    @abstractmethod
    def preflight(self, gated: Dataset) -> None:
        """Refuse, before any long work, a gate that could not be applied."""

    @abstractmethod
    def measure(self, quantized: QuantizedModel, gated: Dataset, record: QuantizationRecord | None) -> Measured:
        """Load both models as their user would, and drive them. `record` is given if this job made the model."""

    def overview(self) -> Overview:
        model, data, options = self.fed_graph, self.job.data_path, self.job.data_options
        found = overview(model.path, model.graph, self.source.path)
        if data is None and not options.loader:
            return found
        command = run_command(self.source.path, given_flags(data, options))
        return replace(found, command=command, data=data_overview(self.open(data, self.reading, labels=True)))

    def check_data_options(self, *datasets: Dataset) -> None:
        """Refuse an option of the user's that none of the data has a use for."""
        idle = frozenset.intersection(*(dataset.ignores for dataset in datasets)).difference(self.own_data_options)
        cause = "it is for another kind of data, so these samples would be fed without it"
        refuse(because(cause, *idle), self.job.data_options)

    def all_files(self) -> list[Path]:
        return [*self.files, *(self.source.folder.own_files() if self.source.folder else ())]


def check_runs_here(job: Job, model: str) -> None:
    """For graphs with a cache, whose shapes change with every step."""
    if resolve_provider(job.machine.provider) in EXTRAS:
        raise InputError("--provider", f"{model} runs only on ONNX Runtime's own providers", LEAVE_OUT)
