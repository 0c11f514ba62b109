"""The command group, and the mapping from errors to exit codes."""

import os
import traceback
from typing import Any

import click

from calib.errors import InputError, ProgramError
from calib_cli import signals
from calib_cli.commands import collect, compare, inspect, merge, profile, quantize, run
from calib_cli.program_view import show_error_output
from calib_cli.subcommand import Subcommand
from calib_cli.terminal import make_console, plain

BAD_INPUT, FAULT, INTERRUPTED = 2, 3, signals.INTERRUPTED


class _Calib(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit):
            raise
        except (Exception, KeyboardInterrupt) as error:
            if signals.received.is_set():
                ctx.exit(INTERRUPTED)
            code, message = _outcome(error)
            error_output = error.error_output if isinstance(error, ProgramError) else ""
        make_console(stderr=True).print(plain(message), soft_wrap=True)
        show_error_output(make_console(stderr=True), error_output)
        ctx.exit(code)


def _outcome(error: BaseException) -> tuple[int, str]:
    if isinstance(error, InputError):
        return BAD_INPUT, f"Error: {error}"
    if isinstance(error, KeyboardInterrupt | click.Abort):
        return INTERRUPTED, "Interrupted."
    if os.environ.get("CALIB_TRACEBACK"):
        traceback.print_exception(error)
    return FAULT, f"A fault in calib: {error!r}. Please report it, with the output of a run with CALIB_TRACEBACK=1."


@click.group(cls=_Calib, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="onnx-calib")
def cli() -> None:
    """Quantize an ONNX model, and prove that the result is still right.

    Exit codes: 0 passed, 1 the gate failed or is undecided, 2 bad usage or input, 3 a fault in calib, 130 interrupted.
    """


_STAGES = collect.collect, merge.merge, quantize.quantize
for command in (run.run, compare.compare, inspect.inspect, profile.profile, *_STAGES):
    cli.add_command(Subcommand.of(command))
