"""Each output's error over a stream of samples."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from calib.objective.difference import Difference
from calib.objective.expected import Array
from calib.objective.intervals import DECIBELS, KEPT, Scale, decibels, estimate, exact
from calib.objective.quantities import Quantity
from calib.objective.results import AGREEMENT, Fault, OutputComparison, Rate, SampleComparison, TaskFigure
from calib.objective.slices import LOST_DB, SliceTally, merge_slices, weakest_slices
from calib.objective.units import Units, pooled

SQNR, COSINE = "SQNR", "Cosine"
_POINTS, _LISTED = 1600, 5
_COSINE_SCALE = Scale("", "lower", lambda loss: max(1 - loss, -1))
# With fewer values than this, a sample's signal can be near zero by chance, and one changed decision can drown it.
_MANY_VALUES = 8
# 80 dB under the typical sample, a signal is rounding.
_SILENT = 1e-8
# A chance that is smaller than the interval's own tail counts as none.
_LEAST_RISK = 0.025


class OutputTally:
    def __init__(self) -> None:
        self._first: Difference | None = None
        self._max_error = self._largest_shift = 0.0
        self._closest_call = math.inf
        self._fractions = True
        self._scores: str | None = None
        self._faults: dict[str, Fault] = {}
        self._slices: SliceTally | None = None
        self._rows = array("d")
        self._points: list[list[tuple[float, float]]] = []
        self._samples, self._point_stride = 0, 1

    def add(self, sample: str, found: Difference) -> None:
        if self._first is None or 0 in self._first.shape:
            self._first = found
        self._add_points(found.points)
        self._samples += 1
        decisions = found.decisions
        self._rows.extend(
            (found.values, found.signal, found.error, found.quantized_energy, decisions.changed, decisions.count)
        )
        self._max_error = max(self._max_error, found.max_error)
        self._fractions &= found.fractions
        if decisions.count:
            self._scores = decisions.scores
            self._closest_call = min(self._closest_call, decisions.closest_call)
            self._largest_shift = max(self._largest_shift, decisions.largest_shift)
        if found.fault:
            kind, detail = found.fault
            fault = self._faults.get(kind, Fault(kind, 0, sample, detail))
            self._faults[kind] = replace(fault, samples=fault.samples + 1)
        if found.slices is not None:
            self._slices = found.slices if self._slices is None else merge_slices(self._slices, found.slices)

    @property
    def risk(self) -> float:
        """The chance that an answer changes whose margin is anywhere under the narrowest that the samples had."""
        if self._largest_shift >= self._closest_call:
            return 1.0
        chance = self._largest_shift / self._closest_call
        return chance if chance >= _LEAST_RISK else 0.0

    def result(
        self, name: str, samples: Sequence[str], units: Units, quantities: Sequence[Quantity] = ()
    ) -> tuple[OutputComparison, dict[str, TaskFigure]]:
        assert self._first is not None
        rows = np.array(self._rows).reshape(self._samples, -1)
        values, signal, error, energy, changed, decisions = pooled(units, rows).T
        figures, sqnr, cosine = [], None, None
        if values.any() and "non-finite" not in self._faults:
            figures += _closeness(signal, error, energy, int(np.count_nonzero(values)))
            sqnr, cosine = (figure.value for figure in figures)
        if decisions.any():
            figures.append(estimate(AGREEMENT, KEPT, changed, decisions, unseen=self.risk, most=1))
        worst_samples, lost_samples = ((), 0) if self._first.discrete else self._worst(samples, rows)
        comparison = OutputComparison(
            name=name,
            dtype=self._first.dtype,
            shape=self._first.shape,
            discrete=self._first.discrete,
            samples=self._samples,
            values=int(values.sum()),
            sqnr_db=sqnr,
            cosine=cosine,
            max_error=None if sqnr is None else self._max_error,
            agreement=Rate.of(figures[-1], int(decisions.sum())) if decisions.any() else None,
            scores=self._scores,
            estimated_drop=None,
            faults=tuple(self._faults.values()),
            slices=weakest_slices(self._slices or {}, quantities),
            worst_samples=worst_samples,
            lost_samples=lost_samples,
            points=tuple(point for points in self._points for point in points),
        )
        return comparison, {figure.name: figure for figure in figures}

    def _worst(self, samples: Sequence[str], rows: Array) -> tuple[tuple[SampleComparison, ...], int]:
        """The worst few, and how many of all are lost. Fractions, such as probabilities, may rightly be near zero."""
        filled = np.flatnonzero(rows[:, 0])
        if not len(filled):
            return (), 0
        values = rows[filled, 0]
        signal, error = rows[filled, 1] / values, rows[filled, 2] / values
        typical = float(signal.mean() if self._fractions else np.median(signal))
        speaks_for_itself = (values >= _MANY_VALUES) & (signal > _SILENT * typical) & (not self._fractions)
        reference = np.where(speaks_for_itself, signal, np.maximum(signal, typical))
        sqnr = np.array([decibels(*pair) for pair in zip(reference.tolist(), error.tolist(), strict=True)])
        # One changed answer drowns a row of probabilities, however long it is.
        telling = np.where(rows[filled, 5] > 0, rows[filled, 5], values) if self._fractions else values
        lost = (sqnr < LOST_DB) & (telling >= _MANY_VALUES) & (reference > 0)
        order = np.lexsort((sqnr, ~lost))[:_LISTED]
        return tuple(SampleComparison(samples[filled[i]], float(sqnr[i]), bool(lost[i])) for i in order), int(
            lost.sum()
        )

    def _add_points(self, points: list[tuple[float, float]]) -> None:
        """Keep those of evenly spaced samples, however many come."""
        if self._samples % self._point_stride == 0:
            self._points.append(points)
            if len(self._points) * max(len(points), 1) > _POINTS and len(self._points) % 2 == 0:
                self._points, self._point_stride = self._points[::2], 2 * self._point_stride


def _closeness(signal: Array, error: Array, energy: Array, samples: int) -> list[TaskFigure]:
    """One less the cosine is half the squared distance between the two outputs, once each has length 1."""
    with np.errstate(all="ignore"):
        lengths = np.sqrt(signal.sum()) * np.sqrt(energy.sum())
        if not 0 < lengths < math.inf:
            sqnr = exact(SQNR, DECIBELS, decibels(signal.sum(), error.sum()), samples)
            return [sqnr, exact(COSINE, _COSINE_SCALE, float(not error.any()), samples)]
        sizes = signal / signal.sum()
        distances = (sizes + energy / energy.sum() - (signal + energy - error) / lengths) / 2
    distances = np.where(error.any(), np.maximum(distances, 0), 0)
    return [estimate(SQNR, DECIBELS, error, signal), estimate(COSINE, _COSINE_SCALE, distances, sizes)]
