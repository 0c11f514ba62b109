"""Temporary folders that do not outlive their process, however it ends."""

import os
import shutil
import sys
import tempfile
import threading
import weakref
from contextlib import suppress
from pathlib import Path

from calib.errors import InputError

SCRATCH_PREFIX, _LOCK = ".calib-draft-", "lock"
_live: set[Path] = set()

keeping = threading.RLock()
"""Held while files move out of these folders, so that `remove_all` never cuts that short."""


class Scratch:
    """A folder that lasts until it is closed or dropped. It is in `parent`, or else with other temporary files.

    Its process holds a lock on it. One whose lock is free is from a killed run, and the next one beside it removes it.
    """

    def __init__(self, parent: Path | None = None) -> None:
        parent = (parent or _temporary_folder()).absolute()
        _remove_abandoned(parent)
        with keeping:
            root = Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=parent))
            _live.add(root)
        held: list[int] = []
        self.close = weakref.finalize(self, _remove, root, held, os.getpid())
        # The lock gets its name only once it is held, so that no other run finds it free.
        held.append(os.open(root / "new", os.O_CREAT | os.O_RDWR))
        if _lock(held[0]):
            (root / "new").rename(root / _LOCK)
        self.path = root / "files"
        self.path.mkdir()

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.close()


def _temporary_folder() -> Path:
    try:
        return Path(tempfile.gettempdir())
    except OSError as error:
        raise InputError(
            "TMPDIR", "no folder takes temporary files", "Set it to one that may be written to."
        ) from error


def _remove_abandoned(parent: Path) -> None:
    with suppress(OSError):
        for root in [parent / name for name in os.listdir(parent) if name.startswith(SCRATCH_PREFIX)]:  # noqa: PTH208 (far quicker)
            with suppress(OSError), (root / _LOCK).open("r+b") as lock:
                if root not in _live and _lock(lock.fileno()):
                    shutil.rmtree(root, ignore_errors=True)


def remove_all() -> None:
    """For a process that is about to end without unwinding."""
    with keeping:
        for root in list(_live):
            shutil.rmtree(root, ignore_errors=True)


def _lock(descriptor: int) -> bool:
    """False if another process has it, or the file system has no locks."""
    if sys.platform != "win32":
        import fcntl

        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
    return False


def _remove(root: Path, held: list[int], owner: int) -> None:
    for descriptor in held:
        os.close(descriptor)
    if os.getpid() == owner:  # a loader may fork workers
        shutil.rmtree(root, ignore_errors=True)
        _live.discard(root)
