"""A probability or logit that is a yes above one half, or a row of several such."""

from collections.abc import Sequence

import numpy as np

from calib.objective.clues import Clues
from calib.objective.decisions import LOGITS, PROBABILITIES, Threshold
from calib.objective.expected import Array, Expected, Outputs, energy, error_in, real
from calib.objective.results import KL, TaskFigure
from calib.objective.tasks.task import Readings, Standard, Task, mean_figure
from calib.objective.tasks.tensor import VARIATION
from calib.objective.variation import Level

# An 8-bit probability cannot be surer than this, and no decision needs it to be.
_SUREST = 1 / 256
# Samples that all give the same answer need not be told apart more finely than this share of their logits' energy.
_LEAST_VARIATION = 0.1


class YesNo(Task):
    name = "yes-no"
    choice: Threshold
    # Scores may crowd around the threshold. If they are normal there, noise at 26 dB changes 1.6% of the answers.
    aim_db = 26.0
    # At 14 dB, 6% of such answers change, and a score can no longer be held against another threshold either.
    standards = (Standard("variation", VARIATION, limit=14.0, healthy=20.0),)

    def __init__(self, clues: Clues, reason: str) -> None:
        super().__init__(clues, reason)
        self.choice = Threshold(scores=PROBABILITIES if clues.is_fraction else LOGITS)
        self._level = Level.of([self._logits(array) for array in clues.arrays])

    @staticmethod
    def recognize(clues: Clues) -> str | None:
        if not clues.row_width:
            return None
        if clues.config.get("problem_type") == "multi_label_classification" and clues.is_named("logit"):
            return "config.json names a classifier of several labels"
        if clues.row_width > 1 and clues.labels and isinstance(clues.labels[0], int):
            return None  # one class for each sample
        if clues.op == "Sigmoid" and not clues.is_named("box|coord|point|landmark"):
            return "a Sigmoid makes it"
        if clues.row_width == 1 and clues.labels and set(clues.labels) <= {0, 1}:
            return "the samples are labelled 0 or 1"
        return (
            "it is one probability" if clues.row_width == 1 and clues.is_fraction and clues.is_named("prob") else None
        )

    def signals(self, expected: Expected) -> Sequence[float]:
        logits = self._logits(expected.numbers(self.output))
        return [max(energy(self._level.removed(logits)), _LEAST_VARIATION * energy(logits))]

    def errors(self, expected: Expected, got: Outputs) -> Sequence[float]:
        return [energy(error_in(*(self._logits(real(side[self.output])) for side in (expected.outputs, got))))]

    def note(self, expected: Expected, got: Outputs) -> tuple[float, int]:
        return self.choice.divergence(real(expected.outputs[self.output]), real(got[self.output]))

    def figures(self, readings: Readings) -> list[TaskFigure]:
        return [mean_figure(KL, readings.notes), readings.sqnr(VARIATION, 0)]

    def _logits(self, array: Array) -> Array:
        if self.choice.scores == LOGITS:
            return array
        chances = np.clip(array, _SUREST, 1 - _SUREST)
        return np.asarray(np.log(chances / (1 - chances)))
