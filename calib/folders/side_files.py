"""Which of a model folder's files go into the quantized one. People publish that, so it gets only what is needed."""

import json
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from calib.errors import InputError
from calib.folders.layout import ModelFolder
from calib.graph.external import blob_folders

MODULES = "modules.json"
# What transformers, transformers.js, sentence-transformers and onnxruntime-genai open by name.
_LOADED = re.compile(
    r"""
      (generation_|genai_|tokenizer_|(video_)?preprocessor_|(audio_)?processor_|audio_tokenizer_|router_)?config\.json
    | (sentence_[\w-]+_config|config_sentence_transformers|modules|(speech|vision)_processor)\.json
    | (tokenizer|tekken|added_tokens|special_tokens_map|normalizer|emoji|byte_maps|word_(shape|pronunciation))\.json
    | ((entity_|target_)?vocab(-src|-tgt)?|alphabet|chat_template)\.json
    | chat_template\.jinja | (vocab|merges|dict)\.txt | bpe\.codes | prophetnet\.tokenizer | (source|target)\.spm
    | (tokenizer|tiktoken|spiece|spm(_char)?|sentencepiece(\.bpe)?)\.model(\.v\d+)?
    """,
    re.VERBOSE | re.IGNORECASE,
)
_IN_MODULE = re.compile(r"(\w+_config|idf)\.json", re.IGNORECASE)
_MODULE_WEIGHTS = re.compile(r".+\.safetensors(\.index\.json)?|pytorch_model.*\.bin(\.index\.json)?", re.IGNORECASE)
# Folders that are opened by name: further chat templates, a speech recognizer's n-grams, an embedder's pooling.
_IN_FOLDERS = {
    "additional_chat_templates": re.compile(r".+\.jinja"),
    "language_model": re.compile(r"attrs\.json|unigrams\.txt|.+\.(arpa|bin|binary)"),
    "1_Pooling": re.compile(r"config\.json"),
}
_CARD = re.compile(r"(readme|model_?card)(\.(md|txt|rst))?", re.IGNORECASE)
# LICENSE-MIT is a licence, and license_plates.txt is data.
_LICENCE = re.compile(
    r"((?i:(model[-_])?(licen[cs]e|copying|notice|use_policy|third[-_]?party[-_]?notices))"
    r"|([A-Z\d]+[-_])*LICEN[CS]E([-_.][A-Z\d.]+)*)(?i:\.(md|txt|rst|pdf))?"
)
_CONTENT_HASH = re.compile(r"[0-9a-f]{30}")
_NAMING_KEYS = re.compile(r"\w*_filename|fast_tokenizer_files|configuration_files")


def is_loaded(name: str) -> bool:
    """Whether a loader opens a file of this name, if it lies beside the model."""
    return _LOADED.fullmatch(name) is not None


def side_files(folder: ModelFolder, graphs: Iterable[Path]) -> list[Path]:
    """All that loaders read beside the graphs, with the licence and the model card. Paths are relative to the root."""
    root = folder.root
    needed = [file for place in {root, *(graph.parent for graph in graphs)} for file in _files(place, _LOADED)]
    needed += [file for name, pattern in _IN_FOLDERS.items() for file in _files(root / name, pattern)]
    needed += [file for place in root.glob("*_tokenizer") for file in _files(place, _LOADED)]
    needed += _module_files(root)
    needed += [named for file in needed if file.suffix.lower() == ".json" for named in _named_files(file)]
    for file in needed:
        check_may_publish(file, root)
    papers = [file for file in _files(root, _CARD) if _is_stored_here(file, root)]
    papers += [f for f in _files(root, _LICENCE) if _is_stored_here(f, root) or _LICENCE.fullmatch(f.resolve().name)]
    return sorted({file.relative_to(root) for file in (*needed, *papers)})


def check_may_publish(file: Path, root: Path) -> None:
    if not _is_stored_here(file, root) and file.resolve().name.lower() != file.name.lower():
        cause = f"it is a link to {file.resolve()}, which would be copied into a folder that may be published"
        raise InputError(file, cause, "If that file belongs to the model, put a copy in the link's place.")


def may_be_side_file(name: Path, root: Path, places: Collection[Path]) -> bool:
    """For a file that is not yet in `root`, where any modules.json is. `places` are the folders of the graphs."""
    if len(name.parts) == 1:
        return any(pattern.fullmatch(name.name) for pattern in (_LOADED, _CARD, _LICENCE)) or name.suffix == ".py"
    listed, top = _read(root / MODULES), name.parts[0]
    modules = [module for module in listed if isinstance(module, dict)] if isinstance(listed, list) else []
    # The steps of a router lie in folders of its own naming.
    if any(module.get("path") == top for module in modules) or (modules and re.search(r"(^|_)\d+_[A-Z]", top)):
        patterns = _LOADED, _IN_MODULE, _MODULE_WEIGHTS
        return any(pattern.fullmatch(name.name) for pattern in patterns)
    pattern = _LOADED if name.parent in places or top.endswith("_tokenizer") else _IN_FOLDERS.get(top)
    return pattern is not None and pattern.fullmatch(name.name) is not None


