"""All that a command was given, besides the model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from os import PathLike
from pathlib import Path
from typing import Any

from calib.data.open import DataSource
from calib.data.options import DataOptions
from calib.errors import InputError, flag_of
from calib.hub_name import HubName
from calib.objective.options import CompareOptions
from calib.objective.thresholds import Thresholds
from calib.options import Options, Rule
from calib.plan.file import rounding_path
from calib.progress import Progress, silent
from calib.runtime.machine import Machine

Refusals = Mapping[str, tuple[str, str]]
"""For the names of some options: why they cannot be honoured, and what to do instead."""
LEAVE_OUT = "Leave it out."
_FLAGS = {"ranges": "--range", "inputs": "--input", "tasks": "--task", "outputs": "a limit for one output"}
_FLAGS |= {"batches": "--no-batches", "columns": "--column", "text_columns": "--text-column"}


@dataclass(frozen=True, kw_only=True)
class Job:
    data: DataSource = None
    evaluation: DataSource = None
    statistics: Path | None = None
    plan: Path | None = None
    output: Path | None = None
    save_plan: Path | None = None
    export_encodings: Path | None = None
    reports: Sequence[Path] = ()
    options: Options = field(default_factory=Options)
    thresholds: Thresholds = field(default_factory=Thresholds)
    compare_options: CompareOptions = field(default_factory=CompareOptions)
    data_options: DataOptions = field(default_factory=DataOptions)
    machine: Machine = field(default_factory=Machine)
    batch_size: int = 1
    resume: bool = False
    program: Sequence[str | PathLike[str]] | Callable[..., Any] | None = None
    timeout: float | None = None
    origin: HubName | None = None
    """Where the model came from, if that is the hub."""
    notes: Sequence[str] = ()
    """Sentences for the report."""
    usual_layers: str = "thorough"
    """The depth of the layer analysis, where `compare_options` leave it open."""
    progress: Progress = silent

    @property
    def data_path(self) -> Path | None:
        return next(iter(given_paths(self.data)), None)

    @property
    def inputs(self) -> list[Path]:
        """The files and folders that it reads, and that no output may replace."""
        reading = self.data_options
        named = self.data, self.evaluation, self.statistics, self.plan, self.thresholds.baseline, reading.labels
        profiles = self.options.profile, self.compare_options.profile
        return [*given_paths(*named, reading.tokenizer, reading.preprocess, *profiles)]

    @property
    def side_outputs(self) -> list[Path]:
        """The files that it writes besides the model."""
        return [*plan_files(self.save_plan), *self.reports]

    def refuse(self, refusals: Refusals) -> None:
        """Raise for the first of these options that is given, in a rule too."""
        groups = self.options, self.thresholds, self.compare_options, self.data_options
        refuse(refusals, *groups, self, *self.options.rules)


def refuse(refusals: Refusals, *groups: Any) -> None:
    """Each of the `groups` is a dataclass of options, in which those that are not given have their defaults."""
    for given in groups:
        blank = Rule(given.match) if isinstance(given, Rule) else type(given)()
        for name in (item.name for item in fields(given) if item.name in refusals):
            value, usual = getattr(given, name), getattr(blank, name)
            if value != usual and (usual is None or value or usual):
                rule = isinstance(given, Rule) and f"{name} in the rule for {given.match!r}"
                raise InputError(rule or _FLAGS.get(name, flag_of(name)), *refusals[name])


def because(cause: str, *names: str, fix: str = LEAVE_OUT) -> dict[str, tuple[str, str]]:
    return dict.fromkeys(names, (cause, fix))


def given_paths(*candidates: object) -> Iterable[Path]:
    return (Path(item) for item in candidates if isinstance(item, str | Path))


def plan_files(plan: Path | None) -> list[Path]:
    return [] if plan is None else [plan, rounding_path(plan)]
