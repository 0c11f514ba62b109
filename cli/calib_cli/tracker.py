"""Where a command is, what lies ahead, and the time left where that can be measured."""

import time
from dataclasses import dataclass, field
from datetime import timedelta

from calib.progress import EVEN_STAGES, STEPS, STEPS_OF_JOBS

# Before this much is done, the pace is mostly that of starting up.
_LEAST_SHARE, _LEAST_SECONDS = 0.05, 3.0
# A pace that has changed by more than this says nothing of the rest.
_STEADY = 1.5


@dataclass
class _Count:
    """One counter, which only goes up."""

    total: int | None
    marks: list[tuple[float, int]] = field(default_factory=list)
    """Each time that it moved, and where to."""

    @property
    def done(self) -> int:
        return self.marks[-1][1]

    def seconds_left(self, now: float) -> float | None:
        (start, first), (end, last) = self.marks[0], self.marks[-1]
        if not self.total or last - first < _LEAST_SHARE * self.total or end - start < _LEAST_SECONDS:
            return None
        pace = (end - start) / (last - first)
        middle, half = self.marks[(len(self.marks) - 1) // 2]
        is_steady = 1 / _STEADY < (end - middle) / (last - half) / pace < _STEADY
        left = pace * (self.total - last) - (now - end)
        is_stalled = now - end > max(_LEAST_SECONDS, _STEADY * (end - start) / (len(self.marks) - 1))
        return left if is_steady and not is_stalled and left >= 1 else None


class Tracker:
    """A `Progress` that another thread may read."""

    def __init__(self, command: str | None) -> None:
        self.stage, self._steps, self._step = "", STEPS_OF_JOBS.get(command or "", ()), 0
        self._count, self._rounds, self._started_at = _Count(None), dict[str, int](), 0.0

    def __call__(self, stage: str, done: int, total: int | None) -> None:
        now, count = time.monotonic(), self._count
        if stage != self.stage or done < count.done:
            is_counted = total is not None
            self._rounds[stage] = self._rounds.get(stage, 0) + is_counted
            self._count, self._started_at = _Count(total, [(now, done)]), now
        elif total != count.total:
            self._count = _Count(total, [(now, done)])
        elif done > count.done:
            count.marks.append((now, done))
        self.stage = stage
        places = (place for place, step in enumerate(self._steps) if self._kind in STEPS[step])
        self._step = max([self._step, *places])

    @property
    def _kind(self) -> str:
        """A stage of one of several graphs starts with the graph's name."""
        return self.stage.rpartition(": ")[2]

    @property
    def title(self) -> str:
        """A stage that counts from the start again says so."""
        place = f"[{self._step + 1}/{len(self._steps)}] " * bool(self._steps)
        rounds = self._rounds.get(self.stage, 0)
        return place + self.stage + f", round {rounds}" * (rounds > 1)

    @property
    def ahead(self) -> str:
        return f"Then: {', '.join(later)}" if (later := self._steps[self._step + 1 :]) else ""

    def status(self) -> str:
        now, count = time.monotonic(), self._count
        done = f"{count.done} of {count.total}" if count.total else f"{count.done} done" * bool(count.done)
        left = count.seconds_left(now) if self._kind in EVEN_STAGES else None
        seconds = timedelta(seconds=round(now - self._started_at if left is None else left))
        return ", ".join(filter(None, [done, f"{seconds} so far" if left is None else f"about {seconds} left"]))
