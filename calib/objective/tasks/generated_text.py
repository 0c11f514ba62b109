"""The text that a model writes for a recording, a picture or another text."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from calib.objective.check import Check, Limit, finding
from calib.objective.expected import Expected, Outputs
from calib.objective.intervals import PLAIN, estimate
from calib.objective.results import AGREEMENT, DEFAULT_DROP, KL, Example, TaskFigure
from calib.objective.tasks.forced_logits import ForcedLogits, divergence, kl_limit
from calib.objective.tasks.task import Readings, SampleReading
from calib.objective.tasks.words import DECODER_LIMITS, Texts, text_examples, text_figures
from calib.objective.thresholds import Thresholds

TEXT, FOLLOWED = "text", "followed"
"""What a driver gives: the tokens that the model writes when it is left free, and its logits along the float model's
text, or None if any of its logits are not valid. Reports and metrics know the output by the first name."""
# A model that transcribes is sure of most tokens, so its divergence is about the share of chance that moves to wrong
# ones. On clear recordings that changes few words, and on hard ones many, so it is held to the points a score may lose.
TEXT_KL_LIMIT = Limit("kl", KL, DEFAULT_DROP / 100)


@dataclass(frozen=True)
class WrittenTexts(Texts):
    float_tokens: Sequence[int] = ()
    is_valid: bool = True


class GeneratedText(ForcedLogits):
    name = "transcript"

    def __init__(self, asked: Thresholds, decode: Callable[[list[int]], str]) -> None:
        super().__init__(TEXT, kl_limit(TEXT_KL_LIMIT, asked), "an encoder and a decoder write it together")
        changed, broken = DECODER_LIMITS
        changed = changed if asked.min_agreement is None else Limit("agreement", AGREEMENT, asked.min_agreement)
        self.limits, self._decode = (changed, broken, self.kl_limit), decode

    def observe(self, expected: Expected, got: Outputs) -> SampleReading:
        wanted, sample, is_valid = expected.outputs, expected.sample, got[FOLLOWED] is not None
        texts = self._decode(wanted[TEXT]), self._decode(got[TEXT])
        total = divergence(wanted[FOLLOWED], got[FOLLOWED])[0] if is_valid else np.nan
        note = WrittenTexts(sample.name, *texts, sample.label, wanted[TEXT], is_valid)
        return SampleReading((), (), [total, len(wanted[TEXT])], note)

    def figures(self, readings: Readings) -> list[TaskFigure]:
        changed, *others = text_figures(readings.notes, readings.units)
        return [changed, estimate(KL, PLAIN, *readings.tallies.T), *others]

    def shared_figures(self, figures: Sequence[TaskFigure]) -> dict[str, TaskFigure]:
        changed = figures[0]
        value, low, high = (None if one is None else 100 - one for one in (changed.value, changed.high, changed.low))
        return {AGREEMENT: replace(changed, value=value, low=low, high=high, worse="lower")}

    def findings(self, notes: Sequence[WrittenTexts]) -> Iterator[Check]:
        detail = "no NaN or infinity"
        if invalid := [one.sample for one in notes if not one.is_valid]:
            fault = "its logits hold NaN or infinity, or have another shape"
            detail = f"{len(invalid):,} of {len(notes):,} samples, first {invalid[0]}: {fault}"
        yield finding("validity", TEXT, not invalid, detail)

    def examples(self, readings: Readings) -> list[Example]:
        return text_examples(readings.notes)
