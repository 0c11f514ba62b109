"""Splitting CSV and TSV text into rows and cells."""

import csv
import re
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from calib.data.signature import MAX_SAMPLE_BYTES
from calib.data.source import plain_suffix, read_text
from calib.errors import InputError

_SNIFFED_LINES = 100
_NUMBER = re.compile(r"[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
_COMMENT = "# "


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoted: bool = True

    def rows(self, lines: Sequence[str], *, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
        """Each row with the number of its last line."""
        quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        reader = csv.reader(
            (line + "\n" for line in lines),
            delimiter=self.delimiter,
            quoting=quoting,
            strict=strict,
            skipinitialspace=self.delimiter != "\t",
        )
        return ((reader.line_num, cells) for cells in reader)


@dataclass(frozen=True)
class DelimitedRows:
    """The rows that are not empty. Cells are split on demand, so a large table takes little more than its text."""

    text: Sequence[str]
    dialect: Dialect
    lines: Sequence[int]
    """The line on which each row starts, counting from 1."""
    last_lines: Sequence[int]

    def cells(self, index: int) -> list[str]:
        return next(self.dialect.rows(self.text[self.lines[index] - 1 : self.last_lines[index]]))[1]


def split_rows(path: Path, delimiters: str = ",;\t|") -> DelimitedRows:
    csv.field_size_limit(MAX_SAMPLE_BYTES - 1)  # the default refuses a long document in one cell
    text = read_text(path).split("\n")
    if holds_numbers(text[:_SNIFFED_LINES]):
        text = _without_comments(text)
        if holds_numbers(text[:_SNIFFED_LINES], " ") and " " in _data_lines(text[:_SNIFFED_LINES])[-1].strip():
            return _index([line.strip() for line in text], Dialect(" "), path)
    candidates = "\t" + delimiters if plain_suffix(path) == "tsv" else delimiters
    delimiter = max(candidates, key=lambda candidate: _regularity(text[:_SNIFFED_LINES], candidate))
    try:
        return _index(text, Dialect(delimiter), path)
    except InputError:
        if delimiter != "\t":
            raise
        return _index(text, Dialect(delimiter, quoted=False), path)  # in most TSV files a quote is just a character


def holds_numbers(lines: Sequence[str], separators: str = " ,;\t") -> bool:
    """Whether most of the lines, apart from comments and a header, are nothing but numbers."""
    data = _data_lines(lines)
    rows = [re.split(f"[{separators}]+", line.strip()) for line in data[len(data) > 1 :]]
    return sum(all(map(_NUMBER.fullmatch, filter(None, row))) for row in rows) > len(rows) / 2


def _data_lines(lines: Sequence[str]) -> list[str]:
    return [line for line in lines if line.strip() and not line.startswith(_COMMENT)]


def _without_comments(lines: Sequence[str]) -> list[str]:
    """np.savetxt writes its header and footer as comments. The last one above the numbers may name the columns."""
    kept = ["" if line.startswith(_COMMENT) else line for line in lines]
    first = next(index for index, line in enumerate(kept) if line.strip())
    if first and lines[first - 1].startswith(_COMMENT) and holds_numbers([lines[first]]):
        header, row = lines[first - 1].removeprefix(_COMMENT), lines[first]
        separator = next((mark for mark in ";\t," if mark in row), None)
        if len(header.split(separator)) == len(row.split(separator)) and not holds_numbers([header]):
            kept[first - 1] = header
    return kept


def extent(cells: Sequence[str]) -> int:
    """The number of cells up to the last that is filled."""
    return next((index + 1 for index in reversed(range(len(cells))) if cells[index].strip()), 0)


def _regularity(lines: Sequence[str], delimiter: str) -> tuple[float, bool]:
    """The share of rows that split into the commonest width. Commas lose a tie, as they also occur in numbers."""
    rows = Dialect(delimiter, quoted=delimiter != "\t").rows(lines, strict=False)
    widths = [len(cells) for _, cells in rows if extent(cells)]
    counts = Counter(width for width in widths if width > 1)
    if delimiter == "\t":  # tabs do not occur by chance, so ragged rows count too
        share = counts.total() / max(1, len(widths))
    else:
        share = max(counts.values(), default=0) / max(1, len(widths))
    return (share, delimiter != ",") if share >= 0.5 else (0, False)


def _index(text: Sequence[str], dialect: Dialect, path: Path) -> DelimitedRows:
    firsts, lasts = array("q"), array("q")
    first = 1
    try:
        for last, cells in dialect.rows(text):
            if last > first and dialect.delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                raise csv.Error("a quote swallows the next rows")
            if extent(cells):
                firsts.append(first)
                lasts.append(last)
            first = last + 1
    except csv.Error as error:
        fix = 'Put the whole cell in quotes, and write a quote inside it as "".'
        raise InputError(f"{path}:{first}", f"has a stray or unclosed quote ({error})", fix) from error
    return DelimitedRows(text, dialect, firsts, lasts)
