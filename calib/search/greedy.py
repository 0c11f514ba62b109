"""Choosing each matrix's format by its measured sensitivity, with no run for each candidate.

The matrices' costs add up, and so, nearly, do their divergences. Bytes go where they buy the most. Every other limit
has a price, which rises until the choice meets it.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from calib.collect.hessian_file import MatrixSensitivity
from calib.collect.statistics import Origin
from calib.encode.matrices import blank
from calib.encode.mix import Rung, fit, relative_error
from calib.graph.held import held_bytes
from calib.graph.matrices import MatrixGraph
from calib.job import Job
from calib.numerics.rounding import Format
from calib.plan.matrix_costs import matrix_cost, time_beside
from calib.plan.matrix_formats import menus_for
from calib.plan.matrix_plan import MatrixPlan
from calib.plan.server import Server
from calib.rewrite.matrices import with_matrices

SizeOf = Callable[[Mapping[Path, ir.Model]], int]
"""The bytes that some graphs take once they are written."""
Formats = dict[str, Format]
"""By the matrix's name. One that is not here stays in float."""
Costs = NDArray[np.float64]
"""The fields of `MatrixCost`, and then the KL divergence."""

_BYTES, _MEMORY, _STEP, _REQUEST, _DIVERGENCE = range(5)
# A fifth more time is worth a divergence of 0.01, which is where one starts to be noticed.
_TIME_PRICE = 0.05
# With an aim, accuracy beyond it is still kept where that is nearly free: the same 0.01 for a fiftieth more time.
_AIMED_DIVERGENCE_PRICE = 0.1
# A limit's price starts too low to change any choice. All its rises together multiply it by about a billion.
_FIRST_PRICE, _PRICE_RISE, _MOST_RISES = 1e-4, 1.1, 220
# Above this share of its float size, a model would hardly be quantized.
_MOST_OF_FLOAT = 0.5


