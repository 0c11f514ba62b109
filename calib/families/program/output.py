"""Writing a program's graphs under the names that it opens."""

from collections.abc import Collection, Sequence
from pathlib import Path

from calib.errors import InputError
from calib.families.program.graphs import Graphs
from calib.families.program.quantizer import QuantizedGraph
from calib.files import Outputs, check_outputs
from calib.folders.layout import Layout, ModelFolder
from calib.folders.output import FolderWriter, GraphFile, draft_of, is_in_new
from calib.graph.files import model_files
from calib.jobs.float_model import FloatModel
from calib.jobs.graph_output import write_graph
from calib.jobs.output import ModelOutput

# Only the transformers.js layout names a file by its bits.
_ANY_BITS = 8


class FolderOutput:
    """The float folder's twin. calib cannot know which files the program reads, so it gets all but `private` ones."""

    def __init__(self, graphs: Graphs, output: str | Path | None, private: Sequence[Path]) -> None:
        self._graphs, self._output = graphs, output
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
        return FolderWriter(ModelFolder(root, Layout.OPTIMUM, {}, {}, {}), graphs, self._output, "same", copied)

    def check(self, inputs: list[Path], reports: Sequence[Path]) -> None:
        self._writer(self._graphs.paths).check(inputs, reports)
        check_outputs([file for file in reports if not is_in_new(file, self.path)], [*self._files, *inputs])

    def begin(self, outputs: Outputs) -> None:
        self._outputs, self._draft = outputs, outputs.folder(self.path)

    def write(self, graph: str, result: QuantizedGraph) -> Path:
        path = self._graphs.paths[graph]
        self._places[graph] = self._writer([graph]).write_graph(result.model, path, _ANY_BITS, self._draft)
        return self._draft / self._places[graph].path

    def finish(self, kept: Collection[str]) -> dict[str, Path]:
        """Copy the rest. The result has the copies of the `kept` graphs."""
        self._writer(self._places).write_rest(list(self._places.values()), _ANY_BITS, self._draft)
        return {name: self._draft / name for name in kept}

    def draft_of(self, report: Path) -> Path:
        return draft_of(report, self.path, self._draft, self._outputs)

    def close(self) -> None:
        self._writer(self._places).supersede(self._outputs)


class FileOutput:
    """For a program of which only one graph was named."""

    def __init__(self, graphs: Graphs, output: str | Path | None) -> None:
        source = FloatModel(graphs.given)
        self._files, self._target = source.files, ModelOutput(source, output, None, None)
        self.path = self._target.path

    def check(self, inputs: list[Path], reports: Sequence[Path]) -> None:
        self._target.check([*self._files, *inputs], reports)

    def begin(self, outputs: Outputs) -> None:
        self._outputs = outputs

    def write(self, graph: str, result: QuantizedGraph) -> Path:
        return write_graph(result.model, self.path, self._outputs, external=result.has_external_data)

    def finish(self, kept: Collection[str]) -> dict[str, Path]:
        return {}

    def draft_of(self, report: Path) -> Path:
        return self._outputs.file(report)

    def close(self) -> None:
        self._target.check_owners()


def open_output(graphs: Graphs, output: str | Path | None, private: Sequence[Path]) -> FolderOutput | FileOutput:
    return FolderOutput(graphs, output, private) if graphs.given.is_dir() else FileOutput(graphs, output)


def _own_files(graph: Path) -> list[Path]:
    """A damaged graph that the program never opens is copied like any other file."""
    try:
        return model_files(graph)
    except InputError:
        return [graph]
