"""A model that is one file."""

import os
from collections.abc import Iterable
from pathlib import Path

from calib.files import Outputs, check_outputs, not_ours, total_size
from calib.graph.files import INLINE_LIMIT
from calib.job import Job, because
from calib.output.destination import QuantizedModel, foreign_rounding
from calib.output.encodings import companions, own_companions, write_encodings
from calib.output.graph import data_path, write_graph
from calib.report.report import Report
from calib.rewrite.authorship import is_own, own_files
from calib.strategies.float_model import FloatModel
from calib.strategies.strategy import Planned


class FileDestination:
    """The files whose names calib makes up replace only calib's own."""

    def __init__(self, source: FloatModel, job: Job) -> None:
        job.refuse(
            because("only a model folder has file names to choose", "file_names", fix="Leave it out, and use -o.")
        )
        self.path = job.output or source.path.with_name(f"{source.path.stem}.int8.onnx")
        self._job, self._encodings, self._files = job, job.export_encodings, source.files
        # Float16 weights that stay in float double in size.
        self._may_have_data = len(source.files) > 1 or 2 * total_size(source.files) > INLINE_LIMIT

    def check(self) -> None:
        files = [self.path, data_path(self.path), *self._job.side_outputs]
        if self._encodings is not None:
            older, graph = companions(self._encodings)
            files += [self._encodings, older, graph, data_path(graph)]
        check_outputs(files, [*self._files, *self._job.inputs])
        self._check_owners()

    def write(self, planned: Planned, outputs: Outputs) -> QuantizedModel:
        self._outputs, external = outputs, len(self._files) > 1
        draft = write_graph(planned.build()[self._files[0]], self.path, outputs, external=external)
        self._may_have_data |= data_path(draft).exists()
        if self._encodings is not None and planned.with_fixed_ranges:
            write_encodings(planned.with_fixed_ranges(), self._encodings, outputs, external=external)
        return QuantizedModel({self._files[0]: draft}, self.path)

    def draft_of(self, file: Path) -> Path:
        return self._outputs.file(file)

    def describe(self, report: Report) -> Report:
        return report

    def close(self) -> list[str]:
        self._check_owners()  # during the long work, the user may have put a file there
        return []

    def _check_owners(self) -> None:
        taken = _existing([self.path] * (self._job.output is None) + [data_path(self.path)] * self._may_have_data)
        own = [*filter(is_own, taken)]
        own += own_files(self.path) if own != taken else []
        if self._encodings is not None:
            older, graph = companions(self._encodings)
            taken += _existing([older, graph] + [data_path(graph)] * self._may_have_data)
            own += own_companions(self._encodings)
        if foreign := [file for file in taken if file not in own] + foreign_rounding(self._job.save_plan):
            raise not_ours(foreign)


def _existing(files: Iterable[Path]) -> list[Path]:
    return [file for file in files if os.path.lexists(file)]
