"""Extractive question answering: a score for each token as the answer's start, and one as its end."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from calib.errors import import_extra
from calib.objective.decisions import LOGITS, MASKED, Choice, centred
from calib.objective.expected import Array, Expected, Outputs, energy, error_in, real
from calib.objective.intervals import KEPT, POINTS, estimate
from calib.objective.labels import skill
from calib.objective.margins import MARGIN_LIMITS, Margins
from calib.objective.output_info import OutputInfo
from calib.objective.results import AGREEMENT, POINTS_LOST, TaskFigure
from calib.objective.tasks.task import Readings, Task
from calib.objective.tasks.words import words

SAME_SPAN = "Exact match with float"
# In tokens. It is what BERT's own evaluation on SQuAD allows.
_LONGEST_ANSWER = 30
_ARTICLES = {"a", "an", "the"}
_BEST = Choice(-1, scores=LOGITS)


def _pair(info: OutputInfo) -> tuple[str, str] | None:
    peers = [info.of(name) for name in info.expected[0].outputs]
    peers = [one for one in peers if one.is_real and len(one.shape) == 2 and one.shape == info.shape]
    names = [next((one.name for one in peers if one.is_named(rf"(^|[^a-z]){end}")), None) for end in ("start", "end")]
    if None in names and len(peers) == 2 and info.is_architecture("ForQuestionAnswering"):
        names = [one.name for one in peers]
    start, end = names
    return (start, end) if start and end and start != end and info.name in names else None


class Spans(Task):
    name = "spans"
    limits = MARGIN_LIMITS
    has_score = True

    def __init__(self, info: OutputInfo, reason: str) -> None:
        super().__init__(info, reason)
        pair = _pair(info)
        assert pair is not None
        self.outputs = self._ends = pair
        tokenizer = info.folder / "tokenizer.json" if info.folder else None
        self._tokenizer = tokenizer if tokenizer and tokenizer.is_file() else None
        self._margins = Margins.of(_BEST, [self._spans(one, one.outputs) for one in info.expected])

    @staticmethod
    def fits(info: OutputInfo) -> bool:
        return _pair(info) is not None

    @staticmethod
    def recognize(info: OutputInfo) -> str | None:
        is_reader = "input_ids" in info.expected[0].sample.feed or info.is_named("logit")
        return "they score each token as an answer's start and as its end" if is_reader else None

    def signals(self, expected: Expected) -> Sequence[float]:
        return [sum(energy(centred(expected.numbers(name))) for name in self._ends)]

    def errors(self, expected: Expected, got: Outputs) -> Sequence[float]:
        errors = (error_in(expected.outputs[name], got[name]) for name in self._ends)
        return [sum(energy(error - error.mean(-1, keepdims=True)) for error in errors)]

    def tallies(self, expected: Expected, got: Outputs) -> Sequence[float]:
        """After the margins': the misses of exact match and of F1 against float, and each model's against the label."""
        if any(np.shape(got[name]) != np.shape(expected.outputs[name]) for name in self._ends):
            return [*self._margins.tallies(None, None), *[np.nan] * 3, *[0.0] * 5]
        sides = [self._spans(expected, outputs) for outputs in (expected.outputs, got)]
        before, after = ([_places(best) for best in side.argmax(1).tolist()] for side in sides)
        misses = np.sum([_misses(*pair) for pair in zip(before, after, strict=True)], 0)
        return [*self._margins.tallies(*sides), *misses, len(before), *self._on_label(expected, before[0], after[0])]

    def figures(self, readings: Readings) -> list[TaskFigure]:
        inexact, unshared, questions, *on_labels, labelled = readings.tallies.T[-8:]
        figures = [
            estimate(SAME_SPAN, KEPT, inexact, questions, unseen=1, most=1),
            estimate("F1 with float", KEPT, unshared, questions, unseen=1, most=1),
            *self._margins.figures(readings.tallies),
        ]
        if not labelled.any():
            return figures
        scores = [100 - 100 * float(misses.sum() / labelled.sum()) for misses in on_labels]
        return [
            TaskFigure("F1", scores[3], "%", scores[1], worse="lower"),
            TaskFigure("Exact match", scores[2], "%", scores[0], worse="lower"),
            estimate(POINTS_LOST, POINTS, on_labels[3] - on_labels[1], labelled, unseen=1, most=1),
            *figures,
            skill(on_labels[1], labelled),
        ]

    def shared_figures(self, figures: Sequence[TaskFigure]) -> dict[str, TaskFigure]:
        return {AGREEMENT: next(figure for figure in figures if figure.name == SAME_SPAN)}

    def _spans(self, expected: Expected, outputs: Outputs) -> Array:
        """For each question, the score of every start and length. The first token stands for "no answer"."""
        starts, ends = (np.maximum(real(outputs[name]), MASKED) for name in self._ends)
        allowed = np.ones(starts.shape, bool)
        for name in ("attention_mask", "token_type_ids"):
            marks = expected.sample.feed.get(name)
            if marks is not None and marks.shape == allowed.shape and marks.any(1).all():
                allowed &= (marks != 0) | (np.arange(len(marks[0])) == 0)
        padded = np.pad(np.where(allowed, ends, -np.inf), [(0, 0), (0, _LONGEST_ANSWER - 1)], constant_values=-np.inf)
        later = np.lib.stride_tricks.sliding_window_view(padded, _LONGEST_ANSWER, 1)
        return np.asarray(np.where(allowed, starts, -np.inf)[..., None] + later).reshape(len(starts), -1)

    def _on_label(self, expected: Expected, *answers: range) -> list[float]:
        label, tokens = expected.sample.label, expected.sample.feed.get("input_ids")
        if not isinstance(label, str) or tokens is None or self._tokenizer is None:
            return [0.0] * 5
        texts = [_tokenizer(self._tokenizer).decode(tokens[0, answer].tolist()) for answer in answers]
        truth, *given = ([word for word in words(text) if word not in _ARTICLES] for text in (label, *texts))
        return [*(miss for answer in given for miss in _misses(truth, answer)), 1.0]


def _places(index: int) -> range:
    start, extra = divmod(index, _LONGEST_ANSWER)
    return range(start, start + extra + 1)


def _misses(wanted: Sequence[object], got: Sequence[object]) -> tuple[float, float]:
    """What exact match and F1 each lack of 1, as SQuAD counts them."""
    shared = (Counter(wanted) & Counter(got)).total()
    return float(wanted != got), 1 - 2 * shared / (len(wanted) + len(got)) if wanted or got else 0.0


@cache
def _tokenizer(path: Path) -> Any:
    tokenizer = import_extra("tokenizers", "text").Tokenizer.from_file(str(path))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
