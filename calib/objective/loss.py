"""One smooth number for how far a model is from the objective: noise over signal, at its worst."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from calib.objective.expected import Expected, Outputs
from calib.objective.objective import Objective
from calib.objective.results import DEFAULT_DROP
from calib.objective.slices import LOST_DB
from calib.objective.tasks.task import Task
from calib.objective.tasks.tensor import Values
from calib.objective.thresholds import OutputThresholds

Errors = list[Sequence[float]]
"""In one sample: for each term of the loss, the error in each view."""

BROKEN = 1e3
"""The loss of an output with a new NaN, or another shape."""
# About half of the answers that change were wrong before.
_CHANGES_PER_POINT = 2.0
# Enough above drowning that a lost slice stands out among the layers' losses.
_GUARD_DB = 2 * LOST_DB
# The gate's samples are not the search's, so a plan must do a little better than asked.
_MARGIN_DB = 1.0


class Loss:
    """Each task's noise is weighed by what is asked of it, so that all meet their aims where the worst meets `aim`."""

    def __init__(self, objective: Objective, expected: Sequence[Expected], metric_points: float | None = None) -> None:
        """`metric_points` is the share of its value that a metric may lose, in per cent."""
        # Labels and counts follow from the real values beside them, which change more smoothly.
        tasks = [task for task in objective.tasks if task.is_smooth] or objective.tasks
        terms = [term for task in tasks for term in _terms(objective, task, metric_points)]
        self.aim_db = max(aim for _, aim in terms)
        self.is_default = objective.thresholds.max_kl is None and all(
            aim == task.aim_db and type(task) is not Values for task, aim in terms
        )
        self._terms = [(task, 10 ** ((aim - self.aim_db) / 10)) for task, aim in terms]
        with np.errstate(all="ignore"):
            self._signals = [np.mean([task.signals(one) for one in expected], axis=0) for task, _ in terms]

    def aim_at(self, decibels: float) -> None:
        """The tasks keep their weights, so that a plan has the same loss whatever the aim."""
        self.aim_db, self.is_default = decibels, False

    def errors(self, expected: Expected, got: Outputs) -> Errors:
        with np.errstate(all="ignore"):
            return [task.errors(expected, got) for task, _ in self._terms]

    def of_terms(self, errors: Sequence[Errors]) -> list[float]:
        """From the errors of any samples. A few are held against the signal of all, which is steadier."""
        losses = []
        for (_, weight), signals, each in zip(self._terms, self._signals, zip(*errors, strict=True), strict=True):
            means = np.mean(each, axis=0)
            ratio = float(np.max(means[signals > 0] / signals[signals > 0]) if (signals > 0).any() else means.max())
            losses.append(weight * min(ratio, BROKEN) if np.isfinite(means).all() else BROKEN)
        return losses

    def worst(self, errors: Sequence[Errors]) -> float:
        return max(self.of_terms(errors))

    def mean(self, errors: Sequence[Errors]) -> float:
        """Unlike the worst, this adds up over layers whose errors reach different outputs."""
        return float(np.mean(self.of_terms(errors)))


def _terms(objective: Objective, task: Task, metric_points: float | None) -> Iterator[tuple[Task, float]]:
    limits, thresholds = objective.limits.get(task.output, OutputThresholds()), objective.thresholds
    # A few dozen answers cannot show a drop of a point, but the noise foretells it.
    points = [] if limits.min_agreement is None else [(100 - limits.min_agreement) / _CHANGES_PER_POINT]
    if thresholds.max_drop is not None and (task.choice or task.has_score or not task.is_smooth):
        points.append(thresholds.max_drop)
    if metric_points is not None:
        points.append(max(metric_points, DEFAULT_DROP))  # anything stricter is for the metric itself to ask
    # Whoever loosens one of the task's own limits leaves it to the checks to say what is enough.
    moved = {name.partition(" of ")[0] for name in thresholds.limits}
    is_loosened = any(
        limit.kind in moved or (limit.kind == "kl" and (thresholds.max_kl or 0) > limit.value) for limit in task.limits
    )
    own = _GUARD_DB if is_loosened else task.aim_db
    if task.is_smooth:
        exact = ((name, _least_db(objective.limits[name])) for name in task.by_value)
        yield from ((Values(name), db + _MARGIN_DB) for name, db in exact if db is not None)
    yield task, max([own, *map(task.aim_for_drop, points)])


def _least_db(limits: OutputThresholds) -> float | None:
    cosine = limits.min_cosine
    as_db = None if cosine is None else -10 * math.log10(max(1 - max(cosine, 0) ** 2, 1e-20))
    return max((db for db in (limits.min_sqnr, as_db) if db is not None), default=None)
