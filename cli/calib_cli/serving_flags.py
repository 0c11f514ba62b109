"""Flags that say where and how the model will be served."""

import functools
from dataclasses import fields, replace
from typing import Any

import click

from calib.options import Serving
from calib_cli.flags import Command, with_flags

_COUNT = click.IntRange(min=1)
SERVING_FLAGS = (
    click.option(
        "--profile",
        metavar="FILE",
        help="The speeds of the CPU that will run it, from `calib profile`. [default: x86-avx2]",
    ),
    click.option("--serve-threads", type=_COUNT, default=1, metavar="N", help="The threads it will have. [default: 1]"),
    click.option("--serve-batch", type=_COUNT, default=1, metavar="N", help="The samples in one call. [default: 1]"),
)


def serving_flags(command: Command) -> Command:
    """For a command that makes no plan: add the flags, and put them into its `compare_options`."""

    @functools.wraps(command)
    def gathered(*args: Any, compare_options: Any, **flags: Any) -> Any:
        given = {item.name: flags.pop(item.name) for item in fields(Serving)}
        return command(*args, compare_options=replace(compare_options, **given), **flags)

    return with_flags(SERVING_FLAGS, gathered)
