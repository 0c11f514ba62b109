"""What every task can do. Each subclass is one file beside this one, and a line in `TASK_CLASSES`."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from calib.objective.check import Check, Claim, Limit
from calib.objective.decisions import Choice
from calib.objective.expected import Array, Expected, Outputs
from calib.objective.intervals import DECIBELS, Scale, estimate
from calib.objective.output_info import OutputInfo
from calib.objective.quantities import Quantity
from calib.objective.results import DEFAULT_DROP, Example, TaskFigure
from calib.objective.units import Units

AIM_DB = 20.0
"""The loss that the search aims for: an error with 1% of the signal's energy, half of what the gate allows."""
# Beyond this, weights of 8 bits alone tend to miss the aim, and the measured checks are the better guide.
STRICTEST_AIM_DB = 32.0


class SampleReading(NamedTuple):
    """What one sample showed."""

    signals: Sequence[float]
    errors: Sequence[float]
    tallies: Sequence[float]
    note: Any


@dataclass(frozen=True)
class Readings:
    """What the samples showed. The arrays have a row for each unit, and the notes are one for each sample."""

    signals: Array
    errors: Array
    tallies: Array
    notes: Sequence[Any]
    units: Units

    def of_view(self, name: str, view: int, scale: Scale = DECIBELS) -> TaskFigure:
        """The error's energy over the signal's. Where the float model gives zeros, only zeros will do."""
        errors, signals = self.errors[:, view], self.signals[:, view]
        return estimate(name, scale, errors, signals if signals.any() else 1e-30)


class Task:
    """One use of one or more outputs. It keeps no samples, so it can be sent to a worker.

    A task looks at its outputs in one or more views, each a pair of energies. Its loss is the worst view's ratio.
    """

    name: ClassVar[str]
    limits: tuple[Limit, ...] = ()
    """The defaults. One whose figure the task does not give for this model does not apply."""
    aim_db: float = AIM_DB
    choice: Choice | None = None
    """Set if the output makes decisions, so that agreement means something."""
    quantities: Sequence[Quantity] = ()
    has_score: ClassVar[bool] = False
    """Whether labels give it a score other than top-1 accuracy. Its figures then include POINTS_LOST and SKILL."""
    takes_classes: ClassVar[bool] = False
    """Whether a label that is a class can be for it."""
    is_smooth: bool = True
    most_notes: ClassVar[float] = math.inf
    names_output: ClassVar[bool] = True
    """Whether its checks are named after its output."""
    why_missing: ClassVar[str] = Claim.why_missing

    def __init__(self, info: OutputInfo, reason: str) -> None:
        self.output, self.reason = info.name, reason
        self.outputs: tuple[str, ...] = (info.name,)

    @staticmethod
    def fits(info: OutputInfo) -> bool:
        """Whether the output could be measured this way, if the user says that it should."""
        return info.is_real

    @staticmethod
    def recognize(info: OutputInfo) -> str | None:
        """For an output that fits: the reason to take it for this task, if there is one."""
        raise NotImplementedError

    @property
    def by_value(self) -> Sequence[str]:
        """The outputs that, when healthy, are also close to the float ones value by value."""
        return self.outputs

    def signals(self, expected: Expected) -> Sequence[float]:
        raise NotImplementedError

    def errors(self, expected: Expected, got: Outputs) -> Sequence[float]:
        raise NotImplementedError

    def tallies(self, expected: Expected, got: Outputs) -> Sequence[float]:
        """Other sums that the figures need, as many for each sample."""
        return ()

    def note(self, expected: Expected, got: Outputs) -> Any:
        """What the figures need from a sample that is no sum. It must be small."""
        return None

    def observe(self, expected: Expected, got: Outputs) -> SampleReading:
        """A task whose four answers share costly work gives them here at once."""
        parts = self.errors(expected, got), self.tallies(expected, got), self.note(expected, got)
        return SampleReading(self.signals(expected), *parts)

    def findings(self, notes: Sequence[Any]) -> Iterable[Check]:
        """Faults that no mean shows, for an output that is not compared value by value."""
        return ()

    def figures(self, readings: Readings) -> list[TaskFigure]:
        raise NotImplementedError

    def shared_figures(self, figures: Sequence[TaskFigure]) -> dict[str, TaskFigure]:
        """Those that stand in for a figure of each output's values, by that one's name."""
        return {}

    def examples(self, readings: Readings) -> list[Example]:
        """The samples on which the models differ most, where a person can tell at a glance."""
        return []

    def aligned(self, wanted: Outputs, got: Outputs) -> tuple[Outputs, Outputs]:
        """Both models' outputs, arranged so that values in the same place mean the same."""
        return wanted, got

    def aim_for_drop(self, points: float) -> float:
        """The loss at which the score is expected to fall by well under so many points."""
        # Changed answers grow in step with the noise's amplitude.
        return min(self.aim_db + 20 * math.log10(DEFAULT_DROP / max(points, 1e-3)), STRICTEST_AIM_DB)
