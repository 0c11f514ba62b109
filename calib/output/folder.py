"""A model that is a folder."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from calib.files import Outputs, check_outputs, not_ours, total_size
from calib.folders.layout import ModelFolder
from calib.folders.output import FolderWriter, GraphFile, draft_of, is_in_new
from calib.folders.web_config import variant_of
from calib.hub.card import with_section
from calib.job import Job, because
from calib.output.destination import QuantizedModel, foreign_rounding
from calib.report.report import Report
from calib.report.sharing import without_data
from calib.scratch import Scratch
from calib.strategies.strategy import Planned

ONE_GRAPH = because("encodings are for one graph, and this is a folder", "export_encodings", fix="Give its .onnx file.")
_NO_CARD = "The README.md in the new folder is yours, so the gate's figures were not added to it."


class FolderDestination:
    """`graphs` has each float graph that is to be replaced, with its files. `copied` overrules the usual side files."""

    def __init__(
        self, folder: ModelFolder, graphs: Mapping[Path, list[Path]], job: Job, copied: list[Path] | None = None
    ) -> None:
        job.refuse(ONE_GRAPH)
        self._writer, self._job = FolderWriter(folder, graphs, job.output, job.options.file_names, copied), job
        self._own_files = [*(file for files in graphs.values() for file in files), *folder.own_files()]
        self.path = self._writer.path

    def check(self) -> None:
        job = self._job
        self._writer.check(job.inputs, job.side_outputs)
        apart = [file for file in job.side_outputs if not is_in_new(file, self.path)]
        check_outputs(apart, [*self._own_files, *job.inputs])
        if foreign := foreign_rounding(job.save_plan):
            raise not_ours(foreign)

    def size_of(self, models: Mapping[Path, ir.Model]) -> int:
        with Scratch(self.path if self.path.is_dir() else self.path.parent) as scratch:
            return total_size(scratch / file for place in self._write(models, scratch).values() for file in place.files)

    def write(self, planned: Planned, outputs: Outputs) -> QuantizedModel:
        self._outputs, self._draft = outputs, outputs.folder(self.path)
        places = self._write(planned.build(), self._draft)
        self._writer.write_rest([*places.values()], self._draft)
        first, *others = places.values()
        graphs = {graph: self._draft / place.path for graph, place in places.items()}
        return QuantizedModel(graphs, self.path if others else self.path / first.path)

    def draft_of(self, file: Path) -> Path:
        return draft_of(file, self.path, self._draft, self._outputs)

    def describe(self, report: Report) -> Report:
        written = replace(report.comparison.quantized_model, folder=str(self.path))
        report = replace(report, comparison=replace(report.comparison, quantized_model=written))
        origin, notes = self._job.origin, self._writer.notes
        section = partial(with_section, report=without_data(report), origin=origin)
        if (origin or self._writer.card) and not self._writer.edit_card(section, self._draft, self._job.side_outputs):
            notes = [_NO_CARD, *notes]
        settings = {**report.settings, **({"source": str(origin)} if origin else {})}
        return replace(report, warnings=(*report.warnings, *notes), settings=settings)

    def close(self) -> list[str]:
        self._writer.supersede(self._outputs)
        return self._writer.notes

    def _write(self, models: Mapping[Path, ir.Model], folder: Path) -> dict[Path, GraphFile]:
        """All graphs are named as one variant, the narrowest, since a loader is told only one."""
        variant = min(map(variant_of, models.values()), key=lambda name: not name.startswith("q4"))
        return {graph: self._writer.write_graph(model, graph, variant, folder) for graph, model in models.items()}
