"""What the calibration samples show of a graph's matrices. Nothing that the cache holds is measured again."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from calib.collect.cache import Cache
from calib.collect.hessian_file import UNMEASURED, MatrixSensitivity
from calib.collect.hessians import Runs, SourceHessians, collect_hessians
from calib.graph.edit import Editor
from calib.graph.matrices import Matrix, MatrixGraph
from calib.graph.walk import name_of
from calib.plan.half import fits_half
from calib.plan.matrix_plan import MatrixPlan
from calib.progress import Progress
from calib.rewrite.matrices import with_matrices
from calib.runtime.machine import Machine
from calib.runtime.stages import run_stagewise, stage_session
from calib.search.divergence import Likeliest, measure_sensitivities

# Other inputs may reach further than the probes, in either direction.
_HALF_MARGINS = (1 / 4, 4)


@dataclass(frozen=True)
class Measurements:
    runs: Runs
    cache: Cache
    """It has a folder, and is named for the model, the samples and the provider."""
    machine: Machine
    progress: Progress
    resumable: bool = False

    @cached_property
    def hessians(self) -> SourceHessians:
        return collect_hessians(self.runs, self.cache, self.machine, self.progress, resumable=self.resumable)

    def sensitivity(self, matrices: list[Matrix], *, if_known: bool = False) -> MatrixSensitivity:
        """With `if_known`, nothing is measured. Unless the cache has them all, they are then taken to matter alike."""
        runs = self.runs
        if runs.logits is None or not matrices:
            return UNMEASURED
        files = {matrix.name: self.cache.under(len(runs.probes), matrix.name) for matrix in runs.graph.matrices}
        kept = {matrix.name: found[0] for matrix in matrices if (found := files[matrix.name].load(1, np.float32))}
        # Matrices with one source share a rotation, so a group is measured whole.
        sources = {matrix.source for matrix in matrices if matrix.name not in kept}
        if sources and if_known:
            return UNMEASURED
        if missing := [matrix for matrix in runs.graph.matrices if matrix.source in sources]:
            measured = measure_sensitivities(self._probed, runs.probes, self.hessians, missing, self.machine)
            for done, (name, *pair) in enumerate(measured, 1):
                kept[name] = np.array(pair, np.float32)
                files[name].save([kept[name]])
                self.progress("Measuring each layer's sensitivity", done, len(missing))
        rows = int(kept[matrices[0].name][1])
        return MatrixSensitivity(rows, {matrix.name: float(kept[matrix.name][0]) for matrix in matrices})

    def divergence(self, plan: MatrixPlan) -> float:
        """Of the whole plan, for each row of the probes."""
        session = stage_session(with_matrices(self._probed, plan), self.machine.provider)
        logits = (session.run(probe)[session.outputs[0]] for probe in self.runs.probes)
        total = sum(map(Likeliest.divergence, self._expected, logits))
        return total / sum(len(one.chances) for one in self._expected)

    def fitting_half(self, plan: MatrixPlan) -> frozenset[str]:
        """The matrices in blocks whose kernels take and give only numbers that float16 holds."""
        model = with_matrices(self._probed, plan)
        names = {name for name, rounded in plan.rounded.items() if rounded.format.scales_blocks}
        kernels = [node for node in model.graph if node.name in names and node.domain]
        editor, peaks = Editor(model), {}
        for node in kernels:
            sizes = (editor.op(model.graph, "Abs", value) for value in (node.inputs[0], node.outputs[0]))
            peaks[name_of(node)] = [editor.op(model.graph, "ReduceMax", size, keepdims=0) for size in sizes]
            model.graph.outputs.extend(peaks[name_of(node)])
        session = stage_session(model, self.machine.provider)
        seen = [session.run(probe) for probe in self.runs.probes]
        found = {name: [max(run[name_of(one)] for run in seen) for one in pair] for name, pair in peaks.items()}
        return frozenset(
            name for name, pair in found.items() if all(map(fits_half, np.outer(pair, _HALF_MARGINS).ravel()))
        )

    @cached_property
    def _probed(self) -> MatrixGraph:
        return self.runs.graph.giving({self.runs.logits}) if self.runs.logits else self.runs.graph

    @cached_property
    def _expected(self) -> list[Likeliest]:
        outputs = run_stagewise(self._probed.model, self._probed.widths, self.runs.probes, self.machine)
        return [Likeliest(values[self.runs.logits or ""]) for values in outputs]
