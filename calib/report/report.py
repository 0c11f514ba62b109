"""Everything that a run found."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass

from calib.compare.results import Comparison
from calib.objective.check import Check
from calib.objective.options import CompareOptions
from calib.objective.thresholds import Thresholds
from calib.record import QuantizationRecord


@dataclass(frozen=True)
class NextStep:
    text: str
    flags: tuple[str, ...] = ()
    """Arguments for `calib run`."""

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

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def failures(self) -> tuple[Check, ...]:
        return tuple(check for check in self.checks if not check.passed)
