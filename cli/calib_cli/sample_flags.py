"""Flags that the commands which calibrate have in common."""

import click

from calib_cli.plan_flags import PATH

data_flag = click.option("--data", type=PATH, metavar="PATH", help="The calibration samples: a folder or a file.")
batch_size_flag = click.option(
    "--batch-size",
    type=click.IntRange(min=1),
    default=1,
    metavar="N",
    help="Stack up to this many samples of equal shape, where the model allows it.",
)
