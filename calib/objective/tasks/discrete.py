"""Integers, booleans and strings, which are equal or not."""

from collections.abc import Sequence

import numpy as np

from calib.objective.clues import Clues
from calib.objective.expected import Expected, Outputs
from calib.objective.results import TaskFigure
from calib.objective.tasks.task import Readings, Task
from calib.runtime.values import as_array

# One changed answer in a hundred counts as much as noise at 30 dB.
_NOISE_PER_DISAGREEMENT = 0.1


class Discrete(Task):
    name = "discrete"
    is_smooth = False
    aim_db = 25.0  # three changed answers in a hundred, where the gate allows five

    @staticmethod
    def fits(clues: Clues) -> bool:
        return clues.kind != "f"

    @staticmethod
    def recognize(clues: Clues) -> str | None:
        return "it holds whole numbers, booleans or text"

    def signals(self, expected: Expected) -> Sequence[float]:
        return [as_array(expected.outputs[self.output])[0].size]

    def errors(self, expected: Expected, got: Outputs) -> Sequence[float]:
        (wanted, layout), (actual, new_layout) = as_array(expected.outputs[self.output]), as_array(got[self.output])
        changed = np.count_nonzero(wanted != actual) if layout == new_layout else wanted.size
        return [_NOISE_PER_DISAGREEMENT * changed]

    def figures(self, readings: Readings) -> list[TaskFigure]:
        return []
