"""Decibels and confidence intervals."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from calib.objective.results import EXACT_DB, Rate

_Z = 1.959964  # two-sided 95%


def decibels(signal: float, error: float) -> float:
    """The ratio of two energies, within plus and minus EXACT_DB."""
    if error == 0:
        return EXACT_DB
    if not signal > 0 or not math.isfinite(error):
        return -EXACT_DB
    return max(-EXACT_DB, min(EXACT_DB, 10 * (math.log10(signal) - math.log10(error))))


def wilson(share: float, trials: float) -> tuple[float, float]:
    """Wilson's score interval, which stays honest at shares of 0 and 1."""
    pull = _Z**2 / trials
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    low, high = ((share + pull / 2 + side * half) / (1 + pull) for side in (-1, 1))
    return (0.0 if share == 0 else low), (1.0 if share == 1 else high)


def trials_needed(share: float, bound: float) -> int | None:
    """The trials after which an interval around `share` leaves `bound` out. None if no number would do."""
    if math.isclose(share, bound) or not 0 < bound < 1:
        return None
    return math.ceil(_Z**2 * bound * (1 - bound) / (share - bound) ** 2)


def surprise(share: ArrayLike, chance: float) -> NDArray[np.float64]:
    """Chernoff's exponent: n trials of this chance reach `share` with a probability under exp(-n * surprise)."""
    high = np.clip(share, chance, 1 - 1e-12)
    return np.asarray(high * np.log(high / chance) + (1 - high) * np.log((1 - high) / (1 - chance)))


def paired_interval(lost: int, gained: int, trials: int) -> tuple[float, float]:
    """An interval for (lost - gained) / trials: Bonett and Price's, which adds one to each kind of change."""
    down, up = (lost + 1) / (trials + 2), (gained + 1) / (trials + 2)
    half = _Z * math.sqrt((down + up - (down - up) ** 2) / (trials + 2))
    return max(-1.0, down - up - half), min(1.0, down - up + half)


def paired_trials_needed(variance: float, gap: float) -> int:
    """The trials after which `paired_interval` reaches no further than `gap`, given one trial's variance."""
    return math.ceil(_Z**2 * (variance + math.sqrt(variance**2 + 8 * gap**2 / _Z**2)) / (2 * gap**2))


@dataclass
class RateTally:
    """Hits among trials that come in groups, a group for each sample."""

    groups: int = 0
    hits: float = 0
    trials: int = 0
    _hits_squared: float = 0
    _trials_squared: int = 0
    _crossed: float = 0

    def add(self, hits: float, trials: int) -> None:
        self.groups += trials > 0
        self.hits += hits
        self.trials += trials
        self._hits_squared += hits * hits
        self._trials_squared += trials * trials
        self._crossed += hits * trials

    def rate(self) -> Rate | None:
        if not self.trials:
            return None
        share, independent = self.hits / self.trials, self._independent()
        low, high = wilson(share, independent)
        return Rate(100 * share, 100 * low, 100 * high, self.trials, independent)

    def _independent(self) -> float:
        """The number of independent trials that would vary as much as the groups do."""
        hits, trials = self.hits, self.trials
        if self.groups < 2 or hits in (0, trials):
            return float(self.groups)
        scatter = self._hits_squared * trials**2 - 2 * self._crossed * hits * trials + self._trials_squared * hits**2
        if scatter <= 0:
            return float(trials)
        estimate = hits * (trials - hits) * trials**2 / scatter * (self.groups - 1) / self.groups
        return float(min(trials, max(self.groups, estimate)))


def ratio_interval(parts: NDArray[np.float64], wholes: NDArray[np.float64]) -> tuple[float, float, float]:
    """The ratio of two sums over samples, and its interval, which is symmetric in decibels. NaN if a part is."""
    part, whole = float(np.sum(parts)), float(np.sum(wholes))
    if not (math.isfinite(part) and math.isfinite(whole)):
        return math.nan, math.nan, math.nan
    if not part or not whole:
        ratio = math.inf if part else 0.0
        return ratio, ratio, ratio
    count = np.count_nonzero(wholes)
    scatter = float(np.sum(np.square(parts / part - wholes / whole)))
    # One sample shows no spread, and is given about that of a sum which one sample dominates.
    factor = math.exp(_Z * (math.sqrt(scatter * count / (count - 1)) if count > 1 else 1))
    return part / whole, part / whole / factor, part / whole * factor
