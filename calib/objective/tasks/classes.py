"""Scores of classes, of which the highest wins: once for a sample, or once for each of its tokens."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from calib.objective.check import Limit
from calib.objective.decisions import LOGITS, PROBABILITIES, Choice, centred, leads, softmax
from calib.objective.expected import Array, Expected, Outputs, energy, error_in, real
from calib.objective.intervals import PLAIN, estimate
from calib.objective.margins import MARGIN_LIMITS, Margins
from calib.objective.output_info import OutputInfo
from calib.objective.results import KL, TaskFigure
from calib.objective.tasks.task import AIM_DB, Readings, Task
from calib.objective.variation import Level

# From each sample: enough to tell what the values are, without a softmax over a whole vocabulary of positions.
_SAMPLED_ROWS = 64
# Pixel coordinates, read as logits, give the winner a longer lead than this.
_LONGEST_LEAD = 50.0
# Standard normal values, read as logits, leave the winner short of this share of the way from chance to certainty.
_SURE_SHARE = 0.45
# Among many classes, it is enough that the winner has 10%, and twenty times what chance would give it.
_LEAST_CONFIDENCE, _TIMES_CHANCE = 0.1, 20
# In this many samples, a classifier's winner would have changed.
_ENOUGH_TO_CHANGE = 8
# With samples of one class, logits hardly vary, and need not be told apart more finely than this share of their energy.
_LEAST_VARIATION = 0.05
# A language model at this divergence changes one top token in five, and its perplexity rises by a tenth.
KL_LIMIT, _AIM_KL = Limit("kl", KL, 0.1), 0.02
_CLASSIFIERS = r"For\w*Classification|ForMultipleChoice|ForCausalLM|LMHead|ForMaskedLM|ForCTC|ForConditionalGeneration"


def sampled_rows(info: OutputInfo, choice: Choice) -> Array:
    """Some rows from each sample, masks and all."""
    each = (choice.rows(real(one.outputs[info.name])) for one in info.expected)
    return np.concatenate([rows[:: -(-len(rows) // _SAMPLED_ROWS)] for rows in each if rows is not None and len(rows)])


def choice_on(info: OutputInfo, axis: int) -> Choice:
    rows = sampled_rows(info, Choice(axis))
    adds_to_one = info.is_fraction and np.abs(rows.sum(1) - 1).max() < 0.01 and not info.options.argmin
    return Choice(axis, info.options.argmin, PROBABILITIES if adds_to_one else LOGITS)


def _choice(info: OutputInfo) -> Choice | None:
    axis, shape = info.options.argmax_axis, info.shape
    if not info.is_real or not -len(shape) <= axis < len(shape):
        return None
    if axis == -1 and len(shape) > 2 and info.row_width > 1:
        axis = int(np.argmax(shape[1:])) + 1  # as in [N, classes, 1, 1]
    return choice_on(info, axis) if info.is_fixed(axis) and shape[axis] > 1 else None


def _decides_once(info: OutputInfo) -> bool:
    return len(info.shape) == 1 or info.row_width > 1


def sign_of_scores(info: OutputInfo) -> str | None:
    choice, labels = _choice(info), info.labels
    if choice is None or info.op == "TopK":
        return None
    if choice.scores == PROBABILITIES:
        return "its rows add up to 1"
    if info.op == "LogSoftmax":
        return "a LogSoftmax makes it"
    if info.config.get("problem_type") == "regression":
        return None
    if labels and not any(isinstance(label, int) for label in labels):
        return None
    if info.is_named("logit"):
        return "config.json names a classifier" if info.is_architecture(_CLASSIFIERS) else "its name says logits"
    if info.options.argmin or info.options.argmax_axis != -1:
        return "--argmin or --argmax-axis was given"
    if labels and _decides_once(info) and all(isinstance(label, int) for label in labels):
        return "the samples have classes as labels"
    return "its values look like logits" if _look_like_logits(sampled_rows(info, choice)) else None


def _look_like_logits(rows: Array) -> bool:
    with np.errstate(all="ignore"):
        confidence, chance = float(softmax(rows).max(1).mean()), 1 / rows.shape[1]
        if not leads(rows).mean() <= _LONGEST_LEAD:
            return False
    is_settled = len(rows) >= _ENOUGH_TO_CHANGE and np.ptp(rows.argmax(1)) == 0
    if is_settled and rows.shape[1] * _LEAST_CONFIDENCE < _TIMES_CHANCE:
        return False  # a few quantities, of which one is always the largest
    return confidence >= min(chance + _SURE_SHARE * (1 - chance), max(_LEAST_CONFIDENCE, _TIMES_CHANCE * chance))


class Classes(Task):
    name = "classes"
    limits: tuple[Limit, ...] = MARGIN_LIMITS
    takes_classes: ClassVar[bool] = True
    choice: Choice

    def __init__(self, info: OutputInfo, reason: str) -> None:
        super().__init__(info, reason)
        choice = _choice(info)
        assert choice is not None
        self.choice = choice
        self._level = Level.of([centred(self._rows(array)) for array in info.arrays])
        samples = [self._chosen_rows(one, one.outputs) for one in info.expected]
        self._margins = Margins.of(choice, samples, has_background=not self.takes_classes)

    @staticmethod
    def fits(info: OutputInfo) -> bool:
        return _choice(info) is not None

    @staticmethod
    def recognize(info: OutputInfo) -> str | None:
        return sign_of_scores(info) if _decides_once(info) or info.options.argmax_axis != -1 else None

    def signals(self, expected: Expected) -> Sequence[float]:
        """The scores as they are, and logits without the offsets that a softmax ignores and that all samples share."""
        output = expected.numbers(self.output)
        if self.choice.scores == PROBABILITIES:
            return [energy(output), 0.0]
        rows = centred(self._rows(output))
        return [energy(output), max(energy(self._level.removed(rows)), _LEAST_VARIATION * energy(rows))]

    def errors(self, expected: Expected, got: Outputs) -> Sequence[float]:
        error = error_in(expected.outputs[self.output], got[self.output])
        if self.choice.scores == PROBABILITIES:
            return [energy(error), 0.0]
        rows = self._rows(error)
        return [energy(error), energy(rows - rows.mean(1, keepdims=True))]

    def tallies(self, expected: Expected, got: Outputs) -> Sequence[float]:
        is_alike = real(expected.outputs[self.output]).shape == real(got[self.output]).shape
        rows = [self._chosen_rows(expected, outputs) if is_alike else None for outputs in (expected.outputs, got)]
        return [*self._margins.tallies(*rows), *self._divergence(expected, got)]

    def figures(self, readings: Readings) -> list[TaskFigure]:
        return [*self._margins.figures(readings.tallies), estimate(KL, PLAIN, *readings.tallies.T[-2:])]

    def _divergence(self, expected: Expected, got: Outputs) -> tuple[float, int]:
        return self.choice.divergence(real(expected.outputs[self.output]), real(got[self.output]))

    def _chosen_rows(self, expected: Expected, outputs: Outputs) -> Array:
        """Without those for padding, which nobody reads."""
        array, mask = real(outputs[self.output]), expected.sample.feed.get("attention_mask")
        is_masked = mask is not None and array.shape[:-1] == mask.shape and self.choice.axis == -1
        return self._rows(array[mask != 0] if is_masked else array)

    def _rows(self, array: Array) -> Array:
        rows = self.choice.rows(array)
        return np.zeros((0, 2)) if rows is None else rows


class Tokens(Classes):
    """With so many decisions, divergence is steady enough to steer by, and small errors add up over a text."""

    name = "tokens"
    takes_classes = False

    def __init__(self, info: OutputInfo, reason: str) -> None:
        super().__init__(info, reason)
        # Rounding a probability to zero costs divergence and changes no answer.
        if self.choice.scores == LOGITS:
            self.limits = (*self.limits, KL_LIMIT)

    @staticmethod
    def recognize(info: OutputInfo) -> str | None:
        return sign_of_scores(info) if len(info.shape) in (2, 3) and not _decides_once(info) else None

    def signals(self, expected: Expected) -> Sequence[float]:
        decisions = len(self._rows(real(expected.outputs[self.output])))
        return [*super().signals(expected), decisions * _AIM_KL * 10 ** (AIM_DB / 10)]

    def errors(self, expected: Expected, got: Outputs) -> Sequence[float]:
        divergence = self._divergence(expected, got)[0] if self.choice.scores == LOGITS else 0.0
        return [*super().errors(expected, got), divergence]
