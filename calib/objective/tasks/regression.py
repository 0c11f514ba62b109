"""A few quantities for each sample, each in a unit of its own."""

import math
from collections.abc import Sequence

import numpy as np

from calib.objective.check import Limit
from calib.objective.expected import Array, Expected, Outputs, error_in, real
from calib.objective.intervals import AMPLITUDE, POINTS, estimate, worst_of
from calib.objective.labels import skill
from calib.objective.output_info import OutputInfo
from calib.objective.results import DEFAULT_DROP, POINTS_LOST, TaskFigure
from calib.objective.tasks.task import Readings, Task
from calib.objective.variation import Level, Loudness, Shortcut

ERROR, R2 = "Error / spread", "R2 on labels"
# A wider row is a vector of features, whose single values nobody reads.
_WIDEST = 16


class Regression(Task):
    name = "regression"
    has_score = True
    # An error of 14% of the standard deviation costs two points of explained variance.
    limits: tuple[Limit, ...] = (Limit("error", ERROR, round(10 * DEFAULT_DROP**0.5, 1)),)

    def __init__(self, info: OutputInfo, reason: str) -> None:
        super().__init__(info, reason)
        self._width, self._level = info.row_width, Level.of(info.arrays)
        self._shortcut = Shortcut.find(info, self._level)
        rows = np.concatenate([self._rows(array) for array in info.arrays])
        # A column that mostly rests at one value, as behind a Relu, has too little spread to be judged alone.
        self._varying = np.mean(rows != np.median(rows, axis=0), axis=0) > 1 / 2
        self._loudness = Loudness.of([self._signal(one) for one in info.expected])

    @staticmethod
    def fits(info: OutputInfo) -> bool:
        return info.is_real and info.row_width > 0

    @staticmethod
    def recognize(info: OutputInfo) -> str | None:
        if info.row_width > _WIDEST or "TopK" in info.selected.get(info.name, ()):
            return None
        return "it is one number for each sample" if info.row_width == 1 else "it is a few numbers for each sample"

    def signals(self, expected: Expected) -> Sequence[float]:
        return self._views(expected, self._signal(expected))

    def errors(self, expected: Expected, got: Outputs) -> Sequence[float]:
        return self._views(expected, error_in(expected.outputs[self.output], got[self.output]))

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
        views = [readings.of_view(ERROR, view, AMPLITUDE) for view in range(readings.errors.shape[1])]
        worst = [worst_of(views)]
        labels, *sides = np.reshape(readings.notes, (-1, 3, self._width)).transpose(1, 0, 2)
        if len(labels) < 2 or not (varying := labels.var(0) > 0).any():
            return worst
        # What each model leaves unexplained, as a mean over the columns whose labels vary.
        before, after = (np.mean(np.square(side - labels)[:, varying] / labels.var(0)[varying], 1) for side in sides)
        score = TaskFigure(R2, 100 - 100 * float(after.mean()), "%", 100 - 100 * float(before.mean()), worse="lower")
        return [*worst, score, estimate(POINTS_LOST, POINTS, after - before, 1), skill(before, 1)]

    def aim_for_drop(self, points: float) -> float:
        return self.aim_db + 10 * math.log10(DEFAULT_DROP / max(points, 1e-3))

    def _rows(self, array: Array) -> Array:
        return array.reshape(-1, self._width) if array.size % self._width == 0 else np.full((1, self._width), np.nan)

    def _signal(self, expected: Expected) -> Array:
        output = expected.numbers(self.output)
        return self._shortcut.correction(expected, output) if self._shortcut else self._level.removed(output)

    def _views(self, expected: Expected, array: Array) -> list[float]:
        columns = np.square(self._rows(array), dtype=np.float64).sum(0) * self._loudness.weight(self._signal(expected))
        return [float(columns.sum()), *columns[self._varying].tolist()]
