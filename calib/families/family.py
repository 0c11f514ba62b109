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
from calib.data.dataset import Dataset
from calib.data.options import DataOptions
from calib.data.preprocess.config_file import config_in
from calib.errors import InputError
from calib.folders.layout import ModelFolder
from calib.folders.tokenizer import TOKENIZER
from calib.job import LEAVE_OUT, Job, Refusals, because
from calib.objective.check import Check
from calib.output.destination import Destination, QuantizedModel
from calib.overview.model import Overview
from calib.record import QuantizationRecord
from calib.runtime.providers import EXTRAS, resolve_provider
from calib.strategies.float_model import FloatModel
from calib.strategies.samples import Samples
from calib.strategies.strategy import Strategy


@dataclass
class Source:
    """The float model as the user named it, before its family is known."""

    path: Path
    folder: ModelFolder | None
    """Where `path` is a model folder, or a graph that is to be taken with its folder's configs."""
    data_options: DataOptions
    """As the user gave them."""
    threads: int = 1

    @cached_property
    def graph(self) -> FloatModel:
        return FloatModel(self.folder.only_graph() if self.folder and self.path.is_dir() else self.path, self.threads)

    def completed(self, job: Job) -> DataOptions:
        """With the folder's own tokenizer or preprocessor config, where none was given."""
        options = job.data_options
        if self.folder is None or options.loader or not isinstance(job.data, str | Path):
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
    """One model in one job. It may hold temporary files, so it is used in a `with` block."""

    refusals: ClassVar[Refusals] = {}
    own_data_options: ClassVar[tuple[str, ...]] = ()
    """Those that it follows itself, whatever reads the data."""
    files: list[Path]
    """Those of the float graphs."""

    def __init__(self, source: Source, job: Job) -> None:
        job.refuse(self.refusals)
        self.source, self.job, self.resources = source, job, ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.resources.close()

    @abstractmethod
    def samples(self) -> Samples:
        """The data, as `run` splits it between calibration and the gate."""

    @abstractmethod
    def dataset(self, *, gated: bool) -> Dataset:
        """The data as `compare` takes it, or with no labels, as `collect` does."""

    @abstractmethod
    def strategy(self) -> Strategy: ...

    @abstractmethod
    def destination(self) -> Destination: ...

    @abstractmethod
    def counterpart(self, path: Path) -> QuantizedModel:
        """The model that `compare` was given."""

    @abstractmethod
    def preflight(self, gated: Dataset) -> None:
        """Refuse, before any long work, a gate that could not be applied."""

    @abstractmethod
    def measure(self, quantized: QuantizedModel, gated: Dataset, record: QuantizationRecord | None) -> Measured:
        """Load both models as their user would, and drive them. `record` is given if this job made the model."""

    @abstractmethod
    def overview(self) -> Overview: ...

    def check_data_options(self, *datasets: Dataset) -> None:
        """Refuse an option of the user's that none of the data has a use for."""
        idle = frozenset.intersection(*(dataset.ignores for dataset in datasets)).difference(self.own_data_options)
        cause = "it is for another kind of data, so these samples would be fed without it"
        Job(data_options=self.source.data_options).refuse(because(cause, *idle))

    def all_files(self) -> list[Path]:
        return [*self.files, *(self.source.folder.own_files() if self.source.folder else ())]


def check_runs_here(job: Job, model: str) -> None:
    """For graphs with a cache, whose shapes change with every step."""
    if resolve_provider(job.machine.provider) in EXTRAS:
        raise InputError("--provider", f"{model} runs only on ONNX Runtime's own providers", LEAVE_OUT)
