"""Choosing each matrix's format by its measured sensitivity, with no run for each candidate."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from calib.collect.hessian_file import MatrixSensitivity
from calib.collect.hessians import SourceHessians
from calib.collect.statistics import Origin
from calib.encode.matrices import blank, encode_matrices
from calib.encode.mix import Rung, fit, relative_error
from calib.graph.matrices import Matrix, MatrixGraph
from calib.numerics.rounding import Format
from calib.numerics.weights import GridSpec
from calib.objective.thresholds import Thresholds
from calib.options import Options
from calib.plan.matrix_formats import menus_for
from calib.plan.matrix_plan import MatrixPlan
from calib.progress import Progress
from calib.rewrite.matrices import with_matrices
from calib.targets.cpu import PAIR_LIMIT
from calib.targets.table import TARGETS

SizeOf = Callable[[Mapping[Path, ir.Model]], int]
"""The bytes that some graphs take once they are written."""
# Fewer leave the widest layers' Hessians mostly guessed.
_ENOUGH_ROWS = 4096


class GreedyFit:
    def __init__(
        self, graph: MatrixGraph, origin: Origin, options: Options, limits: Thresholds, size_of: SizeOf
    ) -> None:
        self._graph, self._size_of, self._most_bytes = graph, size_of, limits.max_size
        self._menus = menus_for(graph.matrices, options, TARGETS[options.target])
        self._empty = MatrixPlan(origin, {}, {}, {name: menu.reason for name, menu in self._menus.items()})
        self.usual = {name: menu.usual for name, menu in self._menus.items() if menu.usual}
        self.must_mix = self._most_bytes is not None and self._size(self.usual) > self._most_bytes

    def plan(
        self,
        hessians: SourceHessians,
        sensitivity_of: Callable[[list[Matrix]], MatrixSensitivity],
        threads: int,
        progress: Progress,
    ) -> MatrixPlan:
        formats, reasons, matrices = self.usual, dict(self._empty.reasons), self._graph.matrices
        if self.must_mix and self._most_bytes is not None:
            sensitivity = sensitivity_of([matrix for matrix in matrices if self._menus[matrix.name].others])
            ladders = {one.name: self._ladder(one, sensitivity) for one in matrices if one.name in formats}
            formats = fit(ladders, self._most_bytes, self._size)
            for name in sensitivity.divergences:
                reasons[name] = (
                    reasons[name] or f"at 4 bits, it alone adds {sensitivity.of(name):.2g} to the KL divergence"
                )
        few = f"Calibrated on only {hessians.rows:,} tokens. Give {_ENOUGH_ROWS:,} or more for 4 bits to do well."
        notes = (few,) if hessians.rows < _ENOUGH_ROWS and any(form.bits == 4 for form in formats.values()) else ()
        spec = GridSpec(pair_limit=PAIR_LIMIT)
        rounded, rotations = encode_matrices(matrices, formats, hessians, spec, threads, progress)
        return replace(self._empty, rounded=rounded, rotations=rotations, reasons=reasons, notes=notes)

    def _ladder(self, matrix: Matrix, sensitivity: MatrixSensitivity) -> list[Rung[Format]]:
        forms = filter(None, (self.usual[matrix.name], *self._menus[matrix.name].others))
        rungs = (
            Rung(one, one.bytes(*matrix.shape), sensitivity.of(matrix.name) * relative_error(one)) for one in forms
        )
        return sorted(rungs, key=lambda rung: rung.bytes)

    def _size(self, formats: Mapping[str, Format]) -> int:
        rounded, rotations = blank(self._graph.matrices, formats)
        model = with_matrices(self._graph, replace(self._empty, rounded=rounded, rotations=rotations))
        return self._size_of({self._graph.path: model})
