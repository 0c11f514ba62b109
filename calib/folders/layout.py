"""Finding the graphs and configs in a model folder."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from calib.errors import InputError, check_exists, unreadable

GENAI_CONFIG, CONFIG, WEB_GRAPHS = "genai_config.json", "config.json", "onnx"
# What quantizers and optimizers add to a graph's name.
_VARIANT = re.compile(r"_(fp16|quantized|optimized|u?int[48]|q[1-8](f16)?|uint8f16|bnb4|O[1-4]|qu?int8_\w+)$")
_MERGED, _HALVES = "decoder_model_merged", ("decoder_model", "decoder_with_past_model")
_CAUSAL = ("ForCausalLM", "LMHeadModel")
_EXPORT = "Export it with `optimum-cli export onnx`, or with onnxruntime-genai's model builder."


class Layout(StrEnum):
    OPTIMUM = "optimum"
    GENAI = "onnxruntime-genai"
    WEB = "transformers.js"


@dataclass(frozen=True)
class ModelFolder:
    root: Path
    layout: Layout
    graphs: Mapping[str, tuple[Path, ...]]
    """By the part that they play, such as `model` or `encoder_model`: the plain file first, then its variants."""
    config: Mapping[str, Any]
    """config.json, or nothing."""
    genai: Mapping[str, Any]
    """The `model` table of genai_config.json, or nothing."""

    @property
    def is_encoder_decoder(self) -> bool:
        return "encoder" in self.genai or ("encoder_model" in self.graphs and len(self.graphs) > 1)

    @property
    def is_language_model(self) -> bool:
        """Whether the configs say that it predicts the next token."""
        return bool(self.genai) or any(str(name).endswith(_CAUSAL) for name in self.config.get("architectures") or ())

    def setting(self, *names: str) -> Any:
        """The first of these settings that a config has, or None."""
        tables = self.genai.get("decoder"), self.genai, self.config, self.config.get("text_config")
        found = (table.get(name) for name in names for table in tables if isinstance(table, dict))
        return next((value for value in found if value is not None), None)

    def only_graph(self) -> Path:
        """The float graph of a model that has just one."""
        if self.graphs.keys() == set(_HALVES):
            cause = "its decoder is in two files, one for the prompt and one for later steps"
            raise InputError(self.root, cause, _EXPORT)
        if len(self.graphs) > 1:
            cause = f"it holds several graphs ({', '.join(files[0].name for files in self.graphs.values())})"
            raise InputError(self.root, cause, "Keep one of them in the folder, or give that .onnx file.")
        ((part, files),) = self.graphs.items()
        if len(files) > 1 and files[0].stem != part:
            cause = f"it holds variants of a graph ({_listed(files)}), but not the float one"
            raise InputError(self.root, cause, f"Add {part}.onnx.")
        return files[0]

    def own_files(self) -> list[Path]:
        """The graphs, and the configs that they need."""
        configs = (
            path for pattern in ("*config.json", "tokenizer*.json", "vocab.json") for path in self.root.glob(pattern)
        )
        return [*(file for files in self.graphs.values() for file in files), *configs]

    def file(self, name: str) -> Path | None:
        return path if (path := self.root / name).is_file() else None


def open_folder(root: Path) -> ModelFolder:
    config, genai = read_json(root / CONFIG), read_json(root / GENAI_CONFIG)
    if genai:
        return _genai_folder(root, config, genai)
    for layout, place in ((Layout.OPTIMUM, root), (Layout.WEB, root / WEB_GRAPHS)):
        if graphs := graphs_among(place.glob("[!.]*.onnx")):
            return ModelFolder(root, layout, graphs, config, {})
    raise InputError(root, f"there is no .onnx file in this folder, or in its folder {WEB_GRAPHS}", _EXPORT)


def folder_of(graph: Path) -> ModelFolder:
    check_exists(graph)
    is_web = graph.parent.name == WEB_GRAPHS and not (graph.parent / CONFIG).exists()
    return open_folder(graph.parent.parent if is_web else graph.parent)


def quantized_graph(path: Path) -> tuple[ModelFolder, Path]:
    """The folder and the graph that `path` means. Nothing is guessed: a float graph would pass any gate."""
    if not path.is_dir():
        return folder_of(path), path
    folder = open_folder(path)
    files = [file for variants in folder.graphs.values() for file in variants]
    if len(files) > 1:
        raise InputError(path, f"it holds several graphs ({_listed(files)})", "Give the .onnx file to compare.")
    return folder, files[0]


def read_json(path: Path) -> dict[str, Any]:
    """A config, which is empty if there is no such file."""
    fix = "Export or download the model again."
    try:
        settings = json.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise unreadable(path, error, fix) from error
    except (ValueError, RecursionError) as error:
        raise InputError(path, f"is not JSON ({error})", fix) from error
    if not isinstance(settings, dict):
        raise InputError(path, "is not a table of settings", fix)
    return settings


def part_of(graph: Path) -> str:
    return _VARIANT.sub("", graph.stem)


def _genai_folder(root: Path, config: dict[str, Any], genai: dict[str, Any]) -> ModelFolder:
    model = genai["model"] if isinstance(genai.get("model"), dict) else {}
    parts = {
        part: table["filename"] for part, table in model.items() if isinstance(table, dict) and "filename" in table
    }
    graphs = {part: (root / str(name),) for part, name in parts.items() if name}
    if "decoder" not in graphs:
        raise InputError(root / GENAI_CONFIG, "it names no graph in model.decoder.filename", _EXPORT)
    for (file,) in graphs.values():
        if ".." in file.parts[len(root.parts) :] or not file.is_relative_to(root) or not file.is_file():
            raise InputError(root / GENAI_CONFIG, f"it names {file}, which is not in the folder", "Copy it there.")
    return ModelFolder(root, Layout.GENAI, graphs, config, model)


def graphs_among(files: Iterable[Path]) -> dict[str, tuple[Path, ...]]:
    """As `ModelFolder.graphs` has them."""
    graphs: dict[str, tuple[Path, ...]] = {}
    for file in sorted(files, key=lambda file: (file.stem != part_of(file), file.name)):
        graphs[part_of(file)] = (*graphs.get(part_of(file), ()), file)
    # Exporters leave the forms that a newer one replaces beside it.
    replaced = (*_HALVES, _MERGED) if "model" in graphs else _HALVES if _MERGED in graphs else ()
    return {part: variants for part, variants in graphs.items() if part not in replaced}


def _listed(files: Iterable[Path]) -> str:
    return ", ".join(file.name for file in files)
