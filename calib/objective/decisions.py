"""Which class an output picks, by what margin, and what a changed pick is likely to cost."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from calib.objective.expected import Array

PROBABILITIES, LOGITS = "probabilities", "logits"
# Exporters mask logits with -1e4 or less.
MASKED = -9e3
# Below the step of a 16-bit output, a probability of zero is rounding and not infinite surprise.
_LEAST_CHANCE = 2.0**-17
# An 8-bit probability cannot be surer than this, and no decision needs it to be.
SUREST = 1 / 256


@dataclass(frozen=True)
class Decisions:
    """In one sample."""

    count: int = 0
    changed: int = 0
    closest_call: float = 0.0
    """The float model's narrowest margin. Zero where there are answers and no scores."""
    largest_shift: float = 0.0
    """The furthest that a margin moved."""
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
        margins, shifts = self.margins(rows, quantized_rows)
        changed = int(np.sum(rows.argmax(1) != quantized_rows.argmax(1)))
        # Two models that agree exactly cannot part even at a tie.
        closest = float(margins.min()) if shifts.any() else math.inf
        return Decisions(len(rows), changed, closest, float(np.nan_to_num(shifts.max(), nan=math.inf)), self.scores)

    def margins(self, rows: Array, quantized_rows: Array) -> tuple[Array, Array]:
        """In logits: how far the float model's pick leads its best rival, and how far that lead has moved."""
        winners = np.arange(len(rows)), rows.argmax(1)

        def lead(scores: Array) -> Array:
            is_chance = self.scores == PROBABILITIES
            logits = np.log(np.maximum(scores, SUREST)) if is_chance else np.maximum(scores, MASKED)
            own, logits[winners] = logits[winners], -np.inf
            return np.asarray(own - logits.max(1), np.float64)

        with np.errstate(all="ignore"):
            before, after = lead(rows), lead(quantized_rows)
            is_plain = np.isfinite(before)
            return np.where(is_plain, before, np.inf), np.where(is_plain, np.abs(after - before), 0)

    def regrets(self, rows: Array, picks: NDArray[np.intp]) -> Array:
        """If the float model's confidence is right, this is each pick's chance of losing a correct answer."""
        changed, lost = rows.argmax(1) != picks, np.zeros(len(rows))
        with np.errstate(all="ignore"):
            chances = self.chances(rows[changed])
            lost[changed] = chances.max(1) - chances[np.arange(len(chances)), picks[changed]]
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


def place_of(label: int, scores: Array) -> int:
    """How many classes beat the label. A NaN beats it, and loses to all."""
    return int(np.sum(~(scores[:label] < scores[label])) + np.sum(~(scores[label + 1 :] <= scores[label])))


def leads(rows: Array) -> Array:
    """Each winner's lead over its row's average."""
    unmasked = rows > MASKED
    return np.asarray(rows.max(1) - rows.sum(1, where=unmasked) / np.maximum(unmasked.sum(1), 1))


def centred(rows: Array) -> Array:
    """Without each row's mean, which a softmax ignores. Masks count as zero."""
    unmasked = rows > MASKED
    means = rows.sum(1, where=unmasked, keepdims=True) / np.maximum(unmasked.sum(1, keepdims=True), 1)
    return np.where(unmasked, rows - means.astype(rows.dtype), 0)


def softmax(rows: Array) -> Array:
    powers = np.exp(rows - rows.max(1, keepdims=True))
    return np.asarray(powers / powers.sum(1, keepdims=True))


def _log_softmax(rows: Array) -> Array:
    shifted = rows - rows.max(1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(1, keepdims=True)))
