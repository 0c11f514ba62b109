"""Where transformers keeps a model's settings for pictures and for sound."""

import json
from pathlib import Path
from typing import Any

from calib.data.source import decoding, read_text

PREPROCESSOR, PROCESSOR = "preprocessor_config.json", "processor_config.json"
# The tables of a processor_config.json, in which transformers 5 nests what preprocessor_config.json held.
IMAGES, SOUND = ("image_processor",), ("feature_extractor", "audio_processor")


def config_in(folder: Path) -> Path | None:
    """As in transformers, the newer file wins. Before version 5 it was written too, but without these settings."""
    newer, older = folder / PROCESSOR, folder / PREPROCESSOR
    if newer.is_file() and _nested(_document(newer), IMAGES + SOUND) is not None:
        return newer
    return older if older.is_file() else None


def config_file(given: Path) -> Path:
    return (config_in(given) or given / PREPROCESSOR) if given.is_dir() else given


def read_settings(path: Path, tables: tuple[str, ...]) -> dict[str, Any]:
    """Those that are not null, from either file."""
    document = _document(path)
    settings = _nested(document, tables) or _nested(document, IMAGES + SOUND) or document
    return {key: value for key, value in settings.items() if value is not None}


def _nested(document: dict[str, Any], tables: tuple[str, ...]) -> dict[str, Any] | None:
    return next((document[name] for name in tables if isinstance(document.get(name), dict)), None)


def _document(path: Path) -> dict[str, Any]:
    with decoding(path, f"a {PROCESSOR if path.name == PROCESSOR else PREPROCESSOR}"):
        return dict(json.loads(read_text(path)))
