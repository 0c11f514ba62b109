"""Writing a model folder that the source's own loader opens."""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from calib.errors import InputError, some_of, unreadable
from calib.files import Outputs, check_output_folder, not_ours
from calib.folders.earlier import MANIFEST, WEB_SETTINGS, earlier_files, is_copy, is_held, served_files, write_manifest
from calib.folders.layout import CONFIG, WEB_GRAPHS, Layout, ModelFolder, part_of
from calib.folders.side_files import is_loaded, left_out, side_files
from calib.folders.web_config import ENDINGS, web_config
from calib.graph.files import INLINE_LIMIT, save_sealed, weight_bytes

_GRAPH_SUFFIXES = (".onnx", ".ort")
_MOST_LISTED = 30
_CARD = Path("README.md")


@dataclass(frozen=True)
class GraphFile:
    """Where a graph goes in the new folder."""

    path: Path
    data_name: str | None
    """The file beside it that holds its weights, if they are not to be in the graph's own."""

    @property
    def files(self) -> list[Path]:
        return [self.path] if self.data_name is None else [self.path, self.path.with_name(self.data_name)]


class FolderWriter:
    """`graphs` has each float graph that is to be replaced, with its files. `copied` overrules `side_files`."""

    def __init__(
        self,
        source: ModelFolder,
        graphs: Mapping[Path, list[Path]],
        output: str | Path | None,
        file_names: str,
        copied: list[Path] | None = None,
    ) -> None:
        root = source.root if source.root.name not in ("", "..") else source.root.resolve()
        self.path = Path(output) if output is not None else root.with_name(f"{root.name}-int8")
        self._source, self._graphs, self._renames = source, dict(graphs), file_names == Layout.WEB
        if self._renames and (source.layout is Layout.GENAI or not source.config):
            cause = f"transformers.js needs a {CONFIG} and a graph that optimum exported"
            raise InputError("--file-names", cause, "Start from such a folder, or leave the flag out.")
        self.side_files = side_files(source, graphs) if copied is None else copied
        is_for_web = self._renames or source.layout is Layout.WEB
        self._rewrites_config = bool(source.config) and (is_for_web or WEB_SETTINGS in source.config)
        self._sealed: list[Path] = []
        self._own: set[Path] = set()

    @property
    def card(self) -> Path | None:
        """The float model's, if it has one that the hub would show."""
        return next((name for name in self.side_files if name.as_posix().lower() == _CARD.name.lower()), None)

    @property
    def notes(self) -> list[str]:
        root = self._source.root
        taken = {*self.side_files, *(file.relative_to(root) for files in self._graphs.values() for file in files)}
        names = list(left_out(root, taken))
        return [f"Left out of the new folder: {some_of(names, _MOST_LISTED)}."] * bool(names)

    def check(self, inputs: list[Path], others: Iterable[Path] = ()) -> None:
        """Refuse, before any long work, a folder that cannot be written or that would mix with the user's files.

        `others` are the run's other outputs, which may go into the folder too.
        """
        root = self._source.root
        if self.path.suffix.lower() == ".onnx":
            raise InputError(self.path, "a model folder is written as a folder", "Give the name of a folder.")
        if self.path.resolve().is_relative_to(root.resolve()):
            raise InputError(self.path, "this is in the float model's folder", "Choose a folder outside it.")
        held = (*(file for files in self._graphs.values() for file in files), *(root / n for n in self.side_files))
        check_output_folder(self.path, [root, *held, *inputs])
        names = self._names()
        taken = {self.path.resolve() / name for name in (*names, *self._earlier())}
        taken |= {self.path.resolve() / inner for name in names for inner in name.parents}
        for file in others:
            is_inside = file.parent.resolve() == self.path.resolve()
            if file.parent.resolve() / file.name in taken or (is_inside and _is_served(file)):
                raise InputError(file, "a model folder has a file of this name", "Choose another name.")

    def copy_instead(self, graph: Path, names: Iterable[Path]) -> None:
        """For a graph that is not replaced after all. `names` are those of its files."""
        del self._graphs[graph]
        self.side_files = sorted({*self.side_files, *names})

    def supersede(self, outputs: Outputs) -> None:
        """Have the earlier model go when the new one lands. The user may have added files since `check`."""
        outputs.supersede(self.path, [self.path / name for name in self._earlier()])

    def _names(self) -> set[Path]:
        """Of all that may be written, whatever the plan."""
        sizes = [(variant, weights) for variant in ENDINGS for weights in (0, INLINE_LIMIT + 1)]
        places = (self.place(graph, *size) for graph in self._graphs for size in sizes)
        return {MANIFEST, *self.side_files, *(file for place in places for file in place.files)}

    def _earlier(self) -> set[Path]:
        """The files that calib wrote there. Any other that is in the way is refused."""
        folder, names = self.path, self._names()
        if not folder.is_dir():
            return set()
        graphs = {name for name in names if name.suffix.lower() in _GRAPH_SUFFIXES}
        earlier = earlier_files(folder, self._source.root, graphs)
        inner = {folder / parent for name in names for parent in name.parents[:-1]}
        blocked = [path for path in inner if path.is_symlink() or (path.exists() and not path.is_dir())]
        blocked += [folder / n for n in names - earlier if os.path.lexists(folder / n) and not self._is_in_place(n)]
        if blocked:
            raise not_ours(sorted(blocked))
        if rivals := sorted(filter(_is_served, set(served_files(folder, graphs)) - earlier - names)):
            raise not_ours([folder / name for name in rivals], "be loaded with the new model, or in its place")
        return earlier

    def _is_in_place(self, name: Path) -> bool:
        """Whether the folder already has the very file that would be copied."""
        is_copied = name in self.side_files and not (self._rewrites_config and name == Path(CONFIG))
        return is_copied and is_held(self.path, name) and is_copy(self.path / name, self._source.root / name)

    def place(self, graph: Path, variant: str, weights: int = 0) -> GraphFile:
        """For the graph that replaces `graph`, whose weights take so many bytes.

        `variant` is its dtype in transformers.js.
        """
        path, data = graph.relative_to(self._source.root), self._graphs[graph][1:]
        if self._renames:
            path = Path(WEB_GRAPHS, f"{part_of(graph)}{ENDINGS[variant]}.onnx")
        if self._renames or self._source.layout is Layout.WEB:
            is_apart = weights > INLINE_LIMIT or (bool(data) and not self._renames)
            return GraphFile(path, f"{path.name}_data" if is_apart else None)
        if len(data) == 1 and data[0].parent == graph.parent:
            return GraphFile(path, data[0].name)
        return GraphFile(path, f"{path.name}.data" if data or weights > INLINE_LIMIT else None)

    def write_graph(self, model: ir.Model, graph: Path, variant: str, draft: Path) -> GraphFile:
        place = self.place(graph, variant, weight_bytes(model))
        file = draft / place.path
        file.parent.mkdir(parents=True, exist_ok=True)
        if place.data_name is None:
            ir.external_data.load_to_model(model)
        save_sealed(model, file, external=place.data_name is not None, data_name=place.data_name)
        return place

    def write_rest(self, places: list[GraphFile], draft: Path) -> None:
        """The tokenizer, the configs and the other files that go with the graphs."""
        for name in self.side_files:
            file, copy = self._source.root / name, draft / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            try:
                original = file.open("rb")
            except OSError as error:
                raise unreadable(file, error, "Check its permissions, or remove it.") from error
            with original, copy.open("wb") as written:
                shutil.copyfileobj(original, written)
        if self._rewrites_config:
            config = web_config(self._source.config, {place.path: place.data_name is not None for place in places})
            (draft / CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        earlier = self._earlier()
        self._own = {name for name in self.side_files if name in earlier or not (self.path / name).exists()}
        self._sealed = [file for place in places for file in place.files]
        write_manifest(draft, self._sealed, self._own)

    def edit_card(self, edit: Callable[[str], str], draft: Path, others: Iterable[Path]) -> bool:
        """After `write_rest`. False if that name is a file of the user's, or one of the run's `others`."""
        name = self.card or _CARD
        is_taken = any(file.resolve() == (self.path / name).resolve() for file in others)
        if is_taken or (os.path.lexists(self.path / name) and name not in self._earlier()):
            return False
        # Bytes that are not UTF-8 stay as they are.
        old = (draft / name).read_bytes().decode("utf-8-sig", "surrogateescape") if (draft / name).exists() else ""
        (draft / name).write_bytes(edit(old).encode("utf-8", "surrogateescape"))
        write_manifest(draft, self._sealed, self._own | {name})
        return True


def is_in_new(file: Path, folder: Path) -> bool:
    """A report or a plan may go into a folder that is not there yet."""
    return not folder.exists() and file.parent.resolve() == folder.resolve()


def draft_of(file: Path, folder: Path, folder_draft: Path, outputs: Outputs) -> Path:
    if not is_in_new(file, folder):
        return outputs.file(file)
    if (folder_draft / file.name).exists():
        raise InputError(file, "two outputs have this name", "Give each its own.")
    return folder_draft / file.name


def _is_served(file: Path) -> bool:
    return file.suffix.lower() in _GRAPH_SUFFIXES or is_loaded(file.name)
