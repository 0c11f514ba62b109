"""The entry point. It takes charge of the process before anything slow is imported."""

import gc
import os
import warnings

from calib_cli import signals, streams

_OBJECTS_PER_COLLECTION = 200_000


def main() -> None:
    streams.make_forgiving()
    with signals.ending_the_process():
        # It would leave files in the home folder and send events. ONNX Runtime reads this when it is imported.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        # Pillow would print about odd EXIF data, and about sizes that calib has a limit of its own for.
        warnings.filterwarnings("ignore", module=r"PIL\.")
        # Imports and graphs make many objects and little garbage. The library collects between its stages.
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        from calib_cli.group import cli
        from calib_cli.startup import start_quickly

        start_quickly(cli)
        try:
            cli(prog_name="calib")
        finally:
            gc.freeze()
