"""Digests of all that an object holds, whatever its fields are called, and of calib's own code."""

import hashlib
import inspect
from collections.abc import Iterator, Mapping, Set
from enum import Enum
from functools import cache, partial
from pathlib import Path

import numpy as np

from calib.files import sha256

_PACKAGE = Path(__file__).parents[1]


def fingerprint(value: object) -> str:
    """Equal in any process for equal contents. A function counts by its name and the values that it has captured."""
    digest = hashlib.sha256()
    for piece in _pieces(value, ()):
        digest.update(len(piece).to_bytes(8))
        digest.update(piece)
    return digest.hexdigest()


@cache
def code_fingerprint() -> str:
    """A version number says too little: an install from git changes the code and keeps the number."""
    files = sorted(file for pattern in ("*.py", "*.json") for file in _PACKAGE.rglob(pattern))
    return fingerprint([(file.relative_to(_PACKAGE).as_posix(), sha256([file])) for file in files])


def _pieces(value: object, within: tuple[int, ...]) -> Iterator[bytes]:
    yield type(value).__qualname__.encode()
    if id(value) in within:
        return
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield ascii((value.dtype, value.shape)).encode()
        yield value.tobytes()
    elif (parts := _parts(value)) is None:
        yield ascii(value).encode()
    else:
        yield len(parts).to_bytes(8)
        for part in parts:
            yield from _pieces(part, (*within, id(value)))


def _parts(value: object) -> list[object] | None:
    """None if its `repr` tells all."""
    if isinstance(value, Enum | type | Path):
        return None
    if isinstance(value, np.ndarray):
        return [value.tolist()]
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, Set):
        return [*sorted(map(fingerprint, value))]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.isfunction(value):
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__module__, value.__qualname__, value.__code__.co_firstlineno, captured]
    held: list[object] = list(getattr(value, "__dict__", {}).items())
    held += [getattr(value, name, None) for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
    return held if held or type(value).__repr__ is object.__repr__ else None
