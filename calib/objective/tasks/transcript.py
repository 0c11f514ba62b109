"""Scores of letters for each frame of a recording, which spell a text."""

from typing import Any

from calib.objective.clues import Clues
from calib.objective.ctc import VOCABULARY, Alphabet, read_alphabet
from calib.objective.expected import Expected, Outputs, real
from calib.objective.results import KL, Example, TaskFigure
from calib.objective.tasks.classes import Tokens
from calib.objective.tasks.task import Readings, mean_figure
from calib.objective.tasks.words import WORDS_STANDARD, Texts, check_can_count, text_examples, text_figures, words


def _alphabet(clues: Clues) -> Alphabet:
    assert clues.folder is not None
    return read_alphabet(clues.folder, clues.config)


class Transcript(Tokens):
    """Most frames are blank in any model, so their agreement says little. The words say more."""

    name = "transcript"
    has_score = True

    def __init__(self, clues: Clues, reason: str) -> None:
        super().__init__(clues, reason)
        check_can_count()
        self._alphabet = _alphabet(clues)
        self.standards = (WORDS_STANDARD, *self.standards)

    @staticmethod
    def fits(clues: Clues) -> bool:
        has_letters = clues.folder is not None and (clues.folder / VOCABULARY).is_file()
        return has_letters and len(clues.shape) == 3 and clues.options.argmax_axis in (-1, 2) and Tokens.fits(clues)

    @staticmethod
    def recognize(clues: Clues) -> str | None:
        if not clues.is_architecture("ForCTC") or clues.shape[-1] != clues.config.get("vocab_size", clues.shape[-1]):
            return None
        spell = _alphabet(clues).spell
        has_words = any(words(spell(rows)) for array in clues.arrays for rows in array)
        return f"config.json names a CTC model, and {VOCABULARY} has its letters" if has_words else None

    def note(self, expected: Expected, got: Outputs) -> Any:
        before, after = (self._text(outputs) for outputs in (expected.outputs, got))
        return super().note(expected, got), Texts(expected.sample.name, before, after, expected.sample.label)

    def figures(self, readings: Readings) -> list[TaskFigure]:
        divergences, texts = zip(*readings.notes, strict=True)
        return [*text_figures(texts), mean_figure(KL, divergences)]

    def examples(self, readings: Readings) -> list[Example]:
        return text_examples([texts for _, texts in readings.notes])

    def _text(self, outputs: Outputs) -> str:
        scores = real(outputs[self.output])
        return " ".join(map(self._alphabet.spell, scores)) if scores.ndim == 3 and scores.size else ""
