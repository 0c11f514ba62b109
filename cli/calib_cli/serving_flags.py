"""Flags that say where and how the model will be served."""

import click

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
    """For a command that makes no plan."""
    return with_flags(SERVING_FLAGS, command)
