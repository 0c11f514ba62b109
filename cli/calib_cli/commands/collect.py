"""`calib collect`."""

from pathlib import Path
from typing import Any

import click

import calib
from calib_cli.config_flag import FlagOnly, config_flag
from calib_cli.data_flags import data_flags
from calib_cli.flags import PATH, batch_size_flag, data_flag
from calib_cli.machine_flags import machine_flags
from calib_cli.statistics_view import show_written
from calib_cli.terminal import make_console, progress_display


def _shard(ctx: click.Context, param: click.Parameter, word: str) -> tuple[int, int]:
    try:
        index, count = map(int, word.split("/"))
    except ValueError:
        raise click.BadParameter(f"{word!r} is not I/N, such as 0/4.") from None
    return index, count


@click.command()
@click.argument("model", type=PATH)
@data_flag
@click.option("-o", "--output", cls=FlagOnly, type=PATH, required=True, metavar="FILE", help="The file to write.")
@click.option("--shard", default="0/1", callback=_shard, metavar="I/N", help="Only part I of N, counting from 0.")
@click.option("--resume", is_flag=True, help="Continue from the checkpoint of an interrupted run, if there is one.")
@batch_size_flag
@data_flags
@machine_flags
@config_flag
def collect(model: Path, data: Path | None, output: Path, **arguments: Any) -> None:
    """Gather the statistics of a model's activations into a file."""
    with progress_display() as progress:
        summary = calib.collect_statistics(model, data, output, progress=progress, **arguments)
    show_written(make_console(), output, summary)
