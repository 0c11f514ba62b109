"""Functions of the user's, given as they are or named as `file.py:function`."""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from calib.errors import InputError, suggest

UserFunction = str | Callable[..., Any]


def function_name(spec: UserFunction) -> str:
    """For messages and reports. It holds no address, so it is the same from run to run."""
    return spec if isinstance(spec, str) else getattr(spec, "__name__", type(spec).__name__)


def load_function(spec: UserFunction, role: str) -> Callable[..., Any]:
    """`role` is the flag that named it, without its dashes."""
    if callable(spec):
        return spec
    file, colon, name = spec.rpartition(":")
    path = Path(file)
    if not colon or not name.isidentifier():
        raise InputError(f"--{role}", f"{spec!r} names no function", "Write it as file.py:function.")
    found = importlib.util.spec_from_file_location(f"calib_{role}_{path.stem}", path) if path.is_file() else None
    if found is None or found.loader is None:
        raise InputError(path, "no such Python file", f"Write --{role} file.py:function.")
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)  # so that it can import its neighbours, as a script can
    with blaming(spec, role):
        found.loader.exec_module(module)
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        functions = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise InputError(path, f"has no function {name!r}", suggest(name, functions) if functions else "Define it.")
    return function


@contextmanager
def blaming(spec: UserFunction, role: str) -> Iterator[None]:
    """Turn whatever the user's code raises into an error that names its line."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        path = _source_file(spec)
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if Path(frame.filename).resolve() == path.resolve()]
        where = f"{path}:{lines[-1]}" if lines else path if isinstance(spec, str) else function_name(spec)
        raise InputError(where, f"the {role} raised {type(error).__name__}: {error}", "Correct it there.") from error


def _source_file(spec: UserFunction) -> Path:
    if isinstance(spec, str):
        return Path(spec.rpartition(":")[0])
    return Path(code.co_filename if (code := getattr(spec, "__code__", None)) else "")
