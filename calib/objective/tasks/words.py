"""Two models' texts, compared word by word with each other and with what was really said."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from calib.errors import import_extra
from calib.objective.intervals import wilson
from calib.objective.results import Example, TaskFigure
from calib.objective.tasks.task import Standard, points_lost

CHANGED, WORD_ERRORS, CHARACTER_ERRORS = "Words changed", "Word error rate", "Character error rate"
# Rounding only the weights to 8 bits changes up to one word in twenty, as near ties fall the other way.
WORDS_STANDARD = Standard("words changed", CHANGED, limit=10.0, healthy=5.0)
# Thai, Japanese and Chinese are written without spaces, so each of their characters counts as a word.
_UNSPACED = re.compile("([\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff])")
_RESAMPLINGS, _EXAMPLES = 1000, 5


@dataclass(frozen=True)
class Texts:
    """What both models wrote for one sample."""

    sample: str
    float_text: str
    quantized_text: str
    label: object = None
    """The right text, if this is a string."""


def words(text: str) -> list[str]:
    """Without case, and without punctuation other than an apostrophe within a word."""
    folded = unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'")
    plain = "".join(" " if letter != "'" and unicodedata.category(letter)[0] == "P" else letter for letter in folded)
    return [bare for word in _UNSPACED.sub(r" \1 ", plain).split() if (bare := word.strip("'"))]


def check_can_count() -> None:
    """Refuse, before any long work, an installation that lacks the library."""
    _edits("", "")


def text_figures(texts: Sequence[Texts]) -> list[TaskFigure]:
    """The share of words changed, and for the samples that have a transcript, the error rates."""
    changes = np.array([_edits(one.float_text, one.quantized_text) for one in texts]).reshape(-1, 2)
    figures = [_changed(*changes.T)]
    labelled = [(one.label, one.float_text, one.quantized_text) for one in texts if isinstance(one.label, str)]
    if not any(words(label) for label, _, _ in labelled):
        return figures
    by_word, by_character = (
        np.array([[_edits(label, text, characters=characters) for text in both] for label, *both in labelled])
        for characters in (False, True)
    )

    def rates(counts: NDArray[np.int64]) -> list[float]:
        return [100 * edits / max(length, 1) for edits, length in counts.sum(0).tolist()]

    for name, counts in ((WORD_ERRORS, by_word), (CHARACTER_ERRORS, by_character)):
        before, after = rates(counts)
        figures.append(TaskFigure(name, after, "%", before))
    return [*figures, points_lost(len(labelled), lambda chosen: float(np.diff(rates(by_word[chosen]))[0]))]


def text_examples(texts: Sequence[Texts]) -> list[Example]:
    """Those in which the most words changed."""
    counted = sorted(((_edits(one.float_text, one.quantized_text), one) for one in texts), key=lambda p: -p[0][0])
    return [
        Example(f"{one.sample}: {edits} of {length} words changed", one.float_text, one.quantized_text)
        for (edits, length), one in counted[:_EXAMPLES]
        if edits
    ]


def _edits(wanted: str, got: str, *, characters: bool = False) -> tuple[int, int]:
    """The fewest substitutions, deletions and insertions that turn one text into the other, and the first's length."""
    jiwer = import_extra("jiwer", "text")
    found = (jiwer.process_characters if characters else jiwer.process_words)(
        " ".join(words(wanted)), " ".join(words(got))
    )
    lost = found.substitutions + found.deletions
    return lost + found.insertions, lost + found.hits


def _changed(edits: NDArray[np.int64], lengths: NDArray[np.int64]) -> TaskFigure:
    """A sample's changes go together, so whole samples are drawn again. With few, counting words is less certain."""
    if not lengths.sum():
        return TaskFigure(CHANGED, None, "%")
    share, rng = float(edits.sum() / lengths.sum()), np.random.default_rng(0)
    draws = (rng.integers(len(edits), size=len(edits)) for _ in range(_RESAMPLINGS))
    drawn = np.percentile([edits[draw].sum() / max(lengths[draw].sum(), 1) for draw in draws], [2.5, 97.5]).tolist()
    bounds = [*drawn, share, *(wilson(share, int(lengths.sum())) if share <= 1 else ())]
    return TaskFigure(CHANGED, 100 * share, "%", low=100 * min(bounds), high=100 * max(bounds))
