"""Writing a program's graphs under the names that it opens, with the files that it needs and no others."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from calib.errors import InputError
from calib.families.program.graphs import ProgramGraphs
from calib.families.program.recording import Recording
from calib.folders.layout import Layout, ModelFolder
from calib.folders.output import FolderWriter, GraphFile
from calib.folders.side_files import check_may_publish, side_files
from calib.graph.files import model_files
from calib.job import Job
from calib.output.folder import FolderDestination
from calib.report.report import Report


class TwinFolder(FolderDestination):
    """It starts with the graphs and what known loaders read. Names are relative to the float folder."""

    def __init__(self, graphs: ProgramGraphs, job: Job, private: Iterable[Path]) -> None:
        """`private` are the data, the labels and the reports, which may lie in the float folder."""
        self.root = root = graphs.given
        self._source = ModelFolder(root, Layout.OPTIMUM, {}, {}, {})
        self._private = {_place(path) for path in private} - {root.resolve(), *root.resolve().parents}
        self._owned = {path: _own_files(path) for path in graphs.paths.values()}
        super().__init__(self._source, self._owned, job)
        known = side_files(self._source, self._owned)
        self._side_files = {name for name in known if not self.is_private(name)}
        self._places: dict[Path, GraphFile] = {}
        self._arrange(self._owned)

    def is_private(self, name: Path) -> bool:
        place = _place(self.root / name)
        return not self._private.isdisjoint([place, *place.parents])

    def files_read(self, recordings: Iterable[Recording]) -> list[Path]:
        """By Python, but for the data. A cache or a log that the program writes itself may hold the user's data."""
        recordings = list(recordings)
        read = {name for one in recordings for name in one.read} - {name for one in recordings for name in one.written}
        return [name for name in map(Path, sorted(read)) if (self.root / name).is_file() and not self.is_private(name)]

    def add(self, names: Iterable[Path]) -> None:
        """Copy these too, whether or not the graphs have been written."""
        graph_files = {file for files in self._owned.values() for file in files}
        if new := {name for name in names if self.root / name not in graph_files} - self._side_files:
            for name in sorted(new):
                check_may_publish(self.root / name, self.root)
            self._side_files |= new
            self._arrange(self._places or self._owned)
            if self._places:
                self._writer.write_rest([*self._places.values()], self._draft)

    @property
    def written(self) -> dict[Path, Path]:
        """The drafts of its files, by name."""
        return {file.relative_to(self._draft): file for file in self._draft.rglob("*") if file.is_file()}

    def left_out(self, inner: Path = Path()) -> Iterator[Path]:
        """Files, and folders that stand for all that they hold. Private ones and replaced weights are not listed."""
        taken = [*self._side_files, *(file.relative_to(self.root) for files in self._owned.values() for file in files)]
        for path in sorted((self.root / inner).iterdir()):
            name = inner / path.name
            if name in taken or self.is_private(name) or path.name == "__pycache__" or not path.exists():
                continue
            holds_private = any(_place(path) in one.parents for one in self._private)
            is_mixed = path.is_dir() and (holds_private or any(name in file.parents for file in taken))
            yield from self.left_out(name) if is_mixed else [name]

    def describe(self, report: Report) -> Report:
        """The model card gains no section, since that would publish the program's command."""
        return replace(report, warnings=(*report.warnings, *self._writer.notes))

    def _write(self, models: Mapping[Path, ir.Model], folder: Path) -> dict[Path, GraphFile]:
        self._arrange(models)
        self._places = super()._write(models, folder)
        return self._places

    def _arrange(self, replaced: Collection[Path]) -> None:
        """The other graphs are copied. Two graphs may share a file of weights, and two quantized ones cannot."""
        uses = [file for files in self._owned.values() for file in files]
        graphs = {graph: [file for file in self._owned[graph] if uses.count(file) == 1] for graph in replaced}
        kept = (file for graph, files in self._owned.items() if graph not in replaced for file in files)
        copied = {name for file in kept if not self.is_private(name := file.relative_to(self.root))}
        self._writer = FolderWriter(self._source, graphs, self.path, "same", sorted(copied | self._side_files))


def _place(path: Path) -> Path:
    """Where it lies, which for a link is not where it leads."""
    return path.resolve() if path.name in ("", "..") else path.parent.resolve() / path.name


def _own_files(graph: Path) -> list[Path]:
    """A damaged graph that the program never opens is copied like any other file."""
    try:
        return model_files(graph)
    except InputError:
        return [graph]
