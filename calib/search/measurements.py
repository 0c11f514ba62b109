"""A graph's Hessians and sensitivities, each kept on disk as soon as it is known, and measured only if it is not."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from calib.collect.cache import Cache
from calib.collect.hessian_file import MatrixSensitivity, square_of, triangle_of
from calib.collect.hessians import Runs, SourceHessians, collect_hessians
from calib.errors import InputError
from calib.files import not_ours
from calib.graph.matrices import Matrix, MatrixGraph, by_source
from calib.numerics.weights import Floats
from calib.progress import Progress
from calib.runtime.machine import Machine
from calib.scratch import SCRATCH_PREFIX
from calib.search.divergence import measure_sensitivities

_KEPT_NAME = re.compile(rf"[0-9a-f]{{64}}\.npz|{re.escape(SCRATCH_PREFIX)}.*")


@dataclass(frozen=True)
class Measurements:
    graph: MatrixGraph
    runs: Runs
    cache: Cache
    """It has a folder, since the Hessians together can outweigh the model, and is named for the model and samples."""
    machine: Machine
    progress: Progress

    @cached_property
    def hessians(self) -> SourceHessians:
        sources = {matrix.source for matrix in self.graph.matrices if matrix.product}
        if missing := {name for name in sources if self._kept("hessian", name) is None}:
            for name, hessian in collect_hessians(self.graph, self.runs, missing, self.machine, self.progress):
                self._keep(triangle_of(hessian), "hessian", name)
        return SourceHessians(self.runs.rows, self._hessian)

    def sensitivity(self, matrices: list[Matrix]) -> MatrixSensitivity:
        if self.runs.logits is None or not matrices:
            return MatrixSensitivity(1, {})
        probes = len(self.runs.probes)
        # Matrices with one source share a rotation, so a group is measured whole.
        groups = [group for group in by_source(self.graph.matrices).values() if set(group) & set(matrices)]
        missing = [one for group in groups if any(self._kept(probes, m.name) is None for m in group) for one in group]
        if missing:
            found = measure_sensitivities(self.graph, self.runs, self.hessians, self.machine, self.progress, missing)
            for name, divergence, rows in found:
                self._keep(np.array([divergence, rows], np.float32), probes, name)
        kept = {matrix.name: self._read(probes, matrix.name).tolist() for matrix in matrices}
        return MatrixSensitivity(int(kept[matrices[0].name][1]), {name: pair[0] for name, pair in kept.items()})

    def _hessian(self, source: str) -> Floats:
        return square_of(self._read("hessian", source))

    def _keep(self, array: NDArray[np.float32], *key: object) -> None:
        self.cache.under(self.machine.provider, *key).arrays(1, np.float32, lambda: [array])

    def _read(self, *key: object) -> NDArray[Any]:
        return self.cache.under(self.machine.provider, *key).arrays(1, np.float32, self._lost)[0]

    def _kept(self, *key: object) -> NDArray[Any] | None:
        try:
            return self._read(*key)
        except InputError:
            return None

    def _lost(self) -> NoReturn:
        raise InputError(str(self.cache.folder), "a file that calib had just written in it is gone", "Run it again.")


@contextmanager
def checkpoint(folder: Path, *, resume: bool) -> Iterator[Cache]:
    """A cache that outlasts only a run that is cut short."""
    if os.path.lexists(folder):
        if (
            folder.is_symlink()
            or not folder.is_dir()
            or not all(_KEPT_NAME.fullmatch(f.name) for f in folder.iterdir())
        ):
            raise not_ours([folder])
        if not resume:
            shutil.rmtree(folder)
    try:
        yield Cache.open(str(folder))
    except InputError:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    shutil.rmtree(folder, ignore_errors=True)
