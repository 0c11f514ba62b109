"""Reading the output of a model that was trained with connectionist temporal classification (CTC)."""

import itertools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from calib.errors import InputError
from calib.objective.expected import Array

VOCABULARY = "vocab.json"
# How wav2vec2 and SentencePiece write the space between words.
_SPACES = "|", "\u2581"


@dataclass(frozen=True)
class Alphabet:
    letters: Mapping[int, str]
    """What each class writes. The blank and the marks of a text's start and end write nothing."""

    def spell(self, scores: Array) -> str:
        """From a row of scores for each frame: the likeliest class of each, and a run of one class only once."""
        runs = (index for index, _ in itertools.groupby(scores.argmax(-1).tolist()))
        return " ".join("".join(self.letters.get(index, "") for index in runs).split())


def read_alphabet(folder: Path, config: Mapping[str, Any]) -> Alphabet:
    """From the files of a Hugging Face tokenizer, whose blank is its padding."""
    path, settings_path = folder / VOCABULARY, folder / "tokenizer_config.json"
    table, settings = _read(path), _read(settings_path) if settings_path.is_file() else {}
    table = table.get(settings["target_lang"], {}) if settings.get("target_lang") else table
    if not table or not all(isinstance(index, int) for index in table.values()):
        fix = "Give the model's own file. If it holds several languages, set target_lang in tokenizer_config.json."
        raise InputError(path, "it is not a table of letters and their numbers", fix)

    def mark(name: str, usual: str) -> object:
        found = settings.get(f"{name}_token") or usual
        return found.get("content") if isinstance(found, dict) else found

    silent = mark("pad", "<pad>"), mark("bos", "<s>"), mark("eos", "</s>")
    letters = {}
    for letter, index in table.items():
        if letter not in silent and index != config.get("pad_token_id"):
            is_space = letter == mark("word_delimiter", _SPACES[0])
            letters[index] = " " if is_space else letter.replace(_SPACES[1], " ")
    if not any(" " in letter for letter in letters.values()):
        # Phonemes, or a script without spaces: each class is then a word of its own.
        letters = {index: f"{letter} " for index, letter in letters.items()}
    return Alphabet(letters)


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise InputError(path, "it cannot be read as a table in JSON", "Download it again.") from error
