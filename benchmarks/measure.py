"""Timing whole commands, and printing tables."""

import os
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
    start = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in (0, 1):
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return Usage(time.perf_counter() - start, usage.ru_maxrss / 1024, process.returncode)


def run_peer(python: str, peer: str, folder: Path, output: Path) -> Usage:
    usage = measured(python, Path(__file__).with_name("peers.py"), peer, folder, output)
    if usage.exit_code:
        raise RuntimeError(f"{peer} failed on {folder}")
    return usage


def print_row(*cells: object) -> None:
    print(
        "| " + " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )


def print_header(titles: Iterable[str]) -> None:
    print_row(*(names := list(titles)))
    print("|" + "---|" * len(names))
