"""Feeds from the user's own function."""

import inspect
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from calib.errors import InputError
from calib.user_code import UserFunction, blaming, function_name, load_function


def run_loader(loader: UserFunction, data: Path | None) -> Iterator[Any]:
    """What the function yields. It is given `data`, if there is any."""
    function = load_function(loader, "loader")
    arguments = [] if data is None else [data]
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError as error:
        fix = "A loader takes the path from --data or --eval as its one argument, and nothing without them."
        raise InputError(function_name(loader), f"cannot be called with {data or 'no path'} ({error})", fix) from error
    with blaming(loader, "loader"):
        feeds = function(*arguments)
        if not isinstance(feeds, Iterable):
            raise InputError(
                function_name(loader), f"returned {type(feeds).__name__}", "Yield a dict of arrays for each sample."
            )
        yield from feeds
