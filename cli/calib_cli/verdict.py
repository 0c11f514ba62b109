"""How the commands that gate a model end."""

from typing import TYPE_CHECKING

import click

from calib_cli.program_view import show_error_output
from calib_cli.summary import show_report
from calib_cli.terminal import make_console

if TYPE_CHECKING:
    from calib.report.report import Report


def show_verdict(report: "Report") -> None:
    """It exits 1 unless the gate passed. It also shows the error output of a program that crashed."""
    show_report(make_console(), report)
    if not report.passed:
        for task in (task for task in report.comparison.tasks if task.task == "program"):
            show_error_output(make_console(stderr=True), "".join(example.quantized_text for example in task.examples))
        click.get_current_context().exit(1)
