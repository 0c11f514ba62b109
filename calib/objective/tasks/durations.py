"""How long a speech model says that each sound lasts. Its outputs are measured with the float model's durations."""

from collections.abc import Sequence

import numpy as np

from calib.objective.check import Limit
from calib.objective.expected import Expected, Outputs, energy, error_in
from calib.objective.intervals import SHARE, estimate, exact
from calib.objective.output_info import OutputInfo
from calib.objective.results import TaskFigure
from calib.objective.tasks.task import Readings, Task
from calib.prepare.durations import DURATIONS_OUTPUT

CHANGE, WORST = "Mean change", "Worst change"


class Durations(Task):
    name = "durations"
    # An error of 3% in a duration, which rounding turns into a change of about as much, on average.
    aim_db = 30.0
    limits = (
        # A change in tempo is noticed from about 5%. All changes count here, whether or not they cancel.
        Limit("durations", CHANGE, 5.0),
        # One sound's length can be off by a fifth before it is heard, so no sample's may be on average.
        Limit("worst durations", WORST, 20.0),
    )

    @staticmethod
    def fits(info: OutputInfo) -> bool:
        return info.name == DURATIONS_OUTPUT

    @staticmethod
    def recognize(info: OutputInfo) -> str | None:
        return "the model rounds them, and adds them up to the length of an output"

    @property
    def by_value(self) -> Sequence[str]:
        return ()

    def signals(self, expected: Expected) -> Sequence[float]:
        return [energy(expected.numbers(self.output)[1])]

    def errors(self, expected: Expected, got: Outputs) -> Sequence[float]:
        """Before rounding, where they are smooth."""
        return [energy(error_in(expected.outputs[self.output], got[self.output])[0])]

    def tallies(self, expected: Expected, got: Outputs) -> Sequence[float]:
        changes = error_in(expected.outputs[self.output], got[self.output])[1]
        return [np.abs(changes).sum(), np.abs(expected.numbers(self.output)[1]).sum()]

    def figures(self, readings: Readings) -> list[TaskFigure]:
        changes, totals = readings.tallies.T
        change = estimate(CHANGE, SHARE, changes, totals)
        if change.value is None:
            return [change]
        # In a short sample, a single step would be a large share.
        worst = np.max(changes / np.maximum(totals, max(np.median(totals), 1)))
        return [change, exact(WORST, SHARE, 100 * float(worst), len(totals))]
