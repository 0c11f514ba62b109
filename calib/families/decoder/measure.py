"""How far a quantized decoder's predictions are from the float one's, by llama-perplexity's protocol."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from calib.decoding.driver import Decoder
from calib.decoding.passages import Passage
from calib.errors import InputError
from calib.folders.tokenizer import Tokens
from calib.numerics.weights import Floats
from calib.objective.units import unit_of
from calib.progress import Progress
from calib.runtime.cluster import map_job
from calib.runtime.machine import Machine

# Decoding is slow, so of one draw only this many passages are continued, and just far enough for a loop to show.
_CONTINUED_PASSAGES, _STEPS = 32, 24
# One in so many is continued from its middle, where the cache is long.
_LONG_PROMPTS = 4
_ROWS_AT_ONCE = 16

Series = NDArray[np.float64]


@dataclass(frozen=True)
class Scores:
    """For each scored token of one passage. What the quantized model left NaN or infinite is NaN."""

    name: str
    unit: Hashable
    float_loss: Series
    """The negative log of the chance that the true next token was given."""
    loss: Series
    divergence: Series
    same_top: Series
    stepped: Series
    """The divergence at each decoding step, with a filled cache, along the float model's continuation."""
    prompt: Tokens
    continuations: tuple[list[int], list[int]] | None
    """What each model writes after the prompt when it is left free."""


def score_passages(pair: "Pair", passages: Sequence[Passage], machine: Machine, progress: Progress) -> list[Scores]:
    every = -(-len(passages) // _CONTINUED_PASSAGES)

    def prompt(index: int, passage: Passage) -> int:
        is_long = index // every % _LONG_PROMPTS == _LONG_PROMPTS - 1 and pair.candidate.interface.caches
        return 0 if index % every else max(passage.prompt, passage.first_scored if is_long else 0)

    results = []
    for scores in map_job(pair, [(one, prompt(index, one)) for index, one in enumerate(passages)], machine):
        results.append(scores)
        progress("Comparing", len(results), len(passages))
    return results


@dataclass(frozen=True)
class Pair:
    reference: Decoder
    candidate: Decoder
    stops: Collection[int]
    context: int

    def __call__(self, item: tuple[Passage, int]) -> Scores:
        """For a passage, and the length of the prompt to continue, if any."""
        passage, prompt = item[0], item[0].tokens[: item[1]]
        tokens, first = passage.tokens, passage.first_scored
        expected = self.reference.scores(tokens, first)[:-1].copy()
        if tokens.max() >= expected.shape[1] or not np.isfinite(expected.max(1)).all():
            cause = f"it gives no valid logits for {passage.name}"
            raise InputError(self.reference.shown_path, cause, "Check the model, and that the tokenizer is its own.")
        actual = self.candidate.scores(tokens, first)[:-1]
        if actual.shape != expected.shape:
            cause = f"it scores {actual.shape[1]:,} tokens, and the float model {expected.shape[1]:,}"
            raise InputError(self.candidate.shown_path, cause, "Give a quantized form of the same model.")
        float_loss, loss, divergence, same_top = _compared(expected, actual, tokens[first + 1 :])
        del expected, actual
        stepped, texts = self._continued(prompt) if len(prompt) else (np.zeros(0), None)
        unit = unit_of(passage)
        return Scores(passage.name, unit, float_loss, loss, divergence, same_top, stepped, prompt, texts)

    def _continued(self, prompt: Tokens) -> tuple[Series, tuple[list[int], list[int]]]:
        """Both models take the same steps, since even a float model may give other logits in a prompt."""
        most = min(_STEPS, self.context - len(prompt))
        wanted, expected = self.reference.continuation(prompt, most, self.stops)
        if not self.candidate.interface.caches:
            return np.zeros(0), (wanted, self.candidate.continuation(prompt, most, self.stops)[0])
        text = np.concatenate([prompt, wanted])
        actual = self.candidate.stepped_scores(text[:-1], len(prompt) - 1)
        picks = actual.argmax(1).tolist()
        shared = next((step for step, token in enumerate(wanted) if token != picks[step]), len(wanted))
        written = picks[: shared + 1]
        if shared < len(wanted) and written[-1] not in self.stops and len(written) < most:
            start = np.concatenate([prompt, written])
            written += self.candidate.continuation(start, most - len(written), self.stops)[0]
        return _compared(expected, actual, text[len(prompt) :])[2], (wanted, written)


def _compared(expected: Floats, actual: Floats, truth: Tokens) -> Series:
    """The fields of `Scores`, as rows."""
    parts = []
    for start in range(0, len(truth), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        with np.errstate(invalid="ignore", over="ignore"):
            (before, chances), (after, _) = _softmax(expected[part]), _softmax(actual[part])
            rows = np.arange(len(before))
            # A token that the float model rules out adds nothing, whatever the other makes of it.
            divergence = np.sum(chances * (before - after), 1, np.float64, where=chances > 0)
        same_top = before.argmax(1) == after.argmax(1)
        parts.append([-before[rows, truth[part]], -after[rows, truth[part]], divergence, same_top])
    series = np.concatenate(parts, axis=1, dtype=np.float64)
    return np.where(np.isfinite(series), series, np.nan)


def _softmax(logits: Floats) -> tuple[Floats, Floats]:
    """The logs of the chances, and the chances."""
    shifted = logits - logits.max(1, keepdims=True)
    weights = np.exp(shifted)
    totals = weights.sum(1, keepdims=True)
    return shifted - np.log(totals), weights / totals
