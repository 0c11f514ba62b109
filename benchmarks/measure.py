"""Timing whole commands, and printing tables."""

import json
import resource
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

CALIB = Path(sys.executable).with_name("calib")


class Usage(NamedTuple):
    seconds: float
    peak_mib: float
    exit_code: int


def measured(*command: object) -> Usage:
    """Run a command quietly. An exit code over 1 is an error."""
    # On Linux a child's peak starts at its parent's, so a small process in between does the measuring.
    usage = Usage(*json.loads(subprocess.check_output([sys.executable, __file__, *map(str, command)])))
    if usage.exit_code not in (0, 1):
        raise subprocess.CalledProcessError(usage.exit_code, list(map(str, command)))
    return usage


def _run(command: list[str]) -> Usage:
    start = time.perf_counter()
    code = subprocess.call(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return Usage(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024, code)


def run_calib(folder: Path, *flags: object, command: Path = CALIB) -> Usage:
    return measured(command, "run", folder / "model.onnx", "--data", folder / "data", *flags)


def run_peer(python: str, peer: str, folder: Path, output: Path) -> Usage | None:
    """None if the peer gives up on this model."""
    usage = measured(python, Path(__file__).with_name("peers.py"), peer, folder, output)
    return None if usage.exit_code else usage


def print_row(*cells: object) -> None:
    print(
        "| " + " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )


def print_header(titles: Iterable[str]) -> None:
    print_row(*(names := list(titles)))
    print("|" + "---|" * len(names))


if __name__ == "__main__":
    print(json.dumps(_run(sys.argv[1:])))
