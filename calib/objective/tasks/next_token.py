"""How a language model predicts the next token, by llama-perplexity's protocol, and what it writes when left free."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

import numpy as np

from calib.objective.check import Check, Limit, finding
from calib.objective.expected import Array, Expected, Outputs
from calib.objective.intervals import KEPT, PLAIN, Scale, estimate
from calib.objective.results import KL, Example, TaskFigure
from calib.objective.tasks.classes import KL_LIMIT
from calib.objective.tasks.forced_logits import ForcedLogits, kl_limit
from calib.objective.tasks.task import Readings, SampleReading
from calib.objective.tasks.words import CONTINUATION_LIMITS, broken_figure, text_example
from calib.objective.thresholds import Thresholds
from calib.objective.units import numbered, unit_of

SCORED, STEPPED, WRITTEN, PROMPT = "scored", "stepped", "written", "prompt"
"""What a driver gives: the logits before each of a passage's last tokens. For a passage that is continued, also the
logits of decoding steps along the float model's continuation, the model's own continuation, and their prompt."""
DECODING_KL, SAME_TOP, PERPLEXITY, RISE = "KL in decoding", "Same top token", "Perplexity", "Perplexity rise"
_LARGEST_LOSS = 700  # its exponential is still a float
_RISE_SCALE = Scale("%", "higher", lambda loss: 100 * math.expm1(min(loss, _LARGEST_LOSS)))
_ROWS_AT_ONCE = 16
_EXAMPLES, _TITLE_CHARACTERS = 3, 160


@dataclass(frozen=True)
class _PassageNote:
    name: str
    unit: Hashable
    tokens: int
    is_valid: bool
    prompt: list[int]
    continuations: tuple[list[int], list[int]] | None


class NextToken(ForcedLogits):
    """A passage's tokens go together, so each passage is one sample."""

    name = "language model"
    names_output = False

    def __init__(self, output: str, asked: Thresholds, decode: Callable[[list[int]], str]) -> None:
        super().__init__(output, kl_limit(KL_LIMIT, asked), "the folder holds a decoder that predicts the next token")
        in_decoding = Limit("kl in decoding", DECODING_KL, KL_LIMIT.value if asked.max_kl is None else asked.max_kl)
        given = ("perplexity rise", RISE, asked.max_perplexity_rise), ("same top token", SAME_TOP, asked.min_agreement)
        own = (Limit(kind, figure, value) for kind, figure, value in given if value is not None)
        self.limits, self._decode = (self.kl_limit, in_decoding, *CONTINUATION_LIMITS, *own), decode

    def observe(self, expected: Expected, got: Outputs) -> SampleReading:
        wanted, (tokens,) = expected.outputs, expected.sample.feed.values()
        count, steps = len(wanted[SCORED]), len(wanted.get(STEPPED, ()))
        sums = _compared(wanted[SCORED], got[SCORED], tokens[-count:])
        stepped = _compared(wanted[STEPPED], got[STEPPED], np.array(wanted[WRITTEN]))[0] if steps else 0.0
        texts = (wanted[WRITTEN], got[WRITTEN]) if WRITTEN in wanted else None
        sample, is_valid = expected.sample, not np.isnan(sums[0] + sums[3] + stepped)
        note = _PassageNote(sample.name, unit_of(sample), count, is_valid, wanted.get(PROMPT, []), texts)
        return SampleReading((), (), [count, *sums, stepped, steps], note)

    def figures(self, readings: Readings) -> list[TaskFigure]:
        tokens, divergence, changed, float_loss, loss, stepped, steps = readings.tallies.T
        before, after = (math.exp(min(one.sum() / tokens.sum(), _LARGEST_LOSS)) for one in (float_loss, loss))
        is_valid, continued = all(one.is_valid for one in readings.notes), _continued(readings)
        return [
            estimate(KL, PLAIN, divergence, tokens),
            estimate(SAME_TOP, KEPT, changed, tokens, unseen=1, most=1),
            TaskFigure(PERPLEXITY, after if is_valid else None, float_value=before, worse="higher"),
            broken_figure([texts for _, texts in continued], numbered(one.unit for one, _ in continued)),
            estimate(RISE, _RISE_SCALE, loss - float_loss, tokens),
            *([estimate(DECODING_KL, PLAIN, stepped, steps)] if steps.any() else []),
        ]

    def findings(self, notes: Sequence[_PassageNote]) -> Iterator[Check]:
        detail = f"no NaN or infinity in the logits of {sum(one.tokens for one in notes):,} tokens"
        if invalid := [one.name for one in notes if not one.is_valid]:
            detail = f"NaN or infinity in the logits of {len(invalid):,} passages, first {invalid[0]}"
        yield finding("validity", None, not invalid, detail)

    def examples(self, readings: Readings) -> list[Example]:
        """Those whose continuations have least in common."""
        ordered = sorted(_continued(readings), key=lambda one: _likeness(*one[1]))
        examples = []
        for note, texts in ordered[:_EXAMPLES]:
            title = " ".join(self._decode(note.prompt).split())
            title = f"...{title[-_TITLE_CHARACTERS:]}" if len(title) > _TITLE_CHARACTERS else title
            examples.append(text_example(title, *map(self._decode, texts)))
        return examples


def _continued(readings: Readings) -> list[tuple[_PassageNote, tuple[list[int], list[int]]]]:
    return [(one, one.continuations) for one in readings.notes if one.continuations]


def _likeness(wanted: list[int], got: list[int]) -> float:
    return SequenceMatcher(None, wanted, got, autojunk=False).ratio()


def _compared(wanted: Array, got: Array, truth: Array) -> list[float]:
    """Sums over the tokens: the divergence, the changed top tokens, and each model's loss on the true token."""
    parts = []
    for start in range(0, len(truth), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        (before, chances), (after, _) = _softmax(wanted[part]), _softmax(got[part])
        # A token that the float model rules out adds nothing, whatever the other makes of it.
        divergence = np.maximum(np.sum(chances * (before - after), 1, np.float64, where=chances > 0), 0)
        true = np.arange(len(before)), truth[part]
        parts.append([divergence, before.argmax(1) != after.argmax(1), -before[true], -after[true]])
    series = np.concatenate(parts, axis=1, dtype=np.float64)
    return list(np.where(np.isfinite(series), series, np.nan).sum(1))


def _softmax(logits: Array) -> tuple[Array, Array]:
    """The logs of the chances, and the chances."""
    shifted = logits - logits.max(1, keepdims=True)
    weights = np.exp(shifted)
    totals = weights.sum(1, keepdims=True)
    return shifted - np.log(totals), weights / totals
