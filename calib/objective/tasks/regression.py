"""A few quantities for each sample, each in a unit of its own."""

import math
from collections.abc import Sequence

import numpy as np

from calib.objective.clues import Clues
from calib.objective.expected import Array, Expected, Outputs, error_in, real
from calib.objective.intervals import ratio_interval
from calib.objective.results import TaskFigure
from calib.objective.tasks.task import DEFAULT_DROP, HEALTHY_DROP, Readings, Standard, Task, points_lost
from calib.objective.variation import Level, Shortcut

ERROR, R2 = "Error / spread", "R2 on labels"
# A wider row is a vector of features, whose single values nobody reads.
_WIDEST = 16


class Regression(Task):
    name = "regression"
    has_score = True
    # An error of 14% of the standard deviation costs two points of explained variance.
    standards = (Standard("error", ERROR, round(10 * DEFAULT_DROP**0.5, 1), 10 * HEALTHY_DROP**0.5, broken=70.0),)

    def __init__(self, clues: Clues, reason: str) -> None:
        super().__init__(clues, reason)
        self._width, self._level = clues.row_width, Level.of(clues.arrays)
        self._shortcut = Shortcut.find(clues, self._level)
        rows = np.concatenate([self._rows(array) for array in clues.arrays])
        # A column that mostly rests at one value, as behind a Relu, has too little spread to be judged alone.
        self._varying = np.mean(rows != np.median(rows, axis=0), axis=0) > 1 / 2

    @staticmethod
    def fits(clues: Clues) -> bool:
        return clues.is_real and clues.row_width > 0

    @staticmethod
    def recognize(clues: Clues) -> str | None:
        if clues.row_width > _WIDEST or "TopK" in clues.selected.get(clues.name, ()):
            return None
        return "it is one number for each sample" if clues.row_width == 1 else "it is a few numbers for each sample"

    def signals(self, expected: Expected) -> Sequence[float]:
        output = expected.numbers(self.output)
        return self._views(
            self._shortcut.correction(expected, output) if self._shortcut else self._level.removed(output)
        )

    def errors(self, expected: Expected, got: Outputs) -> Sequence[float]:
        return self._views(error_in(expected.outputs[self.output], got[self.output]))

    def note(self, expected: Expected, got: Outputs) -> Array | None:
        """The label, and what each model says."""
        label = expected.sample.label
        sides = (
            []
            if not isinstance(label, int | float | tuple)
            else [np.ravel(label), *(real(s[self.output]).ravel() for s in (expected.outputs, got))]
        )
        return np.array(sides, np.float64) if sides and all(len(side) == self._width for side in sides) else None

    def figures(self, readings: Readings) -> list[TaskFigure]:
        views = [ratio_interval(*pair) for pair in zip(readings.errors.T, readings.signals.T, strict=True)]
        if any(math.isnan(view[0]) for view in views):
            return [TaskFigure(ERROR, None, "%")]
        worst, low, high = (100 * ratio**0.5 for ratio in max(views))
        figures = [TaskFigure(ERROR, worst, "%", low=low, high=high)]
        notes = np.array(readings.notes)
        if len(notes) > 1 and notes[:, 0].var(0).any():
            before, after = _explained(notes)
            lost = points_lost(len(notes), lambda some: float(np.subtract(*_explained(notes[some]))))
            figures += [TaskFigure(R2, after, "%", before), lost]
        return figures

    def aim_for_drop(self, points: float) -> float:
        return self.aim_db + 10 * math.log10(DEFAULT_DROP / max(points, 1e-3))

    def _rows(self, array: Array) -> Array:
        return array.reshape(-1, self._width) if array.size % self._width == 0 else np.full((1, self._width), np.nan)

    def _views(self, array: Array) -> list[float]:
        columns = np.square(self._rows(array), dtype=np.float64).sum(0)
        return [float(columns.sum()), *columns[self._varying].tolist()]


def _explained(notes: Array) -> tuple[float, float]:
    """Each model's coefficient of determination in per cent, as a mean over the columns whose labels vary."""
    labels, *sides = notes.transpose(1, 0, 2)
    varying = labels.var(0) > 0
    before, after = (np.mean((side - labels) ** 2, 0)[varying] / labels.var(0)[varying] for side in sides)
    return (100 * float(1 - before.mean()), 100 * float(1 - after.mean())) if varying.any() else (math.nan, math.nan)
