"""Finding the rows in a JSON document, in the layouts that people, pandas and Hugging Face write."""

from pathlib import Path
from typing import Any

from calib.errors import InputError


def json_rows(document: object, path: Path) -> list[dict[str, Any]]:
    if isinstance(document, dict) and (rows := _from_object(document)) is not None:
        document = rows
    if not isinstance(document, list):
        fix = "Give a list with an object for each sample, or an object with a list for each column."
        raise InputError(path, "is JSON, but not a table", fix)
    return [row if isinstance(row, dict) else {"text" if isinstance(row, str) else "value": row} for row in document]


def _from_object(document: dict[str, Any]) -> list[Any] | None:
    names, data, values = document.get("columns"), document.get("data"), list(document.values())
    if isinstance(names, list) and isinstance(data, list):  # pandas' orient="split"
        is_even = all(isinstance(row, list) and len(row) == len(names) for row in data)
        return [dict(zip(map(str, names), row, strict=True)) for row in data] if is_even else None
    lists = [value for value in values if isinstance(value, list)]
    if len(lists) == 1 and all(isinstance(row, dict) for row in lists[0]):  # beside a version or a schema
        return lists[0]
    if values and len(lists) == len(values):
        is_even = len(set(map(len, lists))) == 1
        return [dict(zip(document, row, strict=True)) for row in zip(*lists, strict=True)] if is_even else None
    if not values or not all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values):
        return None
    if all(map(str.isdecimal, values[0])):  # pandas' default: each column by row number
        return [{name: column[row] for name, column in document.items()} for row in values[0]]
    return values if all(map(str.isdecimal, document)) else None
