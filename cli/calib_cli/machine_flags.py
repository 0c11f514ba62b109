"""Flags that say where work runs."""

import functools
from typing import Any

import click

from calib.runtime.machine import CPU_PROVIDER, Machine, usable_cores
from calib_cli.flags import Command


def machine_flags(command: Command) -> Command:
    """Add the flags, and hand the command one `machine`."""

    @click.option("--threads", type=click.IntRange(min=1), help="Cores to use. Default: all that are allowed.")
    @click.option("--provider", default=CPU_PROVIDER, metavar="NAME", help="ONNX Runtime execution provider.")
    @click.option("--scheduler", metavar="ADDRESS", help="Spread the samples over this Dask scheduler's workers.")
    @functools.wraps(command)
    def gathered(*args: Any, threads: int | None, provider: str, scheduler: str | None, **kwargs: Any) -> Any:
        return command(*args, machine=Machine(threads or usable_cores(), provider, scheduler), **kwargs)

    return gathered
