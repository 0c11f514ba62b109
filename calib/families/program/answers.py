"""What a program printed, wrote or returned for one file, as plain values."""

import ast
import dataclasses
import hashlib
import json
import re
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.errors import InputError, import_extra

Answer = Any
"""What JSON can hold, with arrays, pictures and sounds."""
NUMBER = r"[-+]?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?"
_SOUNDS = re.compile(rb"RIFF....WAVE|RF64|fLaC|OggS|ID3|FORM....AIF|\xff[\xf2\xf3\xfa\xfb]", re.DOTALL)


@dataclass(frozen=True, eq=False)
class Media:
    task: str
    """image or audio."""
    values: NDArray[Any]
    """[height, width, channels] as stored, or [channels, time] from -1 to 1."""


def from_text(text: str) -> Answer:
    """JSON, a line of it for each entry, what Python prints for a list or a dict, bare numbers, or else the text."""
    text = text.removeprefix("\ufeff").strip().replace("\r\n", "\n")
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if text.startswith(("{", "[", "(")):
        with suppress(ValueError, RecursionError):
            return [json.loads(line) for line in text.split("\n") if line.strip()]
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return from_value(ast.literal_eval(re.sub(r"\bnp\.\w+(?=\()", "", text)))
    rows = [re.split(r"[\s,;]+", line.strip("[] \t")) for line in text.split("\n")]
    if all(re.fullmatch(rf"{NUMBER}\.?|-?nan|-?inf", word) for row in rows for word in row):
        numbers = [[int(word) if word.lstrip("+-").isdigit() else float(word) for word in row] for row in rows]
        return numbers if len(rows) > 1 else numbers[0] if len(rows[0]) > 1 else numbers[0][0]
    return text


def from_files(files: Sequence[Path]) -> Answer:
    answers = [_from_file(file) for file in files]
    return answers[0] if len(files) == 1 else {f"file {place}": one for place, one in enumerate(answers, 1)}


def _from_file(file: Path) -> Answer:
    """By its content, since its name may have no ending. One of an unknown kind is the same or it is not."""
    from PIL import Image

    content = file.read_bytes()
    if content.startswith((b"\x93NUMPY", b"PK")):
        with suppress(ValueError, OSError, EOFError, zipfile.BadZipFile), file.open("rb") as opened:
            loaded = np.load(opened, allow_pickle=False)
            return from_value(loaded if isinstance(loaded, np.ndarray) else dict(loaded))
    if _SOUNDS.match(content):
        soundfile = import_extra("soundfile", "audio")
        with suppress(soundfile.SoundFileError), file.open("rb") as opened:
            return Media("audio", soundfile.read(opened, dtype="float32", always_2d=True)[0].T)
    with suppress(OSError, ValueError), Image.open(file) as picture:
        return from_value(picture)
    with suppress(UnicodeDecodeError):
        return from_text(content.decode())
    return from_value(content)


def from_value(value: Any) -> Answer:
    from PIL import Image

    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and not value.ndim):
        return from_value(value.item())
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, np.ndarray):
        return value if value.dtype.kind in "fiub" else from_value(value.tolist())
    if isinstance(value, Image.Image):
        return Media("image", np.atleast_3d(np.asarray(value)))
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, Mapping):
        return {str(key): from_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [from_value(item) for item in value]
    if dataclasses.is_dataclass(value):
        return {item.name: from_value(getattr(value, item.name)) for item in dataclasses.fields(value)}
    fix = "Give text, numbers, arrays or pictures, or lists and dicts of them."
    raise InputError("program", f"its answer holds a {type(value).__name__}, which calib cannot compare", fix)
