"""`calib merge`."""

from pathlib import Path

import click

import calib
from calib_cli.config_flag import FlagOnly
from calib_cli.flags import PATH
from calib_cli.statistics_view import show_written
from calib_cli.terminal import make_console


@click.command()
@click.argument("files", metavar="STATS...", type=PATH, nargs=-1, required=True)
@click.option("-o", "--output", cls=FlagOnly, type=PATH, required=True, metavar="FILE", help="The file to write.")
def merge(files: tuple[Path, ...], output: Path) -> None:
    """Join the statistics of shards."""
    show_written(make_console(), output, calib.merge_statistics(files, output))
