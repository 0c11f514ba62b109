"""Samples from tables: a row is a sample."""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.data.conform import batched_shape, unflatten
from calib.data.files.tables import Table, open_table
from calib.data.readers.reader import TABLE_OPTIONS, Listing, Rank, Reader
from calib.data.signature import TensorSpec, listed
from calib.data.source import LABEL, Pieces, ReadRequest, SampleSource, decoding, plain_suffix
from calib.errors import InputError

Encoder = Callable[[Sequence[str]], Mapping[str, NDArray[Any]]]
RowReader = Callable[[Mapping[str, Any], str], Mapping[str, Any]]
"""From a row's cells, and its place for messages, to arrays by input name."""
Opener = Callable[[Path, Collection[str], bool], Table]

_TEXT_COLUMNS = ("text", "sentence")
_INTEGER = re.compile(r"[-+]?[0-9]{1,18}")


def read_tables(listing: Listing, request: ReadRequest, opener: Opener = open_table) -> SampleSource:
    options = request.options
    named = [*options.text_columns, *options.columns]
    expected = [*named, *request.label_names, *_TEXT_COLUMNS, *(spec.name for spec in request.wanted)]
    numbered = bool(named) and all(name.isdecimal() for name in named)
    files, tables = [], []
    for file in listing.files:
        with request.skipping():
            table = opener(listing.folder / file, expected, numbered)
            if not table.lines:
                raise InputError(table.path, "holds no samples", "Give a file with a row or a line for each sample.")
            files.append(file)
            tables.append(table)
    if tables and not options.tokenizer and _needs_tokenizer(tables[0], request):
        request = replace(request, options=replace(options, tokenizer=request.found(_tokenizer_in, "texts")))
    encode = None
    if request.options.tokenizer:
        from calib.data.preprocess.tokens import text_encoder

        encode = text_encoder(request.options.tokenizer, request)
    labels = [next(filter(None, map(table.find, request.label_names)), None) for table in tables]
    readers = [_row_reader(table, tables[0], request, encode) for table in tables]
    pieces = Pieces(
        [len(table.lines) for table in tables], lambda file, row: f"{files[file]}:{tables[file].lines[row]}"
    )

    def read(index: int) -> Mapping[str, Any]:
        file, row = pieces.locate(index)
        cells, label = tables[file].row(row), labels[file]
        where = str(listing.folder / pieces[index])
        arrays = readers[file](cells, where)
        return arrays if label is None else {**arrays, LABEL: tables[file].as_number(cells.get(label, ""))}

    return SampleSource(listing.folder, pieces, read)


def _needs_tokenizer(table: Table, request: ReadRequest) -> bool:
    has_text = request.options.text_columns or any(map(table.find, _TEXT_COLUMNS))
    is_encoded = request.options.columns or all(table.find(spec.name) for spec in request.wanted)
    return bool(has_text) and not is_encoded and any(spec.dtype.kind in "iu" for spec in request.wanted)


def _tokenizer_in(folder: Path) -> Path | None:
    return file if (file := folder / "tokenizer.json").is_file() else None


def _row_reader(table: Table, first: Table, request: ReadRequest, encode: Encoder | None) -> RowReader:
    """The first table sets the order of the features for all."""
    options, wanted = request.options, request.wanted
    if encode is not None:
        texts = _text_columns(table, options.text_columns)
        return lambda cells, where: encode([str(_filled(cells, column, where)) for column in texts])
    if not options.columns and not options.text_columns and all(table.find(spec.name) for spec in wanted):
        columns = {spec: table.column(spec.name) for spec in wanted}
        return lambda cells, where: {
            spec.name: _array(cells, [column], spec, table, where) for spec, column in columns.items()
        }
    takes_strings = len(wanted) == 1 and wanted[0].dtype.kind == "O"
    if not takes_strings and (options.text_columns or any(map(table.find, _TEXT_COLUMNS))):
        cause = f"holds text, but the model takes {listed(wanted)}"
        raise InputError(table.path, cause, "Pass --tokenizer with the model's tokenizer.json.")
    if len(wanted) != 1:
        cause = f"has the columns {', '.join(table.columns[:20])}, but the model takes {listed(wanted)}"
        raise InputError(table.path, cause, "Name a column after each input, or pass --tokenizer for text.")

    spec = wanted[0]
    features = [table.column(name) for name in options.columns or options.text_columns or _features(first, request)]
    if not _fits(len(features), spec):
        cause = f"has {len(features)} feature columns ({', '.join(features[:20])}), but the model takes {spec}"
        raise InputError(table.path, cause, "Choose them with --column, or name the --label-column.")
    if not options.columns and len(features) > 1 and not features[0].isdecimal():
        order = f"it gets the table's columns in the file's order: {', '.join(features[:20])}"
        request.warn(f"The model does not name its features, so {order}. If that is wrong, list them with --column.")
    return lambda cells, where: {spec.name: _array(cells, features, spec, table, where)}


