"""`calib compare`."""

from pathlib import Path

import click

import calib
from calib.data.options import DataOptions
from calib.objective.options import CompareOptions
from calib.objective.thresholds import Thresholds
from calib.runtime.machine import Machine
from calib_cli.config_flag import reported_config_flag
from calib_cli.data_flags import data_flags
from calib_cli.flags import PATH
from calib_cli.gate_flags import gate_flags
from calib_cli.machine_flags import machine_flags
from calib_cli.program_flags import program_flags
from calib_cli.program_view import show_failure
from calib_cli.serving_flags import serving_flags
from calib_cli.summary import show_report
from calib_cli.terminal import make_console, progress_display
from calib_cli.verbose_flag import verbose_flag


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
def compare(
    float_model: Path,
    quantized: Path,
    data: Path | None,
    thresholds: Thresholds,
    compare_options: CompareOptions,
    reports: tuple[Path, ...],
    examples: bool,
    data_options: DataOptions,
    machine: Machine,
    notes: tuple[str, ...],
    program: tuple[str, ...] | None,
    timeout: float | None,
) -> None:
    """Report on a model from any quantizer, and gate it."""
    with progress_display() as progress:
        report = calib.compare_files(
            float_model,
            quantized,
            data,
            thresholds=thresholds,
            options=compare_options,
            data_options=data_options,
            machine=machine,
            reports=reports,
            examples=examples,
            progress=progress,
            notes=notes,
            program=program,
            timeout=timeout,
        )
    show_report(make_console(), report)
    if not report.passed:
        show_failure(make_console(stderr=True), report)
        click.get_current_context().exit(1)
