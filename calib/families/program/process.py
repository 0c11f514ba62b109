"""Running a command so that neither it nor its recordings outlive calib."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from calib.families.program.hook import EVENTS, STDOUT
from calib.scratch import Scratch

STDERR = "stderr"
_POLL_SECONDS, _GRACE_SECONDS = 0.2, 1.0
# Some twenty million calls, or lines. A program that loops must not fill the disk.
_MOST_OUTPUT = 2 << 30
# It reads the process group that is running, or 0, until calib's end closes the pipe.
_JANITOR = """
import os, shutil, signal, sys
group = int(([0] + sys.stdin.read().split())[-1])
try:
    group and (os.killpg(group, signal.SIGKILL) if hasattr(os, "killpg") else os.kill(group, signal.SIGTERM))
finally:
    for attempt in range(3):
        shutil.rmtree(sys.argv[1], ignore_errors=True)
"""


class Hang(Exception):
    """Its message says how."""


class WorkFolder:
    """A temporary folder to run programs from. A small process clears up if calib is killed."""

    def __init__(self) -> None:
        self._scratch, self._count = Scratch(), 0
        self._janitor = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _JANITOR, self._scratch.path.parent],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        self.results = self.new_folder()
        """For what one run leaves to the next."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._scratch.close()
        self._janitor.kill()  # a worker that the caller forked may hold the pipe open
        self._janitor.communicate()

    def new_folder(self) -> Path:
        self._count += 1
        (folder := self._scratch.path / str(self._count)).mkdir()
        return folder

    def run(self, words: Sequence[str], env: Mapping[str, str], folder: Path, quiet: float, longest: float) -> int:
        """The exit code. It may go `quiet` seconds with no output and no call of a graph, and take `longest` in all."""
        with (folder / STDOUT).open("ab") as stdout, (folder / STDERR).open("ab") as stderr:
            process = subprocess.Popen(
                words, env=env, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, start_new_session=True
            )
        try:
            self._tell(process.pid)
            return _wait(process, [folder / STDOUT, folder / EVENTS], quiet, longest)
        finally:
            _end(process)
            self._tell(0)

    def _tell(self, group: int) -> None:
        assert self._janitor.stdin is not None
        with suppress(OSError):
            self._janitor.stdin.write(f"{group}\n".encode())


def _wait(process: subprocess.Popen[bytes], signs: Sequence[Path], quiet: float, longest: float) -> int:
    start = latest = time.monotonic()
    seen = 0
    while True:
        with suppress(subprocess.TimeoutExpired):
            return process.wait(_POLL_SECONDS)
        now, size = time.monotonic(), sum(file.stat().st_size for file in signs)
        latest, seen = (now, size) if size != seen else (latest, seen)
        if now - latest > quiet:
            raise Hang(f"for {quiet:g} seconds it printed nothing and called no graph")
        if size > _MOST_OUTPUT:
            raise Hang(f"its output and its list of calls have passed {_MOST_OUTPUT >> 30} GB")
        if now - start > longest:
            raise Hang(f"it had not ended after {longest:g} seconds")


def _end(process: subprocess.Popen[bytes]) -> None:
    """With all that it started."""
    if sys.platform == "win32":
        process.kill()
    else:
        try:
            with suppress(OSError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGTERM)
                process.wait(_GRACE_SECONDS)
        finally:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
    process.wait()
