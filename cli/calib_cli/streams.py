"""Output that cannot fail. A closed pipe or a narrow encoding changes neither the work nor the exit code."""

import io
import sys
from contextlib import suppress
from typing import Any


class _Forgiving(io.RawIOBase):
    def __init__(self, raw: Any) -> None:
        self._raw = raw

    def write(self, data: Any) -> int:
        with suppress(OSError):
            return int(self._raw.write(data) or 0)
        return len(data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return int(self._raw.fileno())

    def isatty(self) -> bool:
        return bool(self._raw.isatty())


def make_forgiving() -> None:
    """This also covers what the user's own loader or metric prints."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if isinstance(stream, io.TextIOWrapper):
            stream.flush()
            buffer = io.BufferedWriter(_Forgiving(getattr(stream.buffer, "raw", stream.buffer)))
            setattr(sys, name, io.TextIOWrapper(buffer, stream.encoding, "backslashreplace", line_buffering=True))
