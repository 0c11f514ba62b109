"""Transcripts without a header: a line for each recording, which starts with its name.

LJSpeech writes `id|text|text in words`, LibriSpeech and Kaldi `id TEXT`, and Multilingual LibriSpeech `id<tab>text`.
"""

import csv
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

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
    rows = {number: cells for number, line in enumerate(lines, 1) if any(cells := _cells(line.strip(), separator))}
    if separator in ",;" and len(set(map(len, rows.values()))) > 1:  # no columns, but texts with such marks in them
        rows = {number: [name, separator.join(rest)] for number, (name, *rest) in rows.items()}
    # Beside the text may stand a speaker, a duration, or the same text with digits. So the most letters win.
    letters = Counter[int]()
    for cells in rows.values():
        letters.update({column: sum(map(str.isalpha, cell)) for column, cell in enumerate(cells) if column})
    columns = sorted(letters, key=lambda column: (letters[column], column), reverse=True)
    for number, cells in rows.items():
        texts = (cells[column].strip() for column in columns if column < len(cells))
        yield cells[0].strip(), next(filter(None, texts), ""), f"{path}:{number}"


def _cells(line: str, separator: str) -> list[str]:
    if separator == " ":
        return line.split(maxsplit=1)
    try:
        return next(csv.reader([line], delimiter=separator, strict=True), [])
    except csv.Error:  # in LJSpeech a quote is just a character
        return line.split(separator)
