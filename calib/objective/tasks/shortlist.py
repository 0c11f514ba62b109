"""The indices of the best few, as from TopK. Near-ties trade places in any model, so only the first must stay put."""

from collections.abc import Sequence

import numpy as np

from calib.objective.check import count_limit
from calib.objective.expected import Expected, Outputs
from calib.objective.intervals import KEPT, estimate
from calib.objective.output_info import OutputInfo
from calib.objective.results import TaskFigure
from calib.objective.tasks.task import Readings, Task

FIRST, ENTRIES = "First kept", "Entries kept"
# One entry in ten that is replaced counts as much as noise at 20 dB.
_NOISE_PER_ENTRY = 0.1


class Shortlist(Task):
    name = "shortlist"
    is_smooth = False
    # Sound 8-bit classifiers keep about 95% of their first choices, and fewer of the later, closer ones.
    limits = count_limit("first kept", FIRST, 90.0), count_limit("entries kept", ENTRIES, 80.0)

    @staticmethod
    def fits(info: OutputInfo) -> bool:
        return info.kind in "iu" and bool(info.shape) and info.shape[-1] > 1

    @staticmethod
    def recognize(info: OutputInfo) -> str | None:
        is_picked = info.op == "TopK" or (info.op == "Gather" and "TopK" in info.selected.get(info.name, ()))
        return "TopK picks its entries" if is_picked else None

    def signals(self, expected: Expected) -> Sequence[float]:
        return [np.size(expected.outputs[self.output])]

    def errors(self, expected: Expected, got: Outputs) -> Sequence[float]:
        return [_NOISE_PER_ENTRY * self.tallies(expected, got)[2]]

    def tallies(self, expected: Expected, got: Outputs) -> tuple[int, int, int, int]:
        """The lists with another first entry, all lists, the entries that are gone, and all entries."""
        wanted, actual = np.atleast_1d(expected.outputs[self.output]), np.atleast_1d(got[self.output])
        lists = wanted[..., :1].size
        if wanted.shape != actual.shape:
            return lists, lists, wanted.size, wanted.size
        pairs = zip(wanted.reshape(lists, wanted.shape[-1]), actual.reshape(lists, wanted.shape[-1]), strict=True)
        gone = sum(np.count_nonzero(~np.isin(ours, theirs)) for ours, theirs in pairs)
        return int(np.count_nonzero(wanted[..., :1] != actual[..., :1])), lists, int(gone), wanted.size

    def figures(self, readings: Readings) -> list[TaskFigure]:
        changed, lists, gone, entries = readings.tallies.T
        return [
            estimate(FIRST, KEPT, changed, lists, unseen=1, most=1),
            estimate(ENTRIES, KEPT, gone, entries, unseen=1, most=1),
        ]
