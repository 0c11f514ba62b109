"""Scores of letters for each frame of a recording, which spell a text."""

from calib.objective.ctc import VOCABULARY, Alphabet, read_alphabet
from calib.objective.expected import Expected, Outputs, real
from calib.objective.output_info import OutputInfo
from calib.objective.results import Example, TaskFigure
from calib.objective.tasks.classes import Tokens
from calib.objective.tasks.task import Readings
from calib.objective.tasks.words import FRAME_LIMITS, Texts, check_can_count, text_examples, text_figures


def _alphabet(info: OutputInfo) -> Alphabet:
    assert info.folder is not None
    return read_alphabet(info.folder, info.config)


class Transcript(Tokens):
    """Most frames are blank in any model, so their agreement says little. The words say more."""

    name = "transcript"
    has_score = True

    def __init__(self, info: OutputInfo, reason: str) -> None:
        super().__init__(info, reason)
        check_can_count()
        self._alphabet = _alphabet(info)
        self.limits = (*FRAME_LIMITS, *self.limits)

    @staticmethod
    def fits(info: OutputInfo) -> bool:
        has_letters = info.folder is not None and (info.folder / VOCABULARY).is_file()
        return has_letters and len(info.shape) == 3 and info.options.argmax_axis in (-1, 2) and Tokens.fits(info)

    @staticmethod
    def recognize(info: OutputInfo) -> str | None:
        if not info.is_architecture("ForCTC") or info.shape[-1] != info.config.get("vocab_size", info.shape[-1]):
            return None
        return f"config.json names a CTC model, and {VOCABULARY} has its letters"

    def note(self, expected: Expected, got: Outputs) -> Texts:
        before, after = (self._text(outputs) for outputs in (expected.outputs, got))
        return Texts(expected.sample.name, before, after, expected.sample.label)

    def figures(self, readings: Readings) -> list[TaskFigure]:
        return [*text_figures(readings.notes, readings.units), *super().figures(readings)]

    def examples(self, readings: Readings) -> list[Example]:
        return text_examples(readings.notes)

    def _text(self, outputs: Outputs) -> str:
        scores = real(outputs[self.output])
        return " ".join(map(self._alphabet.spell, scores)) if scores.ndim == 3 and scores.size else ""
