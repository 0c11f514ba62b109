"""Finding the few batches whose values are far beyond all the others'."""

import numpy as np
from numpy.typing import NDArray

from calib.collect.statistics import Statistics

GAP = 10
"""How many times larger than any ordinary batch an outlier is."""
_LEAST_BATCHES = 5
MOST_SHARE = 0.05
# One tensor can peak on a rare but proper sample. A broken sample shows in many.
_LEAST_TENSOR_SHARE = 0.25


def outlier_batches(statistics: Statistics) -> NDArray[np.bool_]:
    peaks = np.nan_to_num(np.abs(statistics.batch_ranges).max(axis=2))
    if len(peaks) < _LEAST_BATCHES or not peaks.size:
        return np.zeros(len(peaks), bool)
    votes, voters = np.zeros(len(peaks), int), 0
    for column in peaks.T:
        # A branch that few batches take says nothing about those batches.
        seen = np.sort(column[column > 0]).astype(np.float64)[::-1]
        if len(seen) < _LEAST_BATCHES:
            continue
        voters += 1
        top = seen[: max(1, int(len(seen) * MOST_SHARE)) + 1]
        if (gaps := np.flatnonzero(top[:-1] >= GAP * top[1:])).size:
            votes += column >= top[gaps[-1]]
    return votes >= max(1, voters * _LEAST_TENSOR_SHARE)
