"""Ways to choose a tensor's range. Each is a pure function of its histogram, and never widens what was seen."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from calib.numerics.formats import rounding_noise
from calib.numerics.histogram import Bins
from calib.numerics.schemes import Range, Scheme

Estimator = Callable[[Bins, Range, Scheme], Range]

# The percentile that Wu et al. (2020) found to suit the most networks.
KEPT_SHARE = 0.9999
# Eighths of an octave, down to a range that is one step of the widest.
_SHRINKS = np.geomspace(1, 2**-7, 57)
# TensorRT's calibrator has 2,048 bins for 256 levels.
_ENTROPY_BINS_PER_LEVEL = 8
# Enough that a tail is cut only where it is very thin. The search also tries 1, which is `mse`, and no clipping.
_CAUTIOUS_CLIP_WEIGHT = 30


def minmax(bins: Bins, seen: Range, scheme: Scheme) -> Range:
    return seen


def percentile(bins: Bins, seen: Range, scheme: Scheme) -> Range:
    """Cut an equal share of the values from each tail."""
    mass = np.cumsum(bins.counts) / bins.counts.sum()
    first, last = np.searchsorted(mass, [(1 - KEPT_SHARE) / 2, (1 + KEPT_SHARE) / 2])
    return Range(float(bins.lows[first]), float(bins.highs[last]))


def mse(bins: Bins, seen: Range, scheme: Scheme, clip_weight: float = 1) -> Range:
    """The least squared error, where an error from clipping counts `clip_weight` times one from rounding."""
    bins = bins.without_zeros()
    centres, counts = bins.centres, bins.counts.astype(np.float64)
    moments = [np.concatenate([[0], np.cumsum(counts * centres**power)]) for power in range(3)]

    def squared_distance(
        edge: NDArray[np.float64], start: NDArray[np.intp], stop: NDArray[np.intp]
    ) -> NDArray[np.float64]:
        count, total, squares = (moment[stop] - moment[start] for moment in moments)
        distance: NDArray[np.float64] = np.maximum(squares - 2 * edge * total + edge**2 * count, 0)
        return distance

    lows, highs = min(seen.low, 0) * _SHRINKS[:, None], max(seen.high, 0) * _SHRINKS[None, :]
    first, last = np.searchsorted(centres, lows), np.searchsorted(centres, highs, side="right")
    clipping = squared_distance(lows, np.zeros_like(first), first)
    clipping = clipping + squared_distance(highs, last, np.full_like(last, len(centres)))
    rounding = (moments[0][last] - moments[0][first]) * rounding_noise(_step(lows, highs, scheme))
    row, column = np.unravel_index(np.argmin(rounding + clip_weight * clipping), rounding.shape)
    return Range(max(seen.low, float(lows[row, 0])), min(seen.high, float(highs[0, column])))


def cautious_mse(bins: Bins, seen: Range, scheme: Scheme) -> Range:
    """Rounding errors average out in the next layer, while a clipped value is a large one that mattered."""
    return mse(bins, seen, scheme, clip_weight=_CAUTIOUS_CLIP_WEIGHT)


def entropy(bins: Bins, seen: Range, scheme: Scheme) -> Range:
    """The clipping whose 8-bit distribution diverges least (Kullback-Leibler) from the float one."""
    bins = bins.without_zeros()  # zero is exact at any scale, and its spike would drown the rest
    if scheme.bits > 8 or not len(bins.counts):
        return seen
    peak = max(-seen.low, seen.high)
    spans = [Range(max(min(seen.low, 0), -limit), min(max(seen.high, 0), limit)) for limit in peak * _SHRINKS[:41]]
    best = min(spans, key=lambda span: _divergence(bins, span, scheme))
    return Range(max(seen.low, best.low), min(seen.high, best.high))


def _divergence(bins: Bins, span: Range, scheme: Scheme) -> float:
    levels = max(1, round((span.high - span.low) / float(_step(np.array(span.low), np.array(span.high), scheme))))
    under = bins.below(np.linspace(*span, levels * _ENTROPY_BINS_PER_LEVEL + 1))
    inside = np.diff(under).reshape(levels, -1)
    if not inside.any():
        return np.inf
    clipped = inside.copy()
    clipped[0, 0] += under[0]
    clipped[-1, -1] += bins.counts.sum() - under[-1]
    used = clipped > 0
    # A level spreads what it holds evenly over those of its bins that are in use.
    coarse = np.broadcast_to(inside.sum(1, keepdims=True) / np.maximum(used.sum(1, keepdims=True), 1), used.shape)
    reference, candidate = clipped[used] / clipped.sum(), np.maximum(coarse[used], 1e-4) / clipped.sum()
    return float(np.sum(reference * np.log(reference / candidate)))


def _step(low: NDArray[np.float64], high: NDArray[np.float64], scheme: Scheme) -> NDArray[np.float64]:
    return np.maximum(-low, high) / scheme.highest if scheme.symmetric else (high - low) / (2**scheme.bits - 1)


ESTIMATORS: dict[str, Estimator] = {
    "minmax": minmax,
    "percentile": percentile,
    "entropy": entropy,
    "mse": mse,
    "cautious": cautious_mse,
}
