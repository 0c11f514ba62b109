"""The console, progress, and text that is safe to show."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from threading import Event, Thread

import click
from rich.console import Console
from rich.live import Live
from rich.text import Text

from calib.progress import Progress
from calib.report.wording import printable
from calib_cli.tracker import Tracker

_LOG_SECONDS, _CHECKS_A_LINE = 20, 4


def make_console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def plain(text: object, style: str = "") -> Text:
    """Text as written: no markup is read, and control characters show as escapes."""
    return Text(printable(text), style)


def show_notes(console: Console, notes: Iterable[str]) -> None:
    for note in notes:
        console.print(plain("Note: ", "yellow") + plain(note), soft_wrap=True)


@contextmanager
def progress_display() -> Iterator[Progress]:
    """Live lines on a terminal; in a log, a line when a stage starts and now and then while it lasts."""
    console, context = make_console(stderr=True), click.get_current_context(silent=True)
    tracker = Tracker(context.command.name if context else None)
    if console.is_terminal:
        with Live(console=console, transient=True, get_renderable=lambda: _lines(tracker)):
            yield tracker
        return
    log, ended = _Log(console, tracker), Event()

    def keep_talking() -> None:
        while not ended.wait(_LOG_SECONDS / _CHECKS_A_LINE):
            log.repeat()

    (talker := Thread(target=keep_talking, daemon=True)).start()
    try:
        yield log
    finally:
        ended.set()
        talker.join()


def _lines(tracker: Tracker) -> Text:
    if not tracker.stage:
        return Text()
    now = plain(tracker.title, "bold") + plain(f": {tracker.status()}")
    return Text("\n").join([now, *(plain(ahead, "dim") for ahead in filter(None, [tracker.ahead]))])


class _Log:
    def __init__(self, console: Console, tracker: Tracker) -> None:
        self._console, self._tracker, self._shown_at, self._ahead = console, tracker, 0.0, ""

    def __call__(self, stage: str, done: int, total: int | None) -> None:
        is_new = stage != self._tracker.stage
        self._tracker(stage, done, total)
        if is_new:
            ahead, self._ahead = self._tracker.ahead * (self._tracker.ahead != self._ahead), self._tracker.ahead
            self._show(". ".join(filter(None, [self._tracker.title, ahead])))
        else:
            self.repeat()

    def repeat(self) -> None:
        """Also for work that reports nothing, such as loading a large model."""
        if self._tracker.stage and time.monotonic() - self._shown_at > _LOG_SECONDS:
            self._show(f"{self._tracker.title}: {self._tracker.status()}")

    def _show(self, line: str) -> None:
        self._shown_at = time.monotonic()
        self._console.print(plain(line), soft_wrap=True)
