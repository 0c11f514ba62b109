"""Timing a program in float and quantized, in turns, and where its time goes."""

import math
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

from calib.data.dataset import Sample
from calib.families.program.recording import RecordedCall, Recorder, Recording

MOST_FILES = 16
"""Enough to time it closely, and soon done."""
# A speed that is only shown may be rough, so it is timed on the files that take about this long.
_LEAST_FILES, _ROUGH_SECONDS = 4, 1.0
# Three turns give six ratios. A change of load spoils one of them, and a burst two.
_MOST_TURNS = 3
# Two runs on a quiet machine differ by less than this share, or by less than a few slices of the scheduler's time.
_SAME_SHARE, _SAME_SECONDS = 0.15, 0.03
_STAGE = "Timing the program"


@dataclass(frozen=True)
class Timing:
    """Of one pass, in seconds, without those that the hook took."""

    files: int
    whole: float
    """With the start-up."""
    working: float
    shares: dict[str, float]
    """Each graph's share of `working`."""

    @classmethod
    def of(cls, recording: Recording, start_up: Collection[str]) -> "Timing":
        whole = sum(run.seconds - sum(call.overhead for call in run.calls) for run in recording.runs)
        working, totals = 0.0, dict[str, float]()
        for run in recording.runs:
            calls = [call for call in run.calls if recording.starts_each_time or call.graph not in start_up]
            for call in calls:
                totals[call.graph] = totals.get(call.graph, 0) + call.seconds
            working += _working_seconds(calls) if calls else 0
        working = max(whole if recording.starts_each_time else working, 1e-9)
        # Calls in several threads overlap.
        shares = {graph: seconds / max(working, sum(totals.values())) for graph, seconds in totals.items()}
        return cls(len(recording.files), max(whole, working), working, shares)

    @property
    def per_file(self) -> float:
        return self.working / self.files

    @property
    def enough_files(self) -> int:
        """For a rough timing."""
        return min(max(math.ceil(_ROUGH_SECONDS / self.per_file), _LEAST_FILES), MOST_FILES)


def _working_seconds(calls: Sequence[RecordedCall]) -> float:
    """Of a program that starts once for many files: from its first call for a file to its last."""
    calls = sorted(calls, key=lambda call: call.start)
    span = max(call.end for call in calls) - calls[0].start
    overhead, seconds = sum(call.overhead for call in calls), sum(call.seconds for call in calls)
    # Where calls overlapped, only a share of the hook's time was in the way.
    span -= overhead * min(span / max(overhead + seconds, 1e-9), 1)
    # The span lacks the reading of the first file and the answer for the last, which take as long as between files.
    gaps = [max(later.start - call.end, 0) for call, later in pairwise(calls) if call.file != later.file]
    return span + statistics.median_low(gaps or [0])


@dataclass(frozen=True)
class Turn:
    """A float pass and a quantized one that ran next to each other, on the same files."""

    before: Timing
    after: Timing
    was_busy: bool = False
    """Whether the turns disagreed. This is then the one that gained least."""

    @property
    def speedup(self) -> float:
        return self.before.per_file / self.after.per_file

    def agrees(self, speedup: float) -> bool:
        seconds = self.before.working
        return abs(seconds - speedup * self.after.working) <= max(_SAME_SHARE * seconds, _SAME_SECONDS)


def time_program(
    recorder: Recorder,
    files: Sequence[Sample],
    swaps: Mapping[str, Path],
    start_up: Collection[str],
    *,
    just_run: Recording | None = None,
    may_stop_early: Callable[[Turn], bool] = lambda turn: True,
) -> Turn:
    """Each quantized pass runs between two float ones, so a change in the machine's load shows, and costs more turns.

    `just_run` is a float pass that has only just ended. It saves one if it was on these files. One turn cannot show a
    burst of load within its quantized pass, so `may_stop_early` says whether its result will do.
    """
    timed = partial(Timing.of, start_up=start_up)
    in_float, quantized = partial(recorder.repeat, files, _STAGE), partial(recorder.rerun, files, _STAGE, swaps)
    latest, turns = timed(just_run if just_run and len(just_run.files) == len(files) else in_float()), list[Turn]()
    for count in range(1, _MOST_TURNS + 1):
        earlier, after, latest = latest, timed(quantized()), timed(in_float())
        turns = sorted([*turns, Turn(earlier, after), Turn(latest, after)], key=lambda turn: turn.speedup)
        median = turns[count - 1]
        if sum(turn.agrees(median.speedup) for turn in turns) > count and (count > 1 or may_stop_early(median)):
            return median
    return Turn(turns[0].before, turns[0].after, was_busy=True)
