"""What the commands' flags are made from, and the few flags that belong to no group."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from calib.errors import flag_of
from calib.options import CHOICES

Command = Callable[..., Any]
Flag = Callable[[Command], Command]

PATH = click.Path(path_type=Path)


def choice(name: str, help: str, default: str | None = None, cls: type[click.Option] = click.Option) -> Flag:
    kind = click.Choice(CHOICES[name], case_sensitive=False)
    return click.option(flag_of(name), cls=cls, type=kind, default=default, show_default=default is not None, help=help)


def with_flags(flags: Sequence[Flag], command: Command) -> Command:
    """`--help` lists them in this order."""
    for flag in reversed(flags):
        command = flag(command)
    return command


def pop_fields(kind: Any, flags: dict[str, Any]) -> dict[str, Any]:
    """Take out of `flags` those that are named like a field of this dataclass."""
    return {item.name: flags.pop(item.name) for item in fields(kind) if item.name in flags}


data_flag = click.option("--data", type=PATH, metavar="PATH", help="The calibration samples: a folder or a file.")
batch_size_flag = click.option(
    "--batch-size",
    type=click.IntRange(min=1),
    default=1,
    metavar="N",
    help="Stack up to this many samples of equal shape, where the model allows it.",
)
