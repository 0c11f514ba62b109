"""Error in each slice of an output, which an average over the whole of it hides."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from calib.objective.intervals import decibels
from calib.objective.quantities import ALIVE, LONGEST_AXIS, Quantity
from calib.objective.results import SliceComparison

Floats = NDArray[np.float64]

LOST_DB = 3.0
"""Under this the error has half the signal's energy. A zeroed signal scores 0 dB."""
_NOISY_SHARE = 10 ** (-LOST_DB / 10)
# Scores that are mostly near zero are held to what probabilities are.
_QUANTITY_DB = 6.0
# A slice with one value in a sample is often near zero, and drowns there in any model. One output in 100 may alarm.
_CHANCE_OF_NOISY, _FALSE_ALARMS = 1 / 3, 0.01
_LISTED, _LISTED_RUNS = 5, 4


@dataclass(frozen=True)
class AxisTally:
    """One entry for each index along an axis."""

    signal: Floats
    error: Floats
    peak: Floats
    alive: NDArray[np.int32]
    """The samples in which the slice held something."""
    noisy: NDArray[np.int32]
    """Those among them in which the error drowned it."""

    def __add__(self, other: "AxisTally") -> "AxisTally":
        peak = np.maximum(self.peak, other.peak)
        return AxisTally(
            self.signal + other.signal,
            self.error + other.error,
            peak,
            self.alive + other.alive,
            self.noisy + other.noisy,
        )


SliceTally = dict[tuple[int, int], AxisTally]
"""By rank and axis."""


def tally_slices(signal: Floats, error: Floats, peak: float) -> SliceTally:
    """From one sample's squared values and squared errors, and its largest magnitude."""
    tallies = {}
    for axis, size in enumerate(signal.shape):
        if 1 < size <= LONGEST_AXIS:
            others = tuple(other for other in range(signal.ndim) if other != axis)
            signals, errors, peaks = signal.sum(others), error.sum(others), np.sqrt(signal.max(others))
            alive = peaks > ALIVE * min(1.0, peak)
            noisy = alive & (errors > _NOISY_SHARE * signals)
            tallies[signal.ndim, axis] = AxisTally(
                signals, errors, peaks, alive.astype(np.int32), noisy.astype(np.int32)
            )
    return tallies


def merge_slices(first: SliceTally, second: SliceTally) -> SliceTally:
    """An axis whose length varies has no fixed meaning at an index, and is dropped."""
    shared = [key for key in first if key in second and len(first[key].peak) == len(second[key].peak)]
    return {key: first[key] + second[key] for key in shared}


def weakest_slices(tallies: SliceTally, quantities: Sequence[Quantity]) -> tuple[SliceComparison, ...]:
    found: dict[str, SliceComparison] = {}
    for (rank, axis), tally in tallies.items():
        groups = [q.members for q in quantities if (q.rank, q.axis, len(q.members)) == (rank, axis, len(tally.peak))]
        for members, lost in _candidates(tally, [np.flatnonzero(g) for g in groups if tally.peak[g].max() > ALIVE]):
            index = ", ".join(_runs(members) if other == axis else ":" for other in range(rank))
            sqnr = decibels(float(tally.signal[members].sum()), float(tally.error[members].sum()))
            found.setdefault(index, SliceComparison(f"[{index}]", sqnr, float(tally.peak[members].max()), lost))
    return tuple(sorted(found.values(), key=lambda part: (not part.lost, part.sqnr_db))[:_LISTED])


def _candidates(tally: AxisTally, quantities: Sequence[NDArray[np.intp]]) -> Iterator[tuple[NDArray[np.intp], bool]]:
    lost = (tally.error > _NOISY_SHARE * tally.signal) & _beyond_chance(tally)
    for members in quantities:
        if decibels(float(tally.signal[members].sum()), float(tally.error[members].sum())) < _QUANTITY_DB:
            lost[members] = True
        elif not lost[members].any():
            yield members, False
    if lost.any():
        yield np.flatnonzero(lost), True
    often_alive = np.flatnonzero((2 * tally.alive > tally.alive.max()) & ~lost)
    if len(often_alive):
        yield often_alive[[np.argmax(tally.error[often_alive] / tally.signal[often_alive])]], False


def _beyond_chance(tally: AxisTally) -> NDArray[np.bool_]:
    """Whether each slice drowns more often than the unluckiest of so many healthy ones would."""
    chance = _CHANCE_OF_NOISY
    share = np.clip(tally.noisy / np.maximum(tally.alive, 1), chance, 1 - 1e-12)
    chernoff_exponent = share * np.log(share / chance) + (1 - share) * np.log((1 - share) / (1 - chance))
    return np.asarray(tally.alive * chernoff_exponent > math.log(len(share) / _FALSE_ALARMS))


def _runs(members: NDArray[np.intp]) -> str:
    edges = [0, *(np.flatnonzero(np.diff(members) > 1) + 1), len(members)]
    runs = [f"{members[a]}" if b - a == 1 else f"{members[a]}:{members[b - 1] + 1}" for a, b in pairwise(edges)]
    if len(runs) == 1:
        return runs[0]
    return "{" + ", ".join(runs[:_LISTED_RUNS]) + (", ..." if len(runs) > _LISTED_RUNS else "") + "}"
