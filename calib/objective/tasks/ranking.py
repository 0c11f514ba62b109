"""One score for each sample, by which samples are put in order."""

import math

import numpy as np

from calib.objective.clues import Clues
from calib.objective.expected import Array, Expected, Outputs, real
from calib.objective.results import TaskFigure
from calib.objective.tasks.regression import Regression
from calib.objective.tasks.task import Readings, Standard, points_lost

RANKS, LABEL_RANKS = "Rank correlation", "Ranks on labels"
_LEAST_SCORES = 4


class Ranking(Regression):
    name = "ranking"
    standards = (Standard("rank correlation", RANKS, limit=98.0, healthy=99.0, broken=70.0),)

    @staticmethod
    def fits(clues: Clues) -> bool:
        return clues.is_real and clues.row_width == 1

    @staticmethod
    def recognize(clues: Clues) -> str | None:
        if clues.is_architecture("ForSequenceClassification") and clues.config.get("problem_type") != "regression":
            return "config.json names a scorer of texts"
        takes_text = "input_ids" in clues.expected[0].sample.feed
        return "it is one score for a text" if takes_text and clues.is_named("logit|score") else None

    def note(self, expected: Expected, got: Outputs) -> Array | None:
        """For each item: its label or NaN, and both models' scores."""
        wanted, actual, label = real(expected.outputs[self.output]), real(got[self.output]), expected.sample.label
        labels = np.full(wanted.size, label if isinstance(label, int | float) else np.nan)
        return np.stack([labels, wanted.ravel(), actual.ravel()], 1) if wanted.shape == actual.shape else None

    def figures(self, readings: Readings) -> list[TaskFigure]:
        labels, wanted, got = np.concatenate([np.zeros((0, 3)), *readings.notes]).T
        # Among few samples, one swapped near-tie costs several points. The error's size says what to expect of many.
        noise = readings.sqnr(RANKS, 0)
        if noise.value is None:
            return [TaskFigure(RANKS, None, "%")]
        mean, low, high = (100 / math.sqrt(1 + 10 ** (-(db or 0) / 10)) for db in (noise.value, noise.low, noise.high))
        found = _spearman(wanted, got) if len(np.unique(wanted)) >= _LEAST_SCORES else mean
        figures = [TaskFigure(RANKS, found, "%", low=min(low, found), high=max(high, found))]
        if not np.isnan(labels).any() and len(np.unique(labels)) > 1:
            lost = points_lost(len(labels), lambda i: _spearman(labels[i], wanted[i]) - _spearman(labels[i], got[i]))
            figures += [TaskFigure(LABEL_RANKS, _spearman(labels, got), "%", _spearman(labels, wanted)), lost]
        return figures


def _spearman(first: Array, second: Array) -> float:
    """In per cent. Ties share their mean rank."""
    ranks = []
    for values in (first, second):
        _, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
        ranks.append((np.cumsum(counts) - counts / 2)[groups])
    return 100 * float(np.corrcoef(ranks[0], ranks[1])[0, 1]) if all(np.ptp(side) for side in ranks) else 0.0
