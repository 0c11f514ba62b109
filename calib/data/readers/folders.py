"""The files of a folder, without its clutter."""

import os
import re
from pathlib import Path

from calib.data.source import decoding

_CLUTTER = re.compile(
    r"\..*|~\$.*|__macosx|__pycache__|thumbs\.db|desktop\.ini|(readme|licen[cs]e)(\.(txt|rst))?|.*\.(md|py|toml|ya?ml|onnx)",
    re.IGNORECASE,
)
_DIGITS = re.compile(r"[0-9]+")


def natural(name: str) -> tuple[str, str]:
    """A sort key that puts 2 before 10."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(20), name), name


def walk(folder: Path) -> list[str]:
    """Relative to the folder, with forward slashes."""
    return _walk(folder, "", {folder.resolve()})


def _walk(folder: Path, prefix: str, ancestors: set[Path]) -> list[str]:
    names = []
    with decoding(folder, "a folder"), os.scandir(folder) as entries:
        for entry in entries:
            if _CLUTTER.fullmatch(entry.name):
                continue
            if entry.is_file():
                names.append(prefix + entry.name)
            elif entry.is_dir():
                if (target := Path(entry).resolve()) not in ancestors:  # a link may lead back up
                    names += _walk(Path(entry), f"{prefix}{entry.name}/", ancestors | {target})
            elif not Path(entry).exists():  # a broken link is a missing sample, and reading it will say so
                names.append(prefix + entry.name)
    return names
