"""Two models' texts, compared word by word with each other and with what was really said."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import pairwise

from calib.errors import import_extra
from calib.objective.check import Limit, count_limit
from calib.objective.intervals import POINTS, SHARE, estimate
from calib.objective.labels import skill
from calib.objective.results import POINTS_LOST, Example, Mark, TaskFigure
from calib.objective.units import Units, pooled

CHANGED, WORD_ERRORS, CHARACTER_ERRORS = "Words changed", "Word error rate", "Character error rate"
BROKEN = "Looping or silent"
# Where each frame is decided alone, rounding only the weights to 8 bits changes up to one word in twenty.
FRAME_LIMITS = count_limit("words changed", CHANGED, 10.0), count_limit("broken texts", BROKEN, 1.0)
# A decoder reads its own words, so one swap changes those after it: a sound translator changes up to a sixth.
DECODER_LIMITS = count_limit("words changed", CHANGED, 25.0), FRAME_LIMITS[1]
# A text that is continued freely has no right words, and a small model loops by itself on about one path in ten.
CONTINUATION_LIMITS: tuple[Limit, ...] = (count_limit("broken texts", BROKEN, 10.0),)
# A text loops if under this share of its word pairs are new, and is silent at under this share of the other's length.
_LEAST_NEW_PAIRS, _LEAST_LENGTH = 1 / 3, 1 / 4
# Thai, Japanese and Chinese are written without spaces, so each of their characters counts as a word.
_SCRIPTS = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_UNSPACED, _WRITTEN_WORD = re.compile(f"([{_SCRIPTS}])"), re.compile(f"[{_SCRIPTS}]|[^\\s{_SCRIPTS}]+")
_EXAMPLES = 5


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


def text_figures(texts: Sequence[Texts], units: Units) -> list[TaskFigure]:
    """The share of words changed and of texts broken, and for the samples that have a transcript, the error rates."""
    changes = pooled(units, [_edits(one.float_text, one.quantized_text) for one in texts])
    broken = broken_figure([(words(one.float_text), words(one.quantized_text)) for one in texts], units)
    figures = [estimate(CHANGED, SHARE, *changes.T, unseen=1), broken]
    if not any(isinstance(one.label, str) and words(one.label) for one in texts):
        return figures

    def errors(one: Texts, characters: bool) -> list[int]:
        """Of each model, and the label's length."""
        if not isinstance(one.label, str):
            return [0, 0, 0]
        before, after = (
            _edits(one.label, text, characters=characters) for text in (one.float_text, one.quantized_text)
        )
        return [before[0], *after]

    by_word, by_character = (pooled(units, [errors(one, kind) for one in texts]).T for kind in (False, True))
    for name, counts in ((WORD_ERRORS, by_word), (CHARACTER_ERRORS, by_character)):
        before, after, _ = 100 * counts.sum(1) / counts[2].sum()
        figures.append(TaskFigure(name, float(after), "%", float(before), worse="higher"))
    lost = estimate(POINTS_LOST, POINTS, by_word[1] - by_word[0], by_word[2], unseen=1)
    return [*figures, lost, skill(by_word[0], by_word[2])]


def broken_figure(texts: Sequence[tuple[Sequence[object], Sequence[object]]], units: Units) -> TaskFigure:
    """How many more of the quantized model's texts than of the float one's loop or fall silent, in words or tokens."""

    def loops(text: Sequence[object]) -> bool:
        return len(set(pairwise(text))) < _LEAST_NEW_PAIRS * (len(text) - 1)

    rows = [((loops(got) or len(got) < _LEAST_LENGTH * len(wanted)) - loops(wanted), 1) for wanted, got in texts]
    return estimate(BROKEN, SHARE, *pooled(units, rows).T, unseen=1, most=1)


def text_examples(texts: Sequence[Texts]) -> list[Example]:
    """Those in which the most words changed."""
    counted = sorted(((_edits(one.float_text, one.quantized_text), one) for one in texts), key=lambda p: -p[0][0])
    return [
        text_example(f"{one.sample}: {edits} of {length} words changed", one.float_text, one.quantized_text)
        for (edits, length), one in counted[:_EXAMPLES]
        if edits
    ]


def text_example(title: str, float_text: str, quantized_text: str) -> Example:
    """With the words that changed marked. As in the count, case and punctuation are no change."""
    before, after = (
        [(word, found.span()) for found in _WRITTEN_WORD.finditer(text) for word in words(found[0])]
        for text in (float_text, quantized_text)
    )
    matcher = SequenceMatcher(None, [word for word, _ in before], [word for word, _ in after], autojunk=False)
    changes = [spans for kind, *spans in matcher.get_opcodes() if kind != "equal"]
    lost = sorted({span for start, end, _, _ in changes for _, span in before[start:end]})
    new = sorted({span for _, _, start, end in changes for _, span in after[start:end]})
    marks = tuple(Mark(*span, "lost") for span in lost), tuple(Mark(*span, "new") for span in new)
    return Example(title, float_text, quantized_text, None, None, *marks)


def _edits(wanted: str, got: str, *, characters: bool = False) -> tuple[int, int]:
    """The fewest substitutions, deletions and insertions that turn one text into the other, and the first's length."""
    jiwer = import_extra("jiwer", "text")
    found = (jiwer.process_characters if characters else jiwer.process_words)(
        " ".join(words(wanted)), " ".join(words(got))
    )
    lost = found.substitutions + found.deletions
    return lost + found.insertions, lost + found.hits
