"""The samples that suffer most, which an average over all of them hides."""

from array import array

import numpy as np

from calib.objective.intervals import decibels
from calib.objective.results import SampleComparison
from calib.objective.slices import DROWNED_DB

_LISTED = 5
# With fewer values than this, a sample's signal can be near zero by chance, and one changed decision can drown it.
_MANY = 8
# How far under the median a healthy model's hardest samples fall, and how much further by chance with few values.
_SPREAD_DB, _CHANCE_DB = 14.0, 60.0
# 80 dB under the typical sample, a signal is rounding.
_SILENT = 1e-8


class SampleTable:
    """Four numbers for each sample: the one part of a comparison that grows with the data."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._rows = array("d")

    def add(self, name: str, values: int, signal: float, error: float, max_error: float) -> None:
        self._names.append(name)
        self._rows.extend((values, signal / values, error / values, error / max_error**2 if error else 0))

    def worst(self, *, fractions: bool) -> tuple[tuple[SampleComparison, ...], int]:
        """The worst few, and how many of all are lost. `fractions`, such as probabilities, may rightly be near zero."""
        if not self._names:
            return (), 0
        values, signal, error, erring_values = np.array(self._rows).reshape(-1, 4).T
        typical = float(np.median(signal))
        speaks_for_itself = (values >= _MANY) & (signal > _SILENT * typical) & (not fractions)
        reference = np.where(speaks_for_itself, signal, np.maximum(signal, signal.mean() if fractions else typical))
        sqnr = np.array([decibels(*pair) for pair in zip(reference.tolist(), error.tolist(), strict=True)])
        median = float(np.median(sqnr))
        stands_out = sqnr < median - (_SPREAD_DB + _CHANCE_DB / values)
        lost = (sqnr < DROWNED_DB) & (stands_out | (median < DROWNED_DB)) & (reference > 0)
        if fractions:
            lost &= erring_values >= _MANY
        order = np.lexsort((sqnr, ~lost))[:_LISTED]
        return tuple(SampleComparison(self._names[i], float(sqnr[i]), bool(lost[i])) for i in order), int(lost.sum())
