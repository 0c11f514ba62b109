"""Integers, booleans and strings, which are equal or not."""

from collections.abc import Sequence

import numpy as np

from calib.objective.check import Limit, count_limit
from calib.objective.expected import Expected, Outputs
from calib.objective.output_info import OutputInfo
from calib.objective.outputs import SQNR
from calib.objective.results import AGREEMENT, TaskFigure
from calib.objective.tasks.task import Readings, Task
from calib.runtime.values import as_array

# One changed answer in a hundred counts as much as noise at 30 dB.
_NOISE_PER_DISAGREEMENT = 0.1
# Of changed answers, some were wrong before, so one in twenty costs about two points.
AGREEMENT_LIMIT = count_limit("agreement", AGREEMENT, 95.0)
# Amounts, such as pixels, are rounded the other way in any model, so they are held to their distance.
_AMOUNT_LIMIT = Limit("sqnr", SQNR, 30.0)
_ARITHMETIC = ("Round", "Floor", "Ceil", "Clip", "Relu", "Mul", "Div", "Add", "Sub", "QuantizeLinear", "Conv", "Gemm")
# Under this, one step is over the limit's 30 dB.
_MOST_CLASSES = 32


class Discrete(Task):
    name = "discrete"
    is_smooth = False
    takes_classes = True
    aim_db = 25.0  # three changed answers in a hundred, where the gate allows five

    def __init__(self, info: OutputInfo, reason: str) -> None:
        super().__init__(info, reason)
        # A class or a token is picked, and is one of few. An amount is a real number that was rounded.
        is_amount = info.kind in "iu" and info.op in _ARITHMETIC and bool(info.shape) and info.bounds[1] > _MOST_CLASSES
        self.limits = (_AMOUNT_LIMIT if is_amount else AGREEMENT_LIMIT,)

    @staticmethod
    def fits(info: OutputInfo) -> bool:
        return info.kind != "f"

    @staticmethod
    def recognize(info: OutputInfo) -> str | None:
        return "it holds whole numbers, booleans or text"

    def signals(self, expected: Expected) -> Sequence[float]:
        return [as_array(expected.outputs[self.output])[0].size]

    def errors(self, expected: Expected, got: Outputs) -> Sequence[float]:
        (wanted, layout), (actual, new_layout) = as_array(expected.outputs[self.output]), as_array(got[self.output])
        changed = np.count_nonzero(wanted != actual) if layout == new_layout else wanted.size
        return [_NOISE_PER_DISAGREEMENT * changed]

    def figures(self, readings: Readings) -> list[TaskFigure]:
        return []
