"""The gate's one confidence interval, for any figure that is a mean loss over samples.

It is the Bayesian bootstrap with one more sample at the bad end, as in Gaffke's bound. For right and wrong answers
that is Clopper and Pearson's interval, and with many samples it is Student's. Unlike Student's, neither end can move
towards a pass when a sample's loss grows.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

from calib.objective.results import EXACT_DB, Direction, TaskFigure

# What the interval assumes: samples that were not drawn are at most this many times as bad as the worst that was.
_UNSEEN_FACTOR = 2.0
# A 95% interval leaves this much out at each end.
_TAIL = 0.025
# With this many weightings, an end is exact to about 3% of its distance from the mean.
_WEIGHTINGS = 2000
# More samples are added up in groups, which vary as much together as their members do.
_MOST_GROUPS = 1024
_JACKKNIFE_GROUPS = 20


def decibels(signal: float, error: float) -> float:
    """The ratio of two energies, within plus and minus EXACT_DB."""
    if error == 0:
        return EXACT_DB
    if not signal > 0 or not math.isfinite(error):
        return -EXACT_DB
    return max(-EXACT_DB, min(EXACT_DB, 10 * (math.log10(signal) - math.log10(error))))


@dataclass(frozen=True)
class Scale:
    """How a mean loss is shown."""

    unit: str
    worse: Direction
    shown: Callable[[float], float]


PLAIN = Scale("", "higher", float)
SHARE = Scale("%", "higher", lambda loss: 100 * loss)
POINTS = Scale(" points", "higher", lambda loss: 100 * loss)
KEPT = Scale("%", "lower", lambda loss: 100 - 100 * loss)
AMPLITUDE = Scale("%", "higher", lambda energy: 100 * math.sqrt(energy))
DECIBELS = Scale(" dB", "lower", lambda energy: decibels(1, energy))


def estimate(
    name: str, scale: Scale, losses: ArrayLike, sizes: ArrayLike, *, unseen: float = 0.0, most: float = math.inf
) -> TaskFigure:
    """The sum of the samples' losses over the sum of their sizes, such as changed words over words.

    A sample that was not drawn may lose `unseen` even if no other lost anything, and at most `most` times its size.
    """
    lost, sized = np.asarray(losses, np.float64), np.broadcast_to(np.asarray(sizes, np.float64), np.shape(losses))
    count = int(np.count_nonzero(sized))
    if not np.isfinite(lost.sum() + sized.sum()):
        return TaskFigure(name, None, scale.unit, worse=scale.worse)
    if not count:
        return TaskFigure(name, None, scale.unit, worse=scale.worse, samples=0)
    size = float(sized.sum()) / count
    worst = min(max(_UNSEEN_FACTOR * lost.max(), unseen), most * size)
    best = max(_UNSEEN_FACTOR * min(lost.min(), 0), -most * size)
    groups = np.arange(len(lost)) % _MOST_GROUPS
    extra, weights = _weights(min(len(lost), _MOST_GROUPS))
    totals, wholes = (weights @ np.bincount(groups, values) for values in (lost, sized))
    mean = float(lost.sum() / sized.sum())
    least = min(float(np.quantile((totals + extra * best) / (wholes + extra * size), _TAIL)), mean)
    greatest = max(float(np.quantile((totals + extra * worst) / (wholes + extra * size), 1 - _TAIL)), mean)
    drawn = min(max(float(np.quantile(totals / wholes, 1 - _TAIL)), mean), greatest)
    low, high = sorted(map(scale.shown, (least, greatest)))
    share = (greatest - drawn) / (greatest - mean) if greatest > mean else 0.0
    return TaskFigure(name, scale.shown(mean), scale.unit, None, low, high, scale.worse, count, share)


def exact(name: str, scale: Scale, value: float, samples: int) -> TaskFigure:
    """A figure that is no mean, such as a worst case, and so has no interval."""
    return TaskFigure(name, value, scale.unit, None, value, value, scale.worse, samples)


def worst_of(figures: Sequence[TaskFigure]) -> TaskFigure:
    """One figure for several parts that must each be within a limit, such as columns or classes."""
    if missing := [figure for figure in figures if figure.value is None]:
        return missing[0]
    pick = max if figures[0].worse == "higher" else min
    value, low, high = (pick(getattr(figure, end) for figure in figures) for end in ("value", "low", "high"))
    widest = next(figure for figure in figures if (figure.high == high if pick is max else figure.low == low))
    return replace(widest, value=value, low=low, high=high)


def jackknife(name: str, count: int, lost: Callable[[NDArray[np.intp]], float]) -> TaskFigure:
    """For points lost of a score that is no mean, such as mAP. `lost` gives them for the samples at some positions.

    Leaving out one group of samples at a time shows what each group adds.
    """
    every, groups = np.arange(count), min(count, _JACKKNIFE_GROUPS)
    whole = lost(every)
    without = np.array([lost(every[every % groups != group]) for group in range(groups)] if groups > 1 else [whole])
    without = np.where(np.isfinite(without), without, whole)
    figure = estimate(name, POINTS, (whole + (groups - 1) * (without.mean() - without)) / 100, 1)
    return figure if figure.value is None else replace(figure, samples=count)


@lru_cache(4)
def _weights(groups: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """For the sample that was not drawn, and for the others. They are seeded, so that a verdict repeats."""
    evenly_spread = -np.log((np.arange(_WEIGHTINGS) + 0.5) / _WEIGHTINGS)
    return evenly_spread, np.random.default_rng(0).standard_exponential((_WEIGHTINGS, groups))
