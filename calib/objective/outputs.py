"""Each output's error over a stream of samples."""

import math
from collections.abc import Sequence
from dataclasses import replace

from calib.objective.difference import Difference
from calib.objective.intervals import RateTally, decibels
from calib.objective.quantities import Quantity
from calib.objective.results import Fault, OutputComparison
from calib.objective.slices import SliceTally, merge_slices, weakest_slices
from calib.objective.worst import SampleTable

_POINTS = 1600


class OutputTally:
    def __init__(self) -> None:
        self._first: Difference | None = None
        self._samples = self._values = 0
        self._signal = self._error = self._quantized_energy = self._max_error = 0.0
        self._fractions = True
        self._agreement, self._regret = RateTally(), RateTally()
        self._scores: str | None = None
        self._faults: dict[str, Fault] = {}
        self._slices: SliceTally | None = None
        self._table = SampleTable()
        self._points: list[list[tuple[float, float]]] = []
        self._point_stride = 1

    def add(self, sample: str, found: Difference) -> None:
        if self._first is None or 0 in self._first.shape:
            self._first = found
        self._add_points(found.points)
        self._samples += 1
        self._values += found.values
        self._signal += found.signal
        self._error += found.error
        self._quantized_energy += found.quantized_energy
        self._max_error = max(self._max_error, found.max_error)
        self._fractions &= found.fractions
        if found.decisions.count:
            self._agreement.add(found.decisions.agreed, found.decisions.count)
            self._regret.add(found.decisions.regret, found.decisions.count)
            self._scores = found.decisions.scores
        if found.fault:
            kind, detail = found.fault
            fault = self._faults.get(kind, Fault(kind, 0, sample, detail))
            self._faults[kind] = replace(fault, samples=fault.samples + 1)
        if found.slices is not None:
            self._slices = found.slices if self._slices is None else merge_slices(self._slices, found.slices)
        if found.values and not found.discrete:
            self._table.add(sample, found.values, found.signal, found.error, found.max_error)

    def result(self, name: str, quantities: Sequence[Quantity] = ()) -> OutputComparison:
        assert self._first is not None
        worst_samples, lost_samples = self._table.worst(fractions=self._fractions)
        measurable = self._values and "non-finite" not in self._faults
        return OutputComparison(
            name=name,
            dtype=self._first.dtype,
            shape=self._first.shape,
            discrete=self._first.discrete,
            samples=self._samples,
            values=self._values,
            sqnr_db=decibels(self._signal, self._error) if measurable else None,
            cosine=self._cosine() if measurable else None,
            max_error=self._max_error if measurable else None,
            agreement=self._agreement.rate(),
            scores=self._scores,
            estimated_drop=self._regret.rate() if self._scores else None,
            faults=tuple(self._faults.values()),
            slices=weakest_slices(self._slices or {}, quantities),
            worst_samples=worst_samples,
            lost_samples=lost_samples,
            points=tuple(point for points in self._points for point in points),
        )

    def _cosine(self) -> float:
        if self._error == 0:
            return 1.0
        lengths = math.sqrt(self._signal) * math.sqrt(self._quantized_energy)
        if not 0 < lengths < math.inf:
            return 0.0
        return max(-1.0, min(1.0, (self._signal + self._quantized_energy - self._error) / 2 / lengths))

    def _add_points(self, points: list[tuple[float, float]]) -> None:
        """Keep those of evenly spaced samples, however many come."""
        if self._samples % self._point_stride == 0:
            self._points.append(points)
            if len(self._points) * max(len(points), 1) > _POINTS and len(self._points) % 2 == 0:
                self._points, self._point_stride = self._points[::2], 2 * self._point_stride
