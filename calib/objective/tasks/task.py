"""What every task can do. Each subclass is one file beside this one, and a line in `__init__.py`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from calib.objective.clues import Clues
from calib.objective.decisions import Choice
from calib.objective.expected import Array, Expected, Outputs
from calib.objective.intervals import decibels, ratio_interval
from calib.objective.quantities import Quantity
from calib.objective.results import POINTS_LOST, Example, TaskFigure

AIM_DB = 20.0
"""The loss that the search aims for: an error with 1% of the signal's energy, half of what the gate allows."""
DEFAULT_DROP, HEALTHY_DROP = 2.0, 1.0
"""In points of a task's score. The first lies halfway between what any team accepts and what none does."""
# Beyond this, weights of 8 bits alone tend to miss the aim, and the measured checks are the better guide.
STRICTEST_AIM_DB = 32.0
# A score is computed once more for each group. The factor is Student's for 95% and nine degrees of freedom.
_JACKKNIFE_GROUPS, _STUDENT_T = 10, 2.262


@dataclass(frozen=True)
class Standard:
    """A default limit on one of a task's figures. Nobody chose it, so bad luck with the samples is excused."""

    kind: str
    figure: str
    limit: float
    healthy: float
    """What the search aims for. A figure past `limit` fails only if its interval rules this out."""
    broken: float | None = None
    """A limit that holds even where the user's own replace the defaults."""


@dataclass(frozen=True)
class Readings:
    """What the samples showed. The arrays have a row for each sample and a column for each of the task's views."""

    signals: Array
    errors: Array
    notes: Sequence[Any]

    def sqnr(self, name: str, view: int) -> TaskFigure:
        ratio, low, high = ratio_interval(self.errors[:, view], self.signals[:, view])
        if math.isnan(ratio):
            return TaskFigure(name, None, " dB")
        return TaskFigure(name, decibels(1, ratio), " dB", low=decibels(1, high), high=decibels(1, low))


class Task:
    """One use of one or more outputs. It keeps only what it learnt from the clues, so it can be sent to a worker.

    A task looks at its outputs in one or more views, each a pair of energies. Its loss is the worst view's ratio.
    """

    name: ClassVar[str]
    standards: tuple[Standard, ...] = ()
    aim_db: float = AIM_DB
    choice: Choice | None = None
    """Set if the output makes decisions, so that agreement means something."""
    quantities: Sequence[Quantity] = ()
    has_score: ClassVar[bool] = False
    """Whether labels give it a score other than top-1 accuracy. Its figures then include POINTS_LOST."""
    by_value: ClassVar[bool] = True
    """Whether a healthy output is also close to the float one value by value."""
    is_smooth: bool = True
    most_notes: ClassVar[float] = math.inf

    def __init__(self, clues: Clues, reason: str) -> None:
        self.output, self.reason = clues.name, reason
        self.outputs: tuple[str, ...] = (clues.name,)

    @staticmethod
    def fits(clues: Clues) -> bool:
        """Whether the output could be measured this way, if the user says that it should."""
        return clues.is_real

    @staticmethod
    def recognize(clues: Clues) -> str | None:
        """For an output that fits: the reason to take it for this task, if there is one."""
        raise NotImplementedError

    def signals(self, expected: Expected) -> Sequence[float]:
        raise NotImplementedError

    def errors(self, expected: Expected, got: Outputs) -> Sequence[float]:
        raise NotImplementedError

    def note(self, expected: Expected, got: Outputs) -> Any:
        """Whatever else the figures need from a sample. It must be small."""
        return None

    def figures(self, readings: Readings) -> list[TaskFigure]:
        raise NotImplementedError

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


def points_lost(count: int, drop: Callable[[NDArray[np.intp]], float]) -> TaskFigure:
    """`drop` gives the points lost on the samples at some positions. The interval is a paired jackknife's."""
    every = np.arange(count)
    lost, groups = drop(every), min(count, _JACKKNIFE_GROUPS)
    others = [drop(every[every % groups != group]) for group in range(groups)] if groups > 2 else [math.nan]
    half = _STUDENT_T * float(np.std(others)) * math.sqrt(max(groups - 1, 0))
    if not math.isfinite(lost + half):
        return TaskFigure(POINTS_LOST, lost if math.isfinite(lost) else None)
    return TaskFigure(POINTS_LOST, lost, low=lost - half, high=lost + half)


def mean_figure(name: str, totals: Sequence[tuple[float, float]], unit: str = "") -> TaskFigure:
    """From each sample's sum, and the number of things that it is the sum of."""
    mean, low, high = ratio_interval(*np.array(totals, np.float64).T)
    return TaskFigure(name, mean, unit, low=low, high=high) if math.isfinite(mean) else TaskFigure(name, None, unit)


def share_figure(name: str, parts: Array, wholes: Array, *, rest: bool = False) -> TaskFigure:
    """The parts' share of the wholes in per cent, or with `rest`, what that leaves of 100."""
    ratio, low, high = (100 * min(value, 1) for value in ratio_interval(parts, wholes))
    if math.isnan(ratio) or not np.sum(wholes):
        return TaskFigure(name, None, "%")
    if not ratio:  # samples without a miss give no measure of how often one might come
        return TaskFigure(name, 100.0 * rest, "%")
    if rest:
        return TaskFigure(name, 100 - ratio, "%", low=100 - high, high=100 - low)
    return TaskFigure(name, ratio, "%", low=low, high=high)
