"""Which class an output picks, and what a changed pick is likely to cost."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.objective.options import CompareOptions

Rows = NDArray[np.float64]

# Features and coordinates trade places at gaps below this share of the winner's lead over the average.
_NEAR_TIE = 0.1
# Read as logits, an embedding gives its winner less probability than this, and pixel coordinates a longer lead.
_LEAST_CONFIDENCE, _LONGEST_LEAD = 0.1, 50.0
_MASKED = -9e3
_SAMPLED_ROWS = 8


@dataclass(frozen=True)
class Decisions:
    """In one sample."""

    count: int = 0
    agreed: int = 0
    regret: float = 0.0
    """The probability that the float model gave its own picks, less what it gave the quantized model's."""
    scores: str | None = None
    """What the values look like: "probabilities", "logits" or neither."""


def score_rows(array: NDArray[Any], options: CompareOptions) -> Rows | None:
    """One row for each decision, in which the highest wins. None if the axis offers no choice."""
    axis = options.argmax_axis
    if not -array.ndim <= axis < array.ndim or array.shape[axis] < 2 or array.dtype.kind not in "fiu":
        return None
    rows = np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis]).astype(np.float64, copy=False)
    return -rows if options.argmin else rows


def compare_decisions(wanted: NDArray[Any], got: NDArray[Any], options: CompareOptions) -> Decisions:
    """The first index wins a tie."""
    rows, quantized_rows = score_rows(wanted, options), score_rows(got, options)
    if rows is None or quantized_rows is None:
        return Decisions()
    picks = quantized_rows.argmax(1)
    changed = rows.argmax(1) != picks
    with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
        scores = _kind_of_scores(rows, is_width=wanted.ndim > 3 and options.argmax_axis == -1)
        regret = _regret(rows[changed], picks[changed], scores) if changed.any() else 0.0
    return Decisions(len(rows), int(np.sum(~changed)), regret, scores)


def place_of(label: int, scores: NDArray[np.float64]) -> int:
    """How many classes beat the label. A NaN beats it, and loses to all."""
    return int(np.sum(~(scores[:label] < scores[label])) + np.sum(~(scores[label + 1 :] <= scores[label])))


def _kind_of_scores(rows: Rows, *, is_width: bool) -> str | None:
    some = rows[:: -(-len(rows) // _SAMPLED_ROWS)]
    if some.min() >= 0 and np.abs(some.sum(1) - 1).max() < 0.01:
        return "probabilities"
    if is_width or not _leads(some).mean() <= _LONGEST_LEAD:
        return None
    return "logits" if _softmax(some).max(1).mean() >= _LEAST_CONFIDENCE else None


def _regret(rows: Rows, picks: NDArray[np.intp], scores: str | None) -> float:
    """If the float model's confidence is right, this is the number of correct answers lost."""
    chances, places = rows if scores == "probabilities" else _softmax(rows), np.arange(len(rows))
    lost = chances.max(1) - chances[places, picks]
    if scores != "probabilities":
        lost = lost[rows.max(1) - rows[places, picks] > _NEAR_TIE * _leads(rows)]
    return float(np.nansum(np.minimum(lost, 1)))


def _leads(rows: Rows) -> Rows:
    """Each winner's lead over its row's average."""
    unmasked = rows > _MASKED
    return np.asarray(rows.max(1) - rows.sum(1, where=unmasked) / unmasked.sum(1))


def _softmax(rows: Rows) -> Rows:
    powers = np.exp(rows - rows.max(1, keepdims=True))
    return np.asarray(powers / powers.sum(1, keepdims=True))
