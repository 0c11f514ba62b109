"""Transcripts without a header: a line for each recording, which starts with its name.

LJSpeech writes `id|text|text in words`, LibriSpeech and Kaldi `id TEXT`, and Multilingual LibriSpeech `id<tab>text`.
"""

import csv
from collections.abc import Callable, Iterator
from pathlib import Path

from calib.data.label_values import real_number
from calib.data.source import read_text
from calib.errors import InputError

# The space is last, since texts are full of them.
_SEPARATORS = "|\t;, "
_LIBRISPEECH = "*.trans.txt"

Transcript = tuple[str, str, str]
"""A recording's name, its text, and the file and line that give it."""


def transcripts_in(path: Path, is_sample: Callable[[str], bool]) -> list[Transcript]:
    """Empty unless a line starts with the name of a sample. A folder stands for LibriSpeech's files in it."""
    if not path.is_dir():
        lines = read_text(path).split("\n")
        for separator in _SEPARATORS:
            if any(is_sample(line.strip().partition(separator)[0].strip('" ')) for line in lines if separator in line):
                return list(_split(path, lines, separator))
        return []
    files = sorted(path.rglob(f"[!.]{_LIBRISPEECH}"))
    if not files:
        raise InputError(path, f"is a folder with no {_LIBRISPEECH} files in it", "Give the file that has the labels.")
    return [found for file in files for found in _split(file, read_text(file).split("\n"), " ")]


def _split(path: Path, lines: list[str], separator: str) -> Iterator[Transcript]:
    for number, line in enumerate(lines, 1):
        name, _, rest = line.strip().partition(separator)
        if name := name.strip('" '):
            yield name, _text(rest, separator).strip(), f"{path}:{number}"


def _text(rest: str, separator: str) -> str:
    if separator in ",;":
        return separator.join(next(csv.reader([rest.strip()], delimiter=separator), [])).rstrip(separator)
    # The last text is the one as it is spoken. Numbers beside it are speakers or durations. Quotes are just characters.
    cells = [cell for cell in rest.split(separator) if cell.strip()] if separator != " " else [rest]
    return next((cell for cell in reversed(cells) if real_number(cell) is None), cells[-1] if cells else "")
