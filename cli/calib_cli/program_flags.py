"""`-- PROGRAM`: the command that runs a model's graphs."""

import click

from calib_cli.flags import Command, with_flags


def _after_dashes(ctx: click.Context, param: click.Parameter, words: tuple[str, ...]) -> tuple[str, ...] | None:
    """A stray word is a mistake, and must never be run."""
    typed = ctx.meta["calib.words"]
    if words and typed[-len(words) - 1 :] != ("--", *words):
        raise click.UsageError(f"Got unexpected extra argument ({words[0]}). A program goes after --.", ctx)
    return words or None


_FLAGS = [
    click.argument("program", nargs=-1, metavar="[-- PROGRAM...]", callback=_after_dashes),
    click.option(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help="Stop a program that prints nothing and calls no graph for this long. [default: 300]",
    ),
]


def program_flags(command: Command) -> Command:
    """Hand the command `program` and `timeout`. A settings file sets no argument, and so names no program."""
    return with_flags(_FLAGS, command)
