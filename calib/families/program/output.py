"""Writing a program's graphs under the names that it opens."""

from collections.abc import Collection, Sequence
from pathlib import Path

from calib.errors import InputError
from calib.families.program.graphs import Graphs
from calib.files import Outputs, check_outputs, not_ours
from calib.folders.layout import Layout, ModelFolder
from calib.folders.output import FolderWriter, GraphFile, draft_of, is_in_new
from calib.graph.files import model_files
from calib.job import Job
from calib.output.destination import QuantizedModel, foreign_rounding
from calib.report.report import Report
from calib.strategies.strategy import Planned

# Only the transformers.js layout names a file by its bits.
_ANY_VARIANT = "q8"


class TwinFolder:
    """The float folder's twin. calib cannot know which files the program reads, so it gets all but `private` ones."""

    def __init__(self, graphs: Graphs, job: Job, private: Sequence[Path]) -> None:
        self._graphs, self._job = graphs, job
        self._files = graphs.files(
            [path for path in private if not graphs.given.resolve().is_relative_to(path.resolve())]
        )
        self._owned = {name: _own_files(path) for name, path in graphs.paths.items()}
        self._places: dict[str, GraphFile] = {}
        self.path = self._writer(()).path

    def _writer(self, replaced: Collection[str]) -> FolderWriter:
        root, paths = self._graphs.given, self._graphs.paths
        needed = {file for name, files in self._owned.items() if name not in replaced for file in files}
        gone = {file for name in replaced for file in self._owned[name]} - needed
        # Two graphs may share a file of weights, and two quantized ones cannot.
        counts = [file for files in self._owned.values() for file in files]
        graphs = {paths[name]: [file for file in self._owned[name] if counts.count(file) == 1] for name in replaced}
        copied = [file.relative_to(root) for file in self._files if file not in gone]
        return FolderWriter(ModelFolder(root, Layout.OPTIMUM, {}, {}, {}), graphs, self._job.output, "same", copied)

    def check(self) -> None:
        job = self._job
        self._writer(self._graphs.paths).check(job.inputs, job.side_outputs)
        check_outputs(
            [file for file in job.side_outputs if not is_in_new(file, self.path)], [*self._files, *job.inputs]
        )
        if foreign := foreign_rounding(job.save_plan):
            raise not_ours(foreign)

    def write(self, planned: Planned, outputs: Outputs) -> QuantizedModel:
        self._outputs, self._draft = outputs, outputs.folder(self.path)
        names = {path: name for name, path in self._graphs.paths.items()}
        for path, model in planned.build().items():
            self._places[names[path]] = self._writer([names[path]]).write_graph(model, path, _ANY_VARIANT, self._draft)
        self._writer(self._places).write_rest(list(self._places.values()), self._draft)
        graphs = {self._graphs.paths[name]: self._draft / place.path for name, place in self._places.items()}
        return QuantizedModel(graphs, self.path)

    def draft_of(self, file: Path) -> Path:
        return draft_of(file, self.path, self._draft, self._outputs)

    def describe(self, report: Report) -> Report:
        return report

    def close(self) -> list[str]:
        self._writer(self._places).supersede(self._outputs)
        return []


def _own_files(graph: Path) -> list[Path]:
    """A damaged graph that the program never opens is copied like any other file."""
    try:
        return model_files(graph)
    except InputError:
        return [graph]
