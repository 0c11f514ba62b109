"""Which class an output picks, and what a changed pick is likely to cost."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from calib.objective.expected import Array

PROBABILITIES, LOGITS = "probabilities", "logits"
# Scores trade places at gaps below this share of the winner's lead over the average, however sure the model sounds.
_NEAR_TIE = 0.1
# Exporters mask logits with -1e4 or less.
_MASKED = -9e3
# Below the step of a 16-bit output, a probability of zero is rounding and not infinite surprise.
_LEAST_CHANCE = 2.0**-17


@dataclass(frozen=True)
class Decisions:
    """In one sample."""

    count: int = 0
    agreed: int = 0
    regret: float = 0.0
    """The probability that the float model gave its own picks, less what it gave the quantized model's."""
    scores: str | None = None
    """What the values are: probabilities, logits or neither."""


@dataclass(frozen=True)
class Choice:
    """How an output decides: along an axis, on which the highest wins. The first index wins a tie."""

    axis: int
    lowest: bool = False
    scores: str | None = None

    def rows(self, array: Array) -> Array | None:
        """One row for each decision, in which the highest wins. None if the axis offers no choice."""
        if not -array.ndim <= self.axis < array.ndim or array.shape[self.axis] < 2 or array.dtype.kind not in "fiu":
            return None
        rows = np.moveaxis(array, self.axis, -1).reshape(-1, array.shape[self.axis])
        rows = rows.astype(np.result_type(rows.dtype, np.float32), copy=False)
        return -rows if self.lowest else rows

    def chances(self, rows: Array) -> Array:
        return rows if self.scores == PROBABILITIES else softmax(rows)

    def compare(self, wanted: Array, got: Array) -> Decisions:
        rows, quantized_rows = self.rows(wanted), self.rows(got)
        if rows is None or quantized_rows is None:
            return Decisions()
        picks = quantized_rows.argmax(1)
        changed = rows.argmax(1) != picks
        regret = float(self.regrets(rows[changed], picks[changed]).sum()) if self.scores and changed.any() else 0.0
        return Decisions(len(rows), int(np.sum(~changed)), regret, self.scores)

    def regrets(self, rows: Array, picks: NDArray[np.intp]) -> Array:
        """If the float model's confidence is right, this is each pick's chance of losing a correct answer."""
        with np.errstate(all="ignore"):
            chances, places = self.chances(rows), np.arange(len(rows))
            lost = chances.max(1) - chances[places, picks]
            if self.scores != PROBABILITIES:
                lost *= rows.max(1) - rows[places, picks] > _NEAR_TIE * leads(rows)
        return np.asarray(np.nan_to_num(np.minimum(lost, 1)))

    def divergence(self, wanted: Array, got: Array) -> tuple[float, int]:
        """The sum over the decisions of the Kullback-Leibler divergence from float, in nats, and their number."""
        rows, quantized_rows = self.rows(wanted), self.rows(got)
        if rows is None or quantized_rows is None or wanted.shape != got.shape:
            return np.nan, 1
        with np.errstate(all="ignore"):
            if self.scores == PROBABILITIES:
                chances, gaps = (
                    rows,
                    np.log(np.maximum(rows, _LEAST_CHANCE) / np.maximum(quantized_rows, _LEAST_CHANCE)),
                )
            else:
                logs = _log_softmax(rows)
                chances, gaps = np.exp(logs), logs - _log_softmax(quantized_rows)
            return max(float(np.sum(chances * gaps, where=chances > 0, dtype=np.float64)), 0.0), len(rows)


@dataclass(frozen=True)
class Threshold(Choice):
    """Each value is a yes or a no of its own."""

    axis: int = -1

    def rows(self, array: Array) -> Array:
        yes = array.reshape(-1, 1).astype(np.result_type(array.dtype, np.float32), copy=False)
        return np.hstack([1 - yes if self.scores == PROBABILITIES else np.zeros_like(yes), yes])

    def regrets(self, rows: Array, picks: NDArray[np.intp]) -> Array:
        with np.errstate(all="ignore"):
            chances = self.chances(rows)
        return np.asarray(np.nan_to_num(chances.max(1) - chances[np.arange(len(rows)), picks]))


def place_of(label: int, scores: Array) -> int:
    """How many classes beat the label. A NaN beats it, and loses to all."""
    return int(np.sum(~(scores[:label] < scores[label])) + np.sum(~(scores[label + 1 :] <= scores[label])))


def leads(rows: Array) -> Array:
    """Each winner's lead over its row's average."""
    unmasked = rows > _MASKED
    return np.asarray(rows.max(1) - rows.sum(1, where=unmasked) / np.maximum(unmasked.sum(1), 1))


def centred(rows: Array) -> Array:
    """Without each row's mean, which a softmax ignores. Masks count as zero."""
    unmasked = rows > _MASKED
    means = rows.sum(1, where=unmasked, keepdims=True) / np.maximum(unmasked.sum(1, keepdims=True), 1)
    return np.where(unmasked, rows - means.astype(rows.dtype), 0)


def softmax(rows: Array) -> Array:
    powers = np.exp(rows - rows.max(1, keepdims=True))
    return np.asarray(powers / powers.sum(1, keepdims=True))


def _log_softmax(rows: Array) -> Array:
    shifted = rows - rows.max(1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(1, keepdims=True)))
