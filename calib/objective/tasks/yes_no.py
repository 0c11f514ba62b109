"""A probability or logit that is a yes above one half, or a row of several such."""

from collections.abc import Sequence

import numpy as np

from calib.objective.check import Limit
from calib.objective.decisions import LOGITS, PROBABILITIES, SUREST, Threshold
from calib.objective.expected import Array, Expected, Outputs, energy, error_in, real
from calib.objective.intervals import PLAIN, estimate
from calib.objective.margins import MARGIN_LIMITS, Margins
from calib.objective.output_info import OutputInfo
from calib.objective.results import KL, TaskFigure
from calib.objective.tasks.task import Readings, Task
from calib.objective.tasks.tensor import VARIATION
from calib.objective.variation import Level

# Samples that all give the same answer need not be told apart more finely than this share of their logits' energy.
_LEAST_VARIATION = 0.1


class YesNo(Task):
    name = "yes-no"
    choice: Threshold
    # Scores may crowd around the threshold. If they are normal there, noise at 26 dB changes 1.6% of the answers.
    aim_db = 26.0
    # At 14 dB, 6% of such answers change, and a score can no longer be held against another threshold either.
    limits = (*MARGIN_LIMITS, Limit("variation", VARIATION, 14.0))
    takes_classes = True

    def __init__(self, info: OutputInfo, reason: str) -> None:
        super().__init__(info, reason)
        self.choice = Threshold(scores=PROBABILITIES if info.is_fraction else LOGITS)
        self._level = Level.of([self._logits(array) for array in info.arrays])
        # Among many labels, most are a no for any sample.
        rows = [self.choice.rows(array) for array in info.arrays]
        self._margins = Margins.of(self.choice, rows, has_background=info.row_width > 1)

    @staticmethod
    def recognize(info: OutputInfo) -> str | None:
        if not info.row_width:
            return None
        if info.config.get("problem_type") == "multi_label_classification" and info.is_named("logit"):
            return "config.json names a classifier of several labels"
        if info.row_width > 1 and info.labels and isinstance(info.labels[0], int):
            return None  # one class for each sample
        if info.op == "Sigmoid" and not info.is_named("box|coord|point|landmark"):
            return "a Sigmoid makes it"
        if info.row_width == 1 and info.labels and set(info.labels) <= {0, 1}:
            return "the samples are labelled 0 or 1"
        return "it is one probability" if info.row_width == 1 and info.is_fraction and info.is_named("prob") else None

    def signals(self, expected: Expected) -> Sequence[float]:
        logits = self._logits(expected.numbers(self.output))
        return [max(energy(self._level.removed(logits)), _LEAST_VARIATION * energy(logits))]

    def errors(self, expected: Expected, got: Outputs) -> Sequence[float]:
        return [energy(error_in(*(self._logits(real(side[self.output])) for side in (expected.outputs, got))))]

    def tallies(self, expected: Expected, got: Outputs) -> Sequence[float]:
        sides = real(expected.outputs[self.output]), real(got[self.output])
        return [*self._margins.tallies(*map(self.choice.rows, sides)), *self.choice.divergence(*sides)]

    def figures(self, readings: Readings) -> list[TaskFigure]:
        divergence = estimate(KL, PLAIN, *readings.tallies.T[-2:])
        return [*self._margins.figures(readings.tallies), divergence, readings.of_view(VARIATION, 0)]

    def _logits(self, array: Array) -> Array:
        if self.choice.scores == LOGITS:
            return array
        chances = np.clip(array, SUREST, 1 - SUREST)
        return np.asarray(np.log(chances / (1 - chances)))
