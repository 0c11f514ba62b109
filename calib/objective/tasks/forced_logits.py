"""The logits of a model that is fed the float model's tokens, so that the steps of both line up."""

from collections.abc import Sequence

from calib.objective.check import Limit
from calib.objective.decisions import LOGITS, Choice
from calib.objective.expected import Expected, Outputs, real
from calib.objective.intervals import PLAIN, estimate
from calib.objective.results import KL, TaskFigure
from calib.objective.tasks.task import AIM_DB, Readings, Task
from calib.objective.thresholds import Thresholds


def kl_limit(default: Limit, asked: Thresholds) -> Limit:
    most = asked.limits.get(default.kind, asked.max_kl)
    return default if most is None else Limit(default.kind, default.figure, most)


class ForcedLogits(Task):
    """Its loss is the KL divergence, scaled so that the limit lies at the usual aim. A family names this task."""

    name = "forced logits"
    why_missing = "the logits are not valid"

    def __init__(self, output: str, limit: Limit, reason: str = "") -> None:
        self.output, self.outputs, self.reason = output, (output,), reason
        self.kl_limit, self.limits = limit, (limit,)

    @property
    def by_value(self) -> Sequence[str]:
        return ()

    def signals(self, expected: Expected) -> Sequence[float]:
        return [self.kl_limit.value * 10 ** (AIM_DB / 10)]

    def errors(self, expected: Expected, got: Outputs) -> Sequence[float]:
        total, count = divergence(expected.outputs[self.output], got[self.output])
        return [total / count]

    def tallies(self, expected: Expected, got: Outputs) -> Sequence[float]:
        return [1]

    def figures(self, readings: Readings) -> list[TaskFigure]:
        return [estimate(KL, PLAIN, readings.errors[:, 0], readings.tallies[:, 0])]


def divergence(wanted: object, got: object) -> tuple[float, int]:
    """The sum over the steps, and their number."""
    return Choice(-1, scores=LOGITS).divergence(real(wanted), real(got))
