"""Table file formats, opened as named columns and rows that are read on demand."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from calib.data.files.delimited import DelimitedRows, extent, split_rows
from calib.data.files.json_rows import json_rows
from calib.data.source import check_size, counted, decoding, plain_suffix, read_text
from calib.errors import InputError, import_extra, suggest

_SEARCHED_ROWS = 100
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*(e[-+]?\d+)?", re.IGNORECASE)
# Such a mark may also separate thousands.
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_FRACTION = re.compile(r"[-+]?\d*([.,])\d+(e[-+]?\d+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Table:
    path: Path
    columns: Sequence[str]
    lines: Sequence[int]
    """Where each row is: its line, or in Parquet and JSON its number, counting from 1."""
    row: Callable[[int], Mapping[str, Any]]
    decimal_mark: str = "."
    """Empty if the file does not show which it is."""

    def find(self, name: str) -> str | None:
        """The column of that name, in any letter case."""
        if name in self.columns:
            return name
        return next((column for column in self.columns if _plain(column) == _plain(name)), None)

    def has_numbers(self, column: str) -> bool:
        """Whether any of the first rows has a number there."""
        for index in range(min(len(self.lines), _SEARCHED_ROWS)):
            with suppress(InputError):  # a damaged row speaks for itself when it is read as a sample
                value = self.row(index).get(column)
                if isinstance(value, int | float | list) or _NUMBER.fullmatch(str(value).strip()):
                    return True
        return False

    def as_number(self, cell: Any) -> Any:
        """With a decimal point, if it is a number with a decimal comma."""
        if self.decimal_mark != "." and isinstance(cell, str) and "." in cell and _AMBIGUOUS.fullmatch(cell.strip()):
            fix = "Write no thousands separator. If it is a decimal point, add a 0, as in 1.2340."
            raise InputError(self.path, f"the point in {cell.strip()!r} may separate thousands", fix)
        is_spelled = self.decimal_mark == "," and isinstance(cell, str) and _FRACTION.fullmatch(cell.strip())
        return cell.replace(",", ".") if is_spelled else cell

    def column(self, name: str) -> str:
        column = self.find(name)
        if column is None:
            raise InputError(self.path, f"has no column {name!r}", suggest(name, self.columns))
        if self.columns.count(column) > 1:
            raise InputError(self.path, f"has two columns named {column!r}", "Rename one.")
        return column


def open_table(path: Path, expected: Collection[str] = (), numbered: bool = False) -> Table:
    """`expected` are names that would mark a row as the header. If `numbered`, there is none: columns count from 1."""
    match plain_suffix(path):
        case "parquet":
            return _open_parquet(path)
        case "jsonl" | "ndjson":
            return open_json_lines(path)
        case "json":
            return _open_json(path)
    return headed_table(path, split_rows(path), expected, numbered=numbered)


def line_table(path: Path) -> Table:
    lines, numbers = _filled_lines(path)
    return Table(path, ["text"], numbers, lambda index: {"text": lines[numbers[index] - 1]})


def headed_table(path: Path, rows: DelimitedRows, expected: Collection[str], *, numbered: bool = False) -> Table:
    top = [rows.cells(index) for index in range(min(len(rows.lines), _SEARCHED_ROWS))]
    if not top:
        return Table(path, [], [], lambda index: {})
    start, header = (0, None) if numbered else _find_header(path, top, {_plain(name) for name in expected})
    width = extent(header) if header else max(map(extent, top)) if numbered else _usual_width(top)
    columns = [cell.strip() for cell in header[:width]] if header else [str(number + 1) for number in range(width)]

    def row(index: int) -> dict[str, str]:
        cells = rows.cells(start + index)
        where = f"{path}:{rows.lines[start + index]}"
        if not numbered and (extent(cells) > width or len(cells) == 1 < width):
            fix = f"Correct or remove the row. A cell that contains {rows.dialect.delimiter!r} needs quotes."
            raise InputError(where, f"has {counted(extent(cells), 'cell')}, but the table has {width} columns", fix)
        if header and cells == header:
            raise InputError(where, "repeats the header", "Remove this row.")
        if width > 1 and start + index == len(rows.lines) - 1 and _plain(cells[0]) in ("total", "totals"):
            raise InputError(where, "looks like a row of totals", "Remove this row, or move it up if it is a sample.")
        return dict(zip(columns, cells, strict=False))

    fractions = (_FRACTION.fullmatch(cell.strip()) for cells in top[start:] for cell in cells)
    shown = {found[1] for found in fractions if found and not _AMBIGUOUS.fullmatch(found[0])}
    # Spreadsheets separate cells by semicolons where a point separates thousands.
    return Table(path, columns, rows.lines[start:], row, min(shown, default="." * (rows.dialect.delimiter != ";")))


def _find_header(path: Path, top: list[list[str]], expected: set[str]) -> tuple[int, list[str] | None]:
    """The index of the first row of data, and the header above it if there is one. Anything higher is a title."""
    width = _usual_width(top)
    for index, cells in enumerate(top):
        filled = [cell.strip() for cell in cells if cell.strip()]
        if extent(cells) >= min(width, 2) and expected.intersection(map(_plain, filled)):
            return index + 1, cells
        if all(map(_NUMBER.fullmatch, filled)):
            break
    for index, cells in enumerate(top):
        numbers = [bool(_NUMBER.fullmatch(cell.strip())) for cell in cells if cell.strip()]
        if all(numbers) or extent(cells) >= width:
            if len(cells) > 1 and cells == [str(number) for number in range(len(cells))]:
                cause = f"its first row counts from 0 to {cells[-1]}, and may be a sample or pandas' column numbers"
                raise InputError(path, cause, "Put a row of names in its place, or above it if it is a sample.")
            # pandas leaves the name of its index empty.
            is_header = not any(numbers) or cells == ["", *map(str, range(len(cells) - 1))]
            return (index + 1, cells) if is_header else (index, None)
    return 0, None


def _usual_width(top: list[list[str]]) -> int:
    counts = Counter(map(extent, top))
    return max(counts, key=lambda width: (counts[width], width))


def _open_json(path: Path) -> Table:
    with decoding(path, "JSON"):
        text = read_text(path).strip()
        document, end = json.JSONDecoder().raw_decode(text)
    if end < len(text):  # Hugging Face's to_json writes a value on each line
        return open_json_lines(path)
    rows = json_rows(document, path)
    columns = dict.fromkeys(name for row in rows[:_SEARCHED_ROWS] for name in row)
    return Table(path, list(columns), range(1, len(rows) + 1), rows.__getitem__)


def open_json_lines(path: Path) -> Table:
    lines, numbers = _filled_lines(path)

    def row(index: int) -> dict[str, Any]:
        with decoding(f"{path}:{numbers[index]}", "one JSON value on one line"):
            value = json.loads(lines[numbers[index] - 1])
        return value if isinstance(value, dict) else {"value": value}

    columns: dict[str, Any] = {}
    errors = []
    for index in range(min(len(numbers), _SEARCHED_ROWS)):
        try:
            columns |= row(index)
        except InputError as error:  # it is raised again, or skipped, when the row is read as a sample
            errors.append(error)
    if errors and not columns:
        raise errors[0]
    return Table(path, list(columns), numbers, row)


def _open_parquet(path: Path) -> Table:
    parquet = import_extra("pyarrow.parquet", "parquet")
    with decoding(path, "a Parquet file"), parquet.ParquetFile(path) as file:
        groups = (file.metadata.row_group(group) for group in range(file.num_row_groups))
        check_size(path, sum(group.total_byte_size for group in groups))
        table = file.read()
    columns = [name for name in table.column_names if not name.startswith("__index_level_")]
    return Table(path, columns, range(1, len(table) + 1), lambda index: table.slice(index, 1).to_pylist()[0])


def _filled_lines(path: Path) -> tuple[list[str], list[int]]:
    lines = read_text(path).split("\n")
    return lines, [number for number, line in enumerate(lines, 1) if line.strip()]


def _plain(name: str) -> str:
    return name.strip().removeprefix("# ").casefold()
