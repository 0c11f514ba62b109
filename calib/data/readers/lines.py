"""Samples from text files: a line is a sample. A file of numbers, as np.savetxt writes it, may also be one sample."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.data.conform import batched_shape, unflatten
from calib.data.files.delimited import holds_numbers, split_rows
from calib.data.files.tables import Table, headed_table, line_table
from calib.data.readers.reader import TABLE_OPTIONS, Listing, Rank, Reader
from calib.data.readers.tables import read_tables
from calib.data.signature import TensorSpec
from calib.data.source import ReadRequest, SampleSource, decoding, first_lines
from calib.errors import InputError


def read_lines(listing: Listing, request: ReadRequest) -> SampleSource:
    first = listing.folder / listing.files[0]
    takes_text = request.options.tokenizer or any(spec.dtype.kind == "O" for spec in request.wanted)
    if takes_text or not _has_numbers(first):
        return read_tables(listing, request, lambda path, expected, numbered: line_table(path))
    if len(request.wanted) == 1 and not request.options.columns and _is_one_sample(first, spec := request.wanted[0]):
        return SampleSource(
            listing.folder,
            listing.files,
            lambda index: {spec.name: _sample(listing.folder / listing.files[index], spec)},
        )
    return read_tables(
        listing,
        request,
        lambda path, expected, numbered: headed_table(path, split_rows(path), expected, numbered=numbered),
    )


def _has_numbers(path: Path) -> bool:
    try:
        return holds_numbers(first_lines(path))
    except InputError:  # it is raised again, or skipped, when the file is read
        return False


def _is_one_sample(path: Path, spec: TensorSpec) -> bool:
    """One value on each line where a sample has several, or a matrix where a sample is one."""
    table = _table(path)
    rows, width = len(table.lines), len(table.columns)
    if not spec.shape or len(spec.shape) < 2 or (batched_shape((width,), spec) and (width > 1 or spec.fixed(-1))):
        return False
    if width == 1:
        return None in map(spec.fixed, range(1, len(spec.shape))) or spec.least_values > (spec.fixed(0) or 1)
    return batched_shape(_padded((rows, width), spec), spec) is not None


def _padded(shape: tuple[int, ...], spec: TensorSpec) -> tuple[int, ...]:
    return (1,) * (len(spec.shape or ()) - len(shape)) + shape


def _table(path: Path) -> Table:
    return headed_table(path, split_rows(path), ())


def _sample(path: Path, spec: TensorSpec) -> NDArray[Any]:
    table = _table(path)
    with decoding(path, "a table of numbers"):
        rows = (table.row(index).values() for index in range(len(table.lines)))
        values = np.array([[float(table.as_number(cell)) for cell in row] for row in rows])
    is_column = len(table.columns) == 1
    return values.reshape(unflatten(values.size, spec, path) if is_column else _padded(values.shape, spec))


def _idle(listing: Listing) -> tuple[str, ...]:
    return () if _has_numbers(listing.folder / listing.files[0]) else ("columns", "text_columns")


READER = Reader("text", ("txt", "txt.gz"), read_lines, Rank.TEXT, TABLE_OPTIONS, recognizes=_has_numbers, idle=_idle)
