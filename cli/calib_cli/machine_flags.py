"""Flags that say where work runs."""

import functools
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import click

from calib.runtime.machine import CPU_PROVIDER, Machine, usable_cores
from calib_cli.config_flag import FlagOnly
from calib_cli.flags import PATH, Command


def machine_flags(command: Command) -> Command:
    """Add the flags, and hand the command one `machine`."""

    @click.option("--threads", type=click.IntRange(min=1), help="Cores to use. Default: all that are allowed.")
    @click.option("--provider", default=CPU_PROVIDER, metavar="NAME", help="Where to run, as in cuda, qnn or openvino.")
    @click.option("--scheduler", metavar="ADDRESS", help="Spread the samples over this Dask scheduler's workers.")
    # A library is code, so a settings file that merely lies in the folder cannot name one.
    @click.option("--custom-ops", cls=FlagOnly, type=PATH, multiple=True, metavar="LIBRARY", help="Load custom ops.")
    @functools.wraps(command)
    def gathered(*args: Any, threads: int | None, provider: str, scheduler: str | None, **kwargs: Any) -> Any:
        with _loaded(kwargs.pop("custom_ops"), scheduler):
            return command(*args, machine=Machine(threads or usable_cores(), provider, scheduler), **kwargs)

    return gathered


def _loaded(libraries: tuple[Path, ...], scheduler: str | None) -> AbstractContextManager[None]:
    if not libraries:
        return nullcontext()
    if scheduler:
        raise click.UsageError("--custom-ops loads a library on this machine only. Leave out --scheduler.")
    from calib.runtime.session import custom_ops

    return custom_ops(*libraries)