def left_out(root: Path, taken: Collection[Path], inner: Path = Path()) -> Iterator[str]:
    """The visible files that are not `taken`. A folder from which none is taken stands for all that it holds."""
    for path in sorted((root / inner).glob("[!.]*")):
        name = inner / path.name
        if any(name in file.parents for file in taken):
            yield from left_out(root, taken, name)
        elif name not in taken:
            yield name.as_posix() + "/" * path.is_dir()


def _files(place: Path, *patterns: re.Pattern[str]) -> list[Path]:
    return [
        file for file in place.glob("[!.]*") if any(one.fullmatch(file.name) for one in patterns) and file.is_file()
    ]


def _is_stored_here(file: Path, root: Path) -> bool:
    """False for a link to what may be any file of the user's. Hub caches, DVC and git-annex link to their own store."""
    real = file.resolve()
    if not file.is_symlink() or (real.is_relative_to(root.resolve()) and real.suffix == file.suffix):
        return True
    return any(map(real.is_relative_to, blob_folders(root / file.name))) or bool(_CONTENT_HASH.search(real.name))


def _module_files(root: Path) -> Iterator[Path]:
    """The steps of a sentence-transformers model. The graph holds the weights of its transformer, and of no other."""
    listed = _read(root / MODULES)
    for module in listed if isinstance(listed, list) else ():
        if isinstance(module, dict):
            place, kind = _inside(root, str(module.get("path", "")), root / MODULES), str(module.get("type"))
            yield from _code(root, kind)
            yield from _module(place, is_top=place == root, has_weights=not kind.endswith("Transformer"))


def _module(place: Path, *, is_top: bool = False, has_weights: bool = True) -> Iterator[Path]:
    if not is_top:
        yield from _files(place, _LOADED, _IN_MODULE, *[_MODULE_WEIGHTS] * has_weights)
    for config in (place / "router_config.json", place / "config.json"):
        routes = _read(config)
        if isinstance(routes, dict) and "structure" in routes and isinstance(routes.get("types"), dict):
            for inner in {_inside(place, name, config) for name in routes["types"]} - {place}:
                yield from _module(inner)


def _named_files(config: Path) -> Iterator[Path]:
    """Those that a config names. Graphs have no such keys, and the vocabulary is no config."""
    if "config" not in config.name.lower():
        return
    for key, text in _strings(_read(config)):
        if key == "auto_map":
            yield from _code(config.parent, text)
        elif _NAMING_KEYS.fullmatch(key) and (file := _inside(config.parent, text, config)).is_file():
            yield file


def _strings(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, list):
        yield from (found for item in value for found in _strings(item, key))
    elif isinstance(value, dict):
        yield from (found for own, item in value.items() for found in _strings(item, key if key == "auto_map" else own))


def _code(place: Path, reference: str) -> set[Path]:
    """For a class of the model's own, as `module.Class`: its module, those that it imports, and their vocabularies."""
    found, names = set[Path](), [f"{reference.rpartition('.')[0]}.py"]
    while names:
        name = names.pop()
        if re.fullmatch(r"\w[\w.-]*", name) and (file := place / name).is_file() and file not in found:
            found.add(file)
            with suppress(OSError):
                text = file.read_text(encoding="utf-8", errors="replace") if file.suffix == ".py" else ""
                names += [f"{module}.py" for module in re.findall(r"^\s*from\s+\.(\w+)\s+import", text, re.MULTILINE)]
                for modules in re.findall(r"^\s*from\s+\.\s+import\s+(.+)", text, re.MULTILINE):
                    names += [f"{module}.py" for module in re.findall(r"\w+", modules)]
                for table in re.findall(r"VOCAB_FILES_NAMES\s*=\s*\{([^}]*)\}", text):
                    names += re.findall(r":\s*[\"']([^\"']+)", table)
    return found


def _inside(place: Path, name: str, config: Path) -> Path:
    path = Path(os.path.normpath(name))
    if path.is_absolute() or ".." in path.parts:
        raise InputError(config, f"it names {name}, which is not in the folder", "Copy it there, and correct the path.")
    return place / path


def _read(config: Path) -> Any:
    """A config that cannot be read names nothing."""
    with suppress(OSError, ValueError, RecursionError):
        return json.loads(config.read_bytes())
    return None