class GreedyFit:
    def __init__(self, graph: MatrixGraph, origin: Origin, job: Job, size_of: SizeOf) -> None:
        options, limits = job.options, job.thresholds
        self.graph, self.job, self._size_of, self._wants_size = graph, job, size_of, options.optimize == "size"
        self.server = Server(options)
        menus, rates = menus_for(graph.matrices, options, self.server.target), self.server.rates
        reasons = {name: menu.reason for name, menu in menus.items()}
        self.empty = MatrixPlan(origin, self.server.target, reasons, standard_ops=options.standard_ops)
        self._offers = {name: (menu.usual, *menu.others) for name, menu in menus.items()}
        self._costs = {
            matrix.name: np.array([matrix_cost(matrix, form, rates) for form in self._offers[matrix.name]], np.float64)
            for matrix in graph.matrices
        }
        self.usual = self._formats(dict.fromkeys(menus, 0))
        self.undecided = [matrix for matrix in graph.matrices if menus[matrix.name].others]
        """Those whose sensitivity a choice needs."""

        in_float = np.sum([matrix_cost(matrix, None, rates) for matrix in graph.matrices], 0)
        self._usual_costs = np.sum([costs[0] for costs in self._costs.values()], 0)
        self._largest = max(self._usual_costs[_BYTES], _MOST_OF_FLOAT * in_float[_BYTES])
        self.limits = np.array([math.inf if one is None else one for one in (limits.max_size, limits.max_memory)])
        # What the matrices may take, once the rest of the model has had its share.
        self._room = np.full(4, math.inf)
        self._room[:2] = self.limits - (self.measured(self._with_blank_weights(self.usual)) - self._usual_costs[:2])
        self._beside = time_beside(graph, rates)
        self._float_step = in_float[_STEP] + self._beside
        if limits.min_speedup:
            step = self._float_step / limits.min_speedup - self._beside
            # Accuracy is not given up for a speed that is out of reach.
            self._room[_STEP] = step if step >= self._least(_STEP) else math.inf
        if any(self._least(cost) > self._room[cost] for cost in (_BYTES, _MEMORY)):
            self.undecided = []  # even the smallest is too large, so there is nothing to measure
        self.must_mix = bool((self._usual_costs > self._room).any())

    def choose(self, sensitivity: MatrixSensitivity, most_divergence: float | None = None) -> Formats:
        """With no limit on the divergence, the most accurate that fits. With one, the fastest, or the smallest."""
        tables = {
            name: np.column_stack([costs, [sensitivity.of(name) * _error(form) for form in self._offers[name]]])
            for name, costs in self._costs.items()
        }
        for name, table in tables.items() if most_divergence is None else ():
            # Accuracy comes first then: a format pays for being slower than 8 bits, and earns nothing by being faster.
            wide = [not place or (form is not None and form.bits == 8) for place, form in enumerate(self._offers[name])]
            table[:, _REQUEST] = np.maximum(table[:, _REQUEST], table[wide, _REQUEST].min())
        room = np.append(self._room, math.inf if most_divergence is None else most_divergence)
        room[_BYTES] = min(room[_BYTES], self._largest)
        while True:
            places = self._cheapest(tables, room)
            formats, predicted = self._formats(places), _total(tables, places)[:2]
            excess = self.measured(self._with_blank_weights(formats)) - self.limits
            if (excess <= 0).all() or (predicted > room[:2])[excess > 0].any():
                return formats
            room[:2] = np.where(excess > 0, predicted - excess, room[:2])  # the formats' nodes differ in size too

    def divergence(self, formats: Formats, sensitivity: MatrixSensitivity) -> float:
        """As `choose` foretells it."""
        return sum(sensitivity.of(name) * _error(form) for name, form in formats.items())

    def foretold_costs(self, formats: Formats) -> tuple[int, float]:
        """The matrices' bytes, and the time of a decoding step over the float model's."""
        costs = np.sum([matrix_cost(one, formats.get(one.name), self.server.rates) for one in self.graph.matrices], 0)
        return int(costs[_BYTES]), float((costs[_STEP] + self._beside) / self._float_step)

    def under(self, job: Job) -> "GreedyFit":
        return GreedyFit(self.graph, self.empty.origin, job, self._size_of)

    def measured(self, plan: MatrixPlan) -> NDArray[np.int64]:
        """The size and the memory of the whole model, each only if it has a limit."""
        has_size, has_memory = np.isfinite(self.limits)
        if not (has_size or has_memory):
            return np.zeros(2, np.int64)
        model = with_matrices(self.graph, plan)
        memory = held_bytes(model) if has_memory else 0
        return np.array([self._size_of({self.graph.path: model}) if has_size else 0, memory])

    def _cheapest(self, tables: Mapping[str, Costs], room: Costs) -> dict[str, int]:
        # One limit on bytes is filled exactly, by the greedy fit. The others are met by raising their prices.
        filled = _MEMORY if np.isfinite(self.limits).tolist() == [False, True] else _BYTES
        prices = np.where(np.isfinite(room), _FIRST_PRICE, 0)
        prices[filled], prices[_BYTES if self._wants_size else _REQUEST] = 0, _TIME_PRICE
        if not self._wants_size:
            prices[_DIVERGENCE] = _AIMED_DIVERGENCE_PRICE if np.isfinite(room[_DIVERGENCE]) else 1
        prices[:_DIVERGENCE] /= self._usual_costs
        for _ in range(_MOST_RISES):
            ladders = {
                name: [*map(Rung, range(len(table)), table[:, filled].tolist(), (table @ prices).tolist())]
                for name, table in tables.items()
            }
            places = fit(ladders, room[filled], lambda places: int(_total(tables, places)[filled]))
            is_over = _total(tables, places) > room
            if is_over[filled] or not is_over.any():
                break
            prices[is_over] *= _PRICE_RISE
        return places

    def _least(self, cost: int) -> float:
        return float(sum(costs[:, cost].min() for costs in self._costs.values()))

    def _formats(self, places: Mapping[str, int]) -> Formats:
        return {name: form for name, place in places.items() if (form := self._offers[name][place])}

    def _with_blank_weights(self, formats: Formats) -> MatrixPlan:
        rounded, rotations = blank(self.graph.matrices, formats if np.isfinite(self.limits).any() else {})
        return replace(self.empty, rounded=rounded, rotations=rotations)


def _error(form: Format | None) -> float:
    return relative_error(form) if form else 0.0


def _total(tables: Mapping[str, Costs], places: Mapping[str, int]) -> Costs:
    return np.array([tables[name][place] for name, place in places.items()]).sum(0)  # type: ignore[no-any-return]
