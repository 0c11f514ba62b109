"""`calib run`."""

from pathlib import Path
from typing import Any

import click

import calib
from calib_cli.config_flag import reported_config_flag
from calib_cli.data_flags import data_flags
from calib_cli.flags import PATH, batch_size_flag, choice, data_flag
from calib_cli.gate_flags import gate_flags
from calib_cli.machine_flags import machine_flags
from calib_cli.plan_flags import plan_flags
from calib_cli.program_flags import program_flags
from calib_cli.terminal import progress_display
from calib_cli.verbose_flag import verbose_flag
from calib_cli.verdict import show_verdict


@click.command()
@click.argument("model", type=PATH)
@data_flag
@click.option(
    "--eval", "evaluation", type=PATH, metavar="PATH", help="Samples for the gate. [default: held back from --data]"
)
@choice("effort", "How long to search. fast decides from the statistics alone.", "default")
@click.option("--aim", type=float, metavar="DB", help="The fastest plan of this fidelity, as a report lists it.")
@click.option("--cache", type=PATH, metavar="FOLDER", help="Keep measurements here, so that a later run is quicker.")
@plan_flags
@program_flags
@gate_flags
@batch_size_flag
@data_flags
@machine_flags
@verbose_flag
@reported_config_flag
def run(model: Path, data: Path | None, **arguments: Any) -> None:
    """Quantize a model, compare it with float, and gate it."""
    with progress_display() as progress:
        report = calib.run(model, data, progress=progress, **arguments)
    show_verdict(report)
