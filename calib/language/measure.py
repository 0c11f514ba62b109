"""How far a quantized decoder's predictions are from the float one's, by llama-perplexity's protocol."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from calib.errors import InputError
from calib.folders.tokenizer import Tokens
from calib.language.driver import Decoder
from calib.language.passages import Passage
from calib.numerics.weights import Floats
from calib.progress import Progress
from calib.runtime.cluster import map_job
from calib.runtime.machine import Machine

# A fault in the cache shows at once, so a few passages are enough, and their first steps.
_STEPPED_PASSAGES, _STEPS = 4, 32
_ROWS_AT_ONCE = 16

Series = NDArray[np.float64]


@dataclass(frozen=True)
class Scores:
    """For each scored token of one passage. What the quantized model left NaN or infinite is NaN."""

    name: str
    float_loss: Series
    """The negative log of the chance that the true next token was given."""
    loss: Series
    divergence: Series
    same_top: Series
    stepped: Series
    """For the first few, the divergence when each is a decoding step with a filled cache."""


def score_passages(
    reference: Decoder, candidate: Decoder, passages: Sequence[Passage], machine: Machine, progress: Progress
) -> list[Scores]:
    every = -(-len(passages) // _STEPPED_PASSAGES)
    items = [(passage, index % every == 0) for index, passage in enumerate(passages)]
    results = []
    for scores in map_job(_Pair(reference, candidate), items, machine):
        results.append(scores)
        progress("Comparing", len(results), len(passages))
    return results


@dataclass(frozen=True)
class _Pair:
    reference: Decoder
    candidate: Decoder

    def __call__(self, item: tuple[Passage, bool]) -> Scores:
        passage, in_steps = item
        tokens, first = passage.tokens, passage.first_scored
        expected = self.reference.scores(tokens, first)[:-1].copy()
        if tokens.max() >= expected.shape[1] or not np.isfinite(expected.max(1)).all():
            cause = f"it gives no valid logits for {passage.name}"
            raise InputError(self.reference.shown_path, cause, "Check the model, and that the tokenizer is its own.")
        actual = self.candidate.scores(tokens, first)[:-1]
        if actual.shape != expected.shape:
            cause = f"it scores {actual.shape[1]:,} tokens, and the float model {expected.shape[1]:,}"
            raise InputError(self.candidate.shown_path, cause, "Give a quantized form of the same model.")
        truth, stepped = tokens[first + 1 :], np.zeros(0)
        float_loss, loss, divergence, same_top = _compared(expected, actual, truth)
        if in_steps and self.candidate.interface.caches:
            count = min(_STEPS, len(truth))
            actual = self.candidate.stepped_scores(tokens[: first + count], first - 1)[1:]
            stepped = _compared(expected[:count], actual, truth[:count])[2]
        return Scores(passage.name, float_loss, loss, divergence, same_top, stepped)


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
