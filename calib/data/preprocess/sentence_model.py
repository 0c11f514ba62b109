"""What sentence-transformers does to a text before its tokenizer sees it."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from calib.data.source import decoding, read_text
from calib.errors import InputError, suggest

_Config = TypeVar("_Config")
_PROMPTS = "config_sentence_transformers.json"


@dataclass(frozen=True)
class Reading:
    max_seq_length: Annotated[int, msgspec.Meta(ge=1)] | None = None
    do_lower_case: bool | None = None


@dataclass(frozen=True)
class _Prompts:
    prompts: dict[str, str | None] | None = field(default_factory=dict)
    default_prompt_name: str | None = None


def reading_in(folder: Path) -> Reading:
    """Old models name the file after their architecture."""
    files = [folder / "sentence_bert_config.json", *sorted(folder.glob("sentence_*_config.json"))]
    return next((_read(file, Reading) for file in files if file.is_file()), Reading())


def default_prompt(folder: Path) -> str:
    """It goes before every text, unless the caller names another."""
    path = folder / _PROMPTS
    found = _read(path, _Prompts) if path.is_file() else _Prompts()
    name, prompts = found.default_prompt_name, {"query": "", "document": ""} | (found.prompts or {})
    if name is not None and name not in prompts:
        raise InputError(path, f"its default_prompt_name {name!r} is not among its prompts", suggest(name, prompts))
    return prompts.get(name or "") or ""


def _read(path: Path, kind: type[_Config]) -> _Config:
    with decoding(path, "a config of sentence-transformers"):
        return msgspec.convert(json.loads(read_text(path)), kind)
