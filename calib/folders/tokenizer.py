"""A folder's tokenizer."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.errors import InputError, import_extra
from calib.folders.layout import ModelFolder, read_json

TOKENIZER = "tokenizer.json"
Tokens = NDArray[np.int64]
_SAVE = "`AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)`"


def tokenizer_file(folder: ModelFolder, given: Path | None) -> Path:
    place = folder.root if given is None else Path(given)
    return place / TOKENIZER if place.is_dir() else place


class Tokenizer:
    """Text to tokens and back, with nothing cut off or padded. `given` is used in place of the folder's own."""

    def __init__(self, folder: ModelFolder, given: Path | None = None) -> None:
        self.path = tokenizer_file(folder, given)
        if not self.path.is_file():
            fix = f"Write it with {_SAVE}, or give one with --tokenizer."
            raise InputError(self.path, "there is no such file, and text cannot be read without a tokenizer", fix)
        library = import_extra("tokenizers", "text")
        settings = read_json(self.path) | {"truncation": None, "padding": None}
        try:
            tokenizer = library.Tokenizer.from_str(json.dumps(settings))
            self._native: Any = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        except Exception as error:  # the library raises a bare Exception
            raise InputError(
                self.path, f"is not a tokenizer ({str(error)[:120]})", f"Write it with {_SAVE}."
            ) from error

    def encode(self, text: str, *, special: bool = True) -> Tokens:
        """With `special`, a token that marks the start of a text is added where the model expects one."""
        try:
            return np.array(self._native.encode(text, add_special_tokens=special).ids, np.int64)
        except Exception as error:
            cause = f"cannot encode the text that starts {text[:40]!r} ({str(error)[:120]})"
            raise InputError(self.path, cause, "Check that text, and that this is the model's tokenizer.") from error

    def decode(self, tokens: Sequence[int], *, special: bool = True) -> str:
        return str(self._native.decode(list(tokens), skip_special_tokens=not special))

    @property
    def start(self) -> Tokens:
        """What `special` puts before a text."""
        marked, plain = self.encode("a"), self.encode("a", special=False)
        return marked[:1] if len(marked) > len(plain) and marked[:1].tolist() != plain[:1].tolist() else marked[:0]
