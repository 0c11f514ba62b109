"""Writing a model folder that the source's own loader opens."""

import json
import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from calib.errors import InputError, unreadable
from calib.files import check_output_folder
from calib.folders.layout import CONFIG, WEB_GRAPHS, Layout, ModelFolder, part_of
from calib.graph.files import INLINE_LIMIT, save_model, weight_bytes

_WEIGHT_FILES = re.compile(
    r"\.onnx($|[._])|\.(ort|safetensors|bin|gguf|pth?|ckpt|h5|msgpack|ot|tflite)(\.index\.json)?$"
)
_WEB_SETTINGS = "transformers.js_config"
# By the narrowest weights: what transformers.js calls such a graph, and how it expects its name to end.
_WEB_TYPES = {8: ("q8", "_quantized"), 4: ("q4", "_q4")}


@dataclass(frozen=True)
class GraphFile:
    """Where a graph goes in the new folder."""

    path: Path
    data_name: str | None
    """The file beside it that holds its weights, if they are not to be in the graph's own."""


class FolderWriter:
    """`graphs` has each float graph that is to be replaced, with its files."""

    def __init__(
        self, source: ModelFolder, graphs: Mapping[Path, list[Path]], output: str | Path | None, file_names: str
    ) -> None:
        root = source.root if source.root.name not in ("", "..") else source.root.resolve()
        self.path = Path(output) if output is not None else root.with_name(f"{root.name}-int8")
        self._source, self._graphs, self._renames = source, graphs, file_names == Layout.WEB
        if self._renames and (source.layout is Layout.GENAI or not source.config):
            cause = f"transformers.js needs a {CONFIG} and a graph that optimum exported"
            raise InputError("--file-names", cause, "Start from such a folder, or leave the flag out.")

    def check(self, inputs: list[Path]) -> None:
        """Refuse, before any long work, a folder that cannot be written or that would mix with an input."""
        if self.path.suffix == ".onnx":
            raise InputError(self.path, "a model folder is written as a folder", "Give the name of a folder.")
        if self.path.resolve().is_relative_to(self._source.root.resolve()):
            raise InputError(self.path, "this is in the float model's folder", "Choose a folder outside it.")
        check_output_folder(self.path, [self._source.root, *inputs])

    def place(self, graph: Path, bits: int, weights: int = 0) -> GraphFile:
        """For the graph that replaces `graph`, whose weights have so few `bits` and take so many bytes."""
        path, data = graph.relative_to(self._source.root), self._graphs[graph][1:]
        if self._renames:
            path = Path(WEB_GRAPHS, f"{part_of(graph)}{_WEB_TYPES[bits][1]}.onnx")
        if self._renames or self._source.layout is Layout.WEB:
            is_apart = weights > INLINE_LIMIT or (bool(data) and not self._renames)
            return GraphFile(path, f"{path.name}_data" if is_apart else None)
        if len(data) == 1 and data[0].parent == graph.parent:
            return GraphFile(path, data[0].name)
        return GraphFile(path, f"{path.name}.data" if data or weights > INLINE_LIMIT else None)

    def write_graph(self, model: ir.Model, graph: Path, bits: int, draft: Path) -> GraphFile:
        place = self.place(graph, bits, weight_bytes(model))
        file = draft / place.path
        file.parent.mkdir(parents=True, exist_ok=True)
        if place.data_name is None:
            ir.external_data.load_to_model(model)
        save_model(model, file, external=place.data_name is not None, data_name=place.data_name)
        return place

    def write_rest(self, places: list[GraphFile], bits: int, draft: Path) -> None:
        """The tokenizer, the configs and whatever else is not weights."""
        held = {file for files in self._graphs.values() for file in files}
        for file in _side_files(self._source.root, held):
            copy = draft / file.relative_to(self._source.root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            try:
                original = file.open("rb")
            except OSError as error:
                raise unreadable(file, error, "Check its permissions, or remove it.") from error
            with original, copy.open("wb") as written:
                shutil.copyfileobj(original, written)
        settings = dict(self._source.config.get(_WEB_SETTINGS) or {})
        if self._renames or (self._source.layout is Layout.WEB and "use_external_data_format" in settings):
            settings["use_external_data_format"] = {place.path.name: 1 for place in places if place.data_name}
            settings |= {"dtype": _WEB_TYPES[bits][0]} if self._renames else {}
            config = {**self._source.config, _WEB_SETTINGS: settings}
            (draft / CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _side_files(folder: Path, held: set[Path]) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_dir() and not path.is_symlink():
            yield from _side_files(path, held)
        elif path.is_file() and path not in held and not _WEIGHT_FILES.search(path.name):
            yield path
