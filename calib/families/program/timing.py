"""Where a program's time goes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from calib.families.program.recording import Recording


@dataclass(frozen=True)
class Timing:
    """In seconds, without those that the hook took."""

    whole: float
    """With the start-up."""
    per_file: float
    shares: dict[str, float]
    """Each graph's share of `per_file`."""

    @classmethod
    def of(cls, recordings: Sequence[Recording], start_up: Collection[str], *, starts_each_time: bool) -> "Timing":
        """A program that starts once for many files is timed from its first call for a file to its last."""
        runs, working = [run for recording in recordings for run in recording.runs], 0.0
        whole = sum(run.seconds - sum(call.overhead for call in run.calls) for run in runs)
        totals: dict[str, float] = {}
        for run in runs:
            calls = [call for call in run.calls if starts_each_time or call.graph not in start_up]
            for call in calls:
                totals[call.graph] = totals.get(call.graph, 0) + call.seconds
            if calls:
                span = max(call.start + call.overhead + call.seconds for call in calls) - min(c.start for c in calls)
                working += _less(span, sum(call.overhead for call in calls), sum(call.seconds for call in calls))
        working = max(whole if starts_each_time else working, 1e-9)
        # Calls in several threads overlap.
        shares = {graph: seconds / max(working, sum(totals.values())) for graph, seconds in totals.items()}
        return cls(max(whole, working), working / sum(len(recording.files) for recording in recordings), shares)


def _less(span: float, overhead: float, seconds: float) -> float:
    """The span without the hook's part, of which only a share was in the way if calls overlapped."""
    return span - overhead * min(span / max(overhead + seconds, 1e-9), 1)
