"""ArmnnQuantizer's list: rows of `pass id, binding id, path` with no header."""

import re
from pathlib import Path

from calib.data.files.delimited import split_rows
from calib.data.readers.arrays import read_bundles
from calib.data.readers.bundles import Bundle, listed_file
from calib.data.readers.reader import Listing, ListReader
from calib.data.source import ReadRequest, SampleSource, first_lines
from calib.errors import InputError, suggest

_ID = re.compile(r"\d{1,30}")
_FILE_NAME = re.compile(r"[^,;\t]*\.[a-zA-Z]{2,11}")


def read_list(listing: Listing, request: ReadRequest) -> SampleSource:
    path = listing.folder / listing.files[0]
    return read_bundles(path.parent, _bundles(path, request), request)


def _recognizes(path: Path, request: ReadRequest) -> bool:
    """Whether the first row of three cells ends in the name of a file, which no header and no number does."""
    if request.options.tokenizer or request.options.columns:
        return False
    for line in first_lines(path):
        cells = [cell.strip('" ') for cell in re.split("[,;\t]", line, maxsplit=2)]
        if len(cells) == 3 and (name := cells[2].strip('" ,;\t')) and not _is_header(cells):
            may_be_path = cells[0].isdecimal() and len(name) < 256 and name.isprintable()
            return bool(_FILE_NAME.fullmatch(name)) or (may_be_path and listed_file(name, path.parent).is_file())
    return False


def _bundles(path: Path, request: ReadRequest) -> list[Bundle]:
    """Rows with one pass id form a sample, and samples come in the order of their ids."""
    passes: dict[int, dict[str, str]] = {}
    rows = split_rows(path)
    for index, line in enumerate(rows.lines):
        cells = [cell.strip() for cell in rows.cells(index) if cell.strip()]
        if not passes and not cells[0].isdecimal() and (len(cells) < 3 or _is_header(cells)):
            continue  # a title or a header
        where = f"{path}:{line}"
        if len(cells) != 3 or not _ID.fullmatch(cells[0]):
            raise InputError(where, "is not a row of `pass id, binding id, path`", "Correct or remove it.")
        files, name = passes.setdefault(int(cells[0]), {}), _input_name(cells[1], request, where)
        if name in files:
            raise InputError(where, f"pass {cells[0]} already has a tensor for {name}", "Give each sample its own id.")
        files[name] = str(listed_file(cells[2], path.parent).absolute())
    return [Bundle(f"{path.name}[{number}]", files) for number, files in sorted(passes.items())]


def _is_header(cells: list[str]) -> bool:
    return cells[0].lower().startswith("pass") and cells[1].lower().startswith("binding")


def _input_name(binding: str, request: ReadRequest, where: str) -> str:
    names = [spec.name for spec in request.inputs]
    if binding in names:
        return binding
    if _ID.fullmatch(binding) and int(binding) < len(names):
        return names[int(binding)]
    fix = f"Use an input's name, or its index from 0 to {len(names) - 1}. {suggest(binding, names)}"
    raise InputError(where, f"the model has no input {binding!r}", fix)


READER = ListReader(("csv", "tsv"), read_list, _recognizes, options=("size",))
