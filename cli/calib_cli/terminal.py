"""The console, progress, and text that is safe to show."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Task, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.progress import Progress as Bars
from rich.text import Text

from calib.progress import Progress
from calib.report.wording import printable

_LOG_SECONDS = 20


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
    """A bar on a terminal; in a log, a line when a stage starts and now and then while it lasts."""
    console = make_console(stderr=True)
    if not console.is_terminal:
        yield _LogLines(console)
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Bars(*columns, _TimeLeftColumn(), console=console, transient=True) as bars:

        def show(stage: str, done: int, total: int | None) -> None:
            if not bars.tasks or bars.tasks[0].description != stage:
                for task in bars.task_ids:
                    bars.remove_task(task)
                bars.add_task(stage, total=total)
            bars.update(bars.task_ids[0], completed=done, total=total)

        yield show


class _TimeLeftColumn(TimeRemainingColumn):
    def render(self, task: Task) -> Text:
        return Text() if task.time_remaining is None else super().render(task) + " left"


class _LogLines:
    def __init__(self, console: Console) -> None:
        self._console, self._stage, self._shown_at = console, "", 0.0
        self._started_at, self._done_at_start = 0.0, 0

    def __call__(self, stage: str, done: int, total: int | None) -> None:
        if stage != self._stage:
            line, self._started_at, self._done_at_start = stage, time.monotonic(), done
        elif time.monotonic() - self._shown_at > _LOG_SECONDS:
            line = f"{stage}: {done}" + (f" of {total}" if total else "")
            if total and self._done_at_start < done < total:
                left = (time.monotonic() - self._started_at) * (total - done) / (done - self._done_at_start)
                line += f", about {timedelta(seconds=round(left))} left"
        else:
            return
        self._stage, self._shown_at = stage, time.monotonic()
        self._console.print(plain(line))