def _features(table: Table, request: ReadRequest) -> list[str]:
    """Every column but the label. Where those are too many, the model's size may single out the numeric ones."""
    spec, labels = request.wanted[0], [table.find(name) for name in request.label_names]
    columns = [column for column in table.columns if column and column not in labels]
    takes_one_text = spec.dtype.kind == "O" and spec.shape is not None and len(spec.shape) < 2
    if takes_one_text and len(columns) > 1:
        return _text_columns(table, ())
    if _fits(len(columns), spec):
        return columns
    numeric = [column for column in columns if table.has_numbers(column)]
    if not _fits(len(numeric), spec):
        return columns
    words = ", ".join(column for column in columns if column not in numeric)
    request.warn(f"Left out the columns of {table.path} that hold no numbers: {words}.")
    return numeric


def _fits(columns: int, spec: TensorSpec) -> bool:
    """A single column may hold a list in each cell."""
    if columns == 1 or spec.shape is None:
        return columns > 0
    try:
        unflatten(columns, spec, spec.name)
    except InputError:
        return False
    return True


def _text_columns(table: Table, named: Sequence[str]) -> list[str]:
    if len(named) > 2:
        raise InputError("--text-column", f"was given {len(named)} times", "Give it once, or twice for pairs.")
    if len(named) == 1 and plain_suffix(table.path) == "txt":
        return ["text"]
    # Any other name may be the first sample of a table that has no header.
    names = named or [name for name in _TEXT_COLUMNS if table.find(name)]
    if not named and len(names) != 1:
        fix = f"Pass --text-column with one of {', '.join(table.columns[:20])}. Without a header, count from 1."
        raise InputError(table.path, "it is not clear which column holds the text", fix)
    return [table.column(name) for name in names]


def _filled(cells: Mapping[str, Any], column: str, where: str) -> Any:
    value = cells.get(column)
    if value is None or (isinstance(value, str) and not value.strip()):
        raise InputError(where, f"the column {column!r} is empty", "Fill or remove the row, or pass --skip-bad.")
    return value


def _array(cells: Mapping[str, Any], columns: Sequence[str], spec: TensorSpec, table: Table, where: str) -> Any:
    values = [_filled(cells, column, where) for column in columns]
    if spec.dtype.kind != "O":
        values = [_number(value, column, table, where) for value, column in zip(values, columns, strict=True)]
    with decoding(where, "a row of numbers"):
        array = np.array(values[0] if len(values) == 1 else values, object if spec.dtype.kind == "O" else None)
    if spec.shape is None:
        return np.atleast_2d(array)
    if array.ndim > 1 or batched_shape(array.shape, spec) is not None:
        return array
    return array.reshape(unflatten(array.size, spec, where))


def _number(value: Any, column: str, table: Table, where: str) -> Any:
    """A cell as a number, or as the list of numbers that it spells in JSON."""
    if not isinstance(value, str):
        return value
    text = value.strip().replace("\N{MINUS SIGN}", "-")
    if _INTEGER.fullmatch(text):
        return int(text)
    try:
        if text.startswith("[") or text.lower() in ("true", "false"):
            return json.loads(text.lower())
        if table.decimal_mark == "." or "." not in text:
            return float(table.as_number(text))
    except (ValueError, RecursionError):
        pass
    mark = {".": "point", ",": "comma"}.get(table.decimal_mark)
    fix = f"Write it with a decimal {mark}, as elsewhere in this table, and with no thousands separator or unit."
    fix = fix if mark else "Write no unit or thousands separator. If the mark is decimal, add a 0, as in 1,2340."
    raise InputError(where, f"{value[:40]!r} in the column {column!r} is not a plain number", fix)


READER = Reader(
    "tables",
    ("csv", "jsonl", "parquet", "tsv", "ndjson", "csv.gz", "jsonl.gz", "tsv.gz", "ndjson.gz"),
    read_tables,
    Rank.TABLES,
    TABLE_OPTIONS,
    asked_for=lambda options: options.text_columns or options.columns,
)
