"""Ending within seconds on Ctrl-C, on a cancelled job's SIGTERM and on a closed terminal's SIGHUP.

Python handles a signal only between its own steps, and one call into ONNX Runtime may never return. So a second thread
hears of the signal at once, and ends the process if the main thread has not done so in time.
"""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

INTERRUPTED = 130
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
# Time to finish a batch and take leave of a cluster, and well inside the ten seconds that Docker allows.
_GRACE_SECONDS = 2
_SHOW_CURSOR = "\x1b[?25h\n"

received = threading.Event()
_announced = threading.Lock()


@contextmanager
def ending_the_process() -> Iterator[None]:
    listening, told = socket.socketpair()
    told.setblocking(False)
    # A signal that the caller has us ignore, as nohup does, stays ignored.
    heeded = [number for number in _SIGNALS if signal.getsignal(number) is not signal.SIG_IGN]
    working, owner = True, os.getpid()

    def interrupt(number: int, frame: object) -> None:
        if os.getpid() != owner:  # a worker that a loader forked, and now ends
            os._exit(INTERRUPTED)
        if working and not received.is_set():
            received.set()
            sys.unraisablehook = lambda error: None  # it may strike inside a finalizer
            raise KeyboardInterrupt

    try:
        signal.set_wakeup_fd(told.detach(), warn_on_full_buffer=False)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
        threading.Thread(target=_watch, args=(listening, heeded), daemon=True).start()
        for number in heeded:
            signal.signal(number, interrupt)
        try:
            yield
        finally:
            working = False
    except BaseException as error:
        # Libraries turn an interrupt into errors of their own, such as ImportError.
        if not received.is_set() and not isinstance(error, KeyboardInterrupt):
            raise
        _announce()
        sys.exit(INTERRUPTED)


def _announce(before: str = "") -> None:
    """Once, and past Python's buffers, which a stuck thread may hold."""
    if _announced.acquire(blocking=False):
        with suppress(OSError):
            os.write(2, f"{before}Interrupted.\n".encode())


def _watch(listening: socket.socket, heeded: list[int]) -> None:
    while listening.recv(1)[0] not in heeded:
        pass
    time.sleep(_GRACE_SECONDS)
    from calib import scratch

    with scratch.keeping:
        scratch.remove_all()
        _announce(_SHOW_CURSOR if os.isatty(2) else "")  # the progress bar hides it
        os._exit(INTERRUPTED)
