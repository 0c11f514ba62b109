"""The command group, and the mapping from errors to exit codes."""

import gc
import os
import signal
import traceback
from typing import Any

import click

from calib.errors import InputError
from calib_cli.commands import collect, compare, inspect, merge, quantize, run
from calib_cli.terminal import make_console, plain

BAD_INPUT, FAULT, INTERRUPTED = 2, 3, 130
_OBJECTS_PER_COLLECTION = 200_000


class _Calib(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
            raise
        except InputError as error:
            code, message = BAD_INPUT, f"Error: {error}"
        except (KeyboardInterrupt, click.Abort):
            code, message = INTERRUPTED, "Interrupted."
        except Exception as error:
            if os.environ.get("CALIB_TRACEBACK"):
                traceback.print_exc()
            code = FAULT
            message = f"A fault in calib: {error!r}. Please report it, with the output of a run with CALIB_TRACEBACK=1."
        make_console(stderr=True).print(plain(message), soft_wrap=True)
        ctx.exit(code)


@click.group(cls=_Calib, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="onnx-calib")
def cli() -> None:
    """Quantize an ONNX model, and prove that the result is still right.

    Exit codes: 0 passed, 1 the gate failed, 2 bad usage or input, 3 a fault in calib.
    """


for command in (run.run, compare.compare, inspect.inspect, collect.collect, merge.merge, quantize.quantize):
    cli.add_command(command)


def main() -> None:
    # A cancelled CI job sends SIGTERM, which must clean up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Imports and graphs make many objects and little garbage. The library collects between its stages.
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        cli(prog_name="calib")
    finally:
        gc.freeze()
