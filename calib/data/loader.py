"""Feeds from the user's own function."""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from calib.config import suggest
from calib.errors import InputError


def run_loader(loader: str, data: Path | None) -> Iterator[Any]:
    """What `file.py:function` yields. The function is given `data`, if there is any."""
    file, colon, name = loader.rpartition(":")
    path = Path(file)
    if not colon or not name.isidentifier():
        raise InputError("--loader", f"{loader!r} names no function", "Write it as file.py:function.")
    spec = importlib.util.spec_from_file_location(f"calib_loader_{path.stem}", path) if path.is_file() else None
    if spec is None or spec.loader is None:
        raise InputError(path, "no such Python file", "Write --loader file.py:function.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)  # so that it can import its neighbours, as a script can
    with _blaming(path):
        spec.loader.exec_module(module)

    function = getattr(module, name, None)
    if not callable(function):
        functions = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise InputError(path, f"has no function {name!r}", suggest(name, functions) if functions else "Define it.")
    arguments = [] if data is None else [data]
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError as error:
        fix = "A loader takes the path from --data or --eval as its one argument, and nothing without them."
        raise InputError(loader, f"cannot be called with {data or 'no path'} ({error})", fix) from error
    with _blaming(path):
        feeds = function(*arguments)
        if not isinstance(feeds, Iterable):
            raise InputError(loader, f"returned {type(feeds).__name__}", "Yield a dict of arrays for each sample.")
        yield from feeds


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if Path(frame.filename).resolve() == path.resolve()]
        where = f"{path}:{lines[-1]}" if lines else path
        raise InputError(where, f"the loader raised {type(error).__name__}: {error}", "Correct it there.") from error
