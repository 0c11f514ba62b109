"""Everything that a run found."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from calib.compare.results import Comparison
from calib.objective.check import Check, Outcome
from calib.objective.options import CompareOptions
from calib.objective.thresholds import Thresholds
from calib.record import QuantizationRecord
from calib.report.invocation import Invocation, current_invocation


@dataclass(frozen=True)
class NextStep:
    text: str
    flags: tuple[str, ...] = ()
    """Arguments for `calib run`."""
    without: tuple[str, ...] = ()
    """The names of flags to leave out."""

    @property
    def command(self) -> str:
        """The flags, quoted for a shell."""
        return shlex.join(self.flags)


@dataclass(frozen=True)
class Report:
    checks: tuple[Check, ...]
    next_steps: tuple[NextStep, ...]
    warnings: tuple[str, ...]
    measured_on: str
    """evaluation, held-back or calibration."""
    comparison: Comparison
    quantization: QuantizationRecord | None
    """Present when calib made the model in this run."""
    thresholds: Thresholds
    options: CompareOptions
    settings: Mapping[str, object]
    environment: Mapping[str, str]
    invocation: Invocation | None = field(default_factory=current_invocation)
    """Absent if calib was called from Python."""

    @property
    def outcome(self) -> Outcome:
        return Outcome.worst(check.outcome for check in self.checks)

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def failures(self) -> tuple[Check, ...]:
        """The checks that failed, and then those that are undecided."""
        failures = (check for check in self.checks if not check.passed)
        return tuple(sorted(failures, key=lambda check: check.outcome is Outcome.UNDECIDED))

    def command_for(self, step: NextStep) -> Invocation | None:
        """The whole command that takes a step, if there is one to paste."""
        return command if (command := self.template_for(step)) and command.is_complete else None

    def template_for(self, step: NextStep) -> Invocation | None:
        """The same, also where the user must first fill in their samples."""
        if self.invocation is None:
            return None
        command = self.invocation.changed(step.flags, step.without, self.model_to_run(self.invocation.float_model))
        is_same = command.name == self.invocation.name and set(command.flags) == set(self.invocation.flags)
        return None if is_same else command

    def model_to_run(self, given: str) -> str:
        """`compare` takes a decoder's graph for its folder, and `run` does not."""
        opened = self.comparison.float_model.path
        return opened if Path(given).is_file() and Path(opened).is_dir() else given

    def option(self, name: str) -> Any:
        """A field of the `Options` that calib made the model with. None if another tool made it."""
        options = self.settings.get("options")
        return options.get(name) if isinstance(options, Mapping) else None
