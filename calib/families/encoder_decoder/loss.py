"""What the search aims for: the joined model must keep each token's lead over its rivals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calib.families.encoder_decoder.joined import SCORES
from calib.objective.decisions import LOGITS, Choice
from calib.objective.expected import Array, Expected, Outputs, error_in, real
from calib.objective.intervals import PLAIN, estimate
from calib.objective.objective import Objective
from calib.objective.options import CompareOptions
from calib.objective.output_info import OutputInfo
from calib.objective.resolve import Request
from calib.objective.results import KL, TaskFigure
from calib.objective.tasks.generated_text import TEXT_KL_LIMIT
from calib.objective.tasks.task import AIM_DB, Readings, Task
from calib.objective.thresholds import OutputThresholds, Thresholds

# The share of tokens that noise may swap for a rival. With those that follow a swap, this many words in 100 change.
_AIM_SWAPS, _AIM_CHANGES = 0.01, 5.0
# In logits. Weights of 8 bits alone come near the first. The second holds because real use may have more near ties.
_LEAST_NOISE, _MOST_NOISE = 0.08, 0.15
# Up to this lead, the leads are about evenly spread.
_NEAR_TIE = 0.5
# A rival counts less the further it is behind, but slowly enough that one short text gives a steady loss.
_REACH = 2.0
# About one changed word in four costs a point of the word error rate. The others were wrong before, or are mended.
_CHANGES_PER_POINT = 4.0


class LogitMargins(Task):
    """A changed token is too rare an event to steer by, and happens in step with the noise in the leads."""

    name = "leads"
    limits = (TEXT_KL_LIMIT,)

    def __init__(self, info: OutputInfo, reason: str) -> None:
        super().__init__(info, reason)
        leads = np.concatenate([scores[0, :, 0] - scores[0, :, 1] for scores in info.arrays])
        # Normal noise of size s overturns a lead with the chance s * density / sqrt(2 pi).
        swaps_per_logit = float(np.mean(leads < _NEAR_TIE)) / _NEAR_TIE / math.sqrt(2 * math.pi)
        self._aim_noise = max(_AIM_SWAPS / max(swaps_per_logit, _AIM_SWAPS / _MOST_NOISE), _LEAST_NOISE)

    @property
    def by_value(self) -> Sequence[str]:
        return ()

    def signals(self, expected: Expected) -> Sequence[float]:
        return [float(_weights(expected).sum()) * self._aim_noise**2 * 10 ** (AIM_DB / 10)]

    def errors(self, expected: Expected, got: Outputs) -> Sequence[float]:
        errors = error_in(expected.outputs[SCORES], got[SCORES])
        return [float(np.sum(_weights(expected) * np.square(errors[..., 1:] - errors[..., :1])))]

    def tallies(self, expected: Expected, got: Outputs) -> Sequence[float]:
        return Choice(-1, scores=LOGITS).divergence(real(expected.outputs[SCORES]), real(got[SCORES]))

    def figures(self, readings: Readings) -> list[TaskFigure]:
        return [estimate(KL, PLAIN, *readings.tallies.T)]


def _weights(expected: Expected) -> Array:
    scores = expected.numbers(SCORES)
    return np.asarray(np.exp((scores[..., 1:] - scores[..., :1]) / _REACH))


@dataclass(frozen=True)
class TextRequest(Request):
    """The limits on a text, as limits on the joined model."""

    @classmethod
    def for_text(cls, thresholds: Thresholds) -> "TextRequest":
        return cls(thresholds, CompareOptions(batches=False), {SCORES: ""}, {}, {})

    def objective(self, expected: Sequence[Expected]) -> Objective:
        asked, task = self.thresholds, LogitMargins(OutputInfo(SCORES, expected, self.options, "", {}, {}), "")
        changes = [] if asked.min_agreement is None else [100 - asked.min_agreement]
        changes += [] if asked.max_drop is None else [asked.max_drop * _CHANGES_PER_POINT]
        if changes:
            task.aim_db = AIM_DB + 20 * math.log10(_AIM_CHANGES / max(min(changes), 1))
        most_kl = asked.limits.get(TEXT_KL_LIMIT.kind, asked.max_kl)
        kept = Thresholds(
            min_speedup=asked.min_speedup, max_size=asked.max_size, max_memory=asked.max_memory, max_kl=most_kl
        )
        return Objective((task,), {SCORES: OutputThresholds()}, {SCORES: None}, {}, kept)
