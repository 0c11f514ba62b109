"""`calib compare`."""

from pathlib import Path
from typing import Any

import click

import calib
from calib_cli.config_flag import reported_config_flag
from calib_cli.data_flags import data_flags
from calib_cli.flags import PATH
from calib_cli.gate_flags import gate_flags
from calib_cli.machine_flags import machine_flags
from calib_cli.program_flags import program_flags
from calib_cli.serving_flags import serving_flags
from calib_cli.terminal import progress_display
from calib_cli.verbose_flag import verbose_flag
from calib_cli.verdict import show_verdict


@click.command()
@click.argument("float_model", metavar="FLOAT", type=PATH)
@click.argument("quantized", type=PATH)
@click.option("--data", type=PATH, metavar="PATH", help="The samples to compare on: a folder or a file.")
@program_flags
@gate_flags
@serving_flags
@data_flags
@machine_flags
@verbose_flag
@reported_config_flag
def compare(float_model: Path, quantized: Path, data: Path | None, **arguments: Any) -> None:
    """Report on a model from any quantizer, and gate it."""
    options = arguments.pop("compare_options")
    with progress_display() as progress:
        report = calib.compare_files(float_model, quantized, data, options=options, progress=progress, **arguments)
    show_verdict(report)
