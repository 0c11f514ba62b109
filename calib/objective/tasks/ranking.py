"""One score for each sample, by which samples are put in order."""

from dataclasses import replace

import numpy as np

from calib.objective.check import Limit, count_limit
from calib.objective.expected import Array, Expected, Outputs, real
from calib.objective.intervals import AMPLITUDE, KEPT, estimate, jackknife
from calib.objective.output_info import OutputInfo
from calib.objective.results import POINTS_LOST, SKILL, TaskFigure
from calib.objective.tasks.regression import ERROR, Regression
from calib.objective.tasks.task import Readings

RANKS, LABEL_RANKS = "Rank correlation", "Ranks on labels"
# Among fewer, one pair of close scores that trade places costs more than the limit allows.
_LEAST_SCORES = 10


class Ranking(Regression):
    name = "ranking"
    # An error of a fifth of the scores' spread costs two points of correlation.
    limits = count_limit("rank correlation", RANKS, 98.0), Limit("error", ERROR, 20.0)

    @staticmethod
    def fits(info: OutputInfo) -> bool:
        return info.is_real and info.row_width == 1

    @staticmethod
    def recognize(info: OutputInfo) -> str | None:
        if info.is_architecture("ForSequenceClassification") and info.config.get("problem_type") != "regression":
            return "config.json names a scorer of texts"
        takes_text = "input_ids" in info.expected[0].sample.feed
        return "it is one score for a text" if takes_text and info.is_named("logit|score") else None

    def note(self, expected: Expected, got: Outputs) -> Array | None:
        """For each item: its label or NaN, and both models' scores."""
        wanted, actual, label = real(expected.outputs[self.output]), real(got[self.output]), expected.sample.label
        labels = np.full(wanted.size, label if isinstance(label, int | float) else np.nan)
        return np.stack([labels, wanted.ravel(), actual.ravel()], 1) if wanted.shape == actual.shape else None

    def figures(self, readings: Readings) -> list[TaskFigure]:
        labels, wanted, got = np.concatenate([np.zeros((0, 3)), *readings.notes]).T
        figures = [readings.of_view(ERROR, 0, AMPLITUDE)]
        if len(np.unique(wanted)) >= _LEAST_SCORES:
            figures.insert(0, _spearman(RANKS, wanted, got))
        if np.isnan(labels).any() or len(np.unique(labels)) < 2:
            return figures

        def lost(some: Array) -> float:
            before, after = (_spearman("", labels[some], side[some]).value or 0 for side in (wanted, got))
            return before - after

        skill = _spearman(SKILL, labels, wanted)
        score = replace(_spearman(LABEL_RANKS, labels, got), float_value=skill.value)
        return [*figures, score, jackknife(POINTS_LOST, len(labels), lost), skill]


def _spearman(name: str, first: Array, second: Array) -> TaskFigure:
    """One less the correlation is half the mean squared distance between standardized ranks. Ties share their rank."""
    ranks = []
    for values in (first, second):
        _, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
        ranks.append((np.cumsum(counts) - counts / 2)[groups] - len(values) / 2)
    if not all(side.any() for side in ranks):
        return estimate(name, KEPT, np.ones(len(first)), 1)
    return estimate(name, KEPT, np.square(ranks[0] / ranks[0].std() - ranks[1] / ranks[1].std()) / 2, 1)
