"""Which class an output picks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.compare.options import CompareOptions

# A winner is clear when its lead over the runner-up is this share of its lead over the average class.
_CLEAR_LEAD = 0.2


def score_rows(array: NDArray[Any], options: CompareOptions) -> NDArray[np.float64] | None:
    """One row for each decision, in which the highest wins. None if the axis offers no choice."""
    axis = options.argmax_axis
    if not -array.ndim <= axis < array.ndim or array.shape[axis] < 2 or array.dtype.kind not in "fiu":
        return None
    rows = np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis]).astype(np.float64, copy=False)
    return -rows if options.argmin else rows


def count_agreement(wanted: NDArray[np.float64], got: NDArray[np.float64]) -> tuple[tuple[int, int], tuple[int, int]]:
    """Hits and trials among all rows, then among those with a clear winner. The first index wins a tie."""
    rows, winners = np.arange(len(wanted)), wanted.argmax(1)
    same = winners == got.argmax(1)
    best, others = wanted[rows, winners], wanted.copy()
    others[rows, winners] = -np.inf
    with np.errstate(invalid="ignore", over="ignore"):
        average = wanted.mean(1)
        if not np.isfinite(average).all():
            finite = np.isfinite(wanted)
            average = wanted.sum(1, where=finite) / finite.sum(1)
        clear = best - others.max(1) > _CLEAR_LEAD * np.abs(best - average)
    return (int(same.sum()), len(same)), (int(same[clear].sum()), int(clear.sum()))


def place_of(label: int, scores: NDArray[np.float64]) -> int:
    """How many classes beat the label. A NaN loses to all."""
    if np.isnan(scores[label]):
        return len(scores)
    return int(np.sum(~(scores[:label] < scores[label])) + np.sum(~(scores[label + 1 :] <= scores[label])))
