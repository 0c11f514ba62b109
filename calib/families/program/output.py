"""Writing a program's graphs under the names that it opens, with the files that it needs and no others."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from calib.families.program.graphs import ProgramGraphs
from calib.families.program.recording import Recording
from calib.folders.layout import Layout, ModelFolder
from calib.folders.output import GraphFile
from calib.folders.side_files import check_may_publish, side_files
from calib.graph.files import known_files
from calib.job import Job
from calib.output.folder import FolderDestination
from calib.report.report import Report


class ProgramFolder(FolderDestination):
    """It starts with the graphs and what known loaders read. Names are relative to the float folder."""

    def __init__(self, graphs: ProgramGraphs, job: Job, private: Iterable[Path]) -> None:
        """`private` are the data, the labels and the reports, which may lie in the float folder."""
        self.root = root = graphs.given
        self._private = {_place(path) for path in private} - {root.resolve(), *root.resolve().parents}
        self._files_of = {path: known_files(path) for path in graphs.paths.values()}
        # Two graphs may share a file of weights, and two quantized ones cannot.
        self._uses = uses = Counter(file for files in self._files_of.values() for file in files)
        unshared = {graph: [file for file in files if uses[file] == 1] for graph, files in self._files_of.items()}
        source = ModelFolder(root, Layout.OPTIMUM, {}, {}, {})
        super().__init__(
            source, unshared, job, [one for one in side_files(source, unshared) if not self.is_private(one)]
        )
        self._own_files += uses
        self._places: list[GraphFile] = []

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
        writer = self._writer
        if new := sorted({name for name in names if self.root / name not in self._uses} - {*writer.side_files}):
            for name in new:
                check_may_publish(self.root / name, self.root)
            writer.side_files += new
            if self._places:
                writer.write_rest(self._places, self._draft)

    @property
    def written(self) -> dict[Path, Path]:
        """The drafts of its files, by name."""
        return {file.relative_to(self._draft): file for file in self._draft.rglob("*") if file.is_file()}

    def left_out(self, inner: Path = Path()) -> Iterator[Path]:
        """Files, and folders that stand for all that they hold. Private ones and replaced weights are not listed."""
        taken = [*self._writer.side_files, *(file.relative_to(self.root) for file in self._uses)]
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
        """The other graphs are copied, damaged ones too."""
        for graph in self._files_of.keys() - models.keys():
            names = (file.relative_to(self.root) for file in self._files_of[graph])
            self._writer.copy_instead(graph, (name for name in names if not self.is_private(name)))
        places = super()._write(models, folder)
        self._places = [*places.values()]
        return places


def _place(path: Path) -> Path:
    """Where it lies, which for a link is not where it leads."""
    return path.resolve() if path.name in ("", "..") else path.parent.resolve() / path.name
