"""How files become samples."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PRESETS = ("imagenet", "yolo", "unit", "symmetric", "raw")
RESIZE_MODES = ("crop", "stretch", "letterbox")
READER_OPTIONS = (
    *("columns", "preprocess", "size", "mean", "std", "bgr", "resize", "tokenizer", "text_columns", "max_length"),
    *("sample_rate", "window", "hop", "source_language", "target_language"),
)
"""The fields that serve only some kinds of data. Each reader names those that it follows."""


@dataclass(frozen=True)
class DataOptions:
    limit: int | None = None
    """Use a seeded sample of this size, drawn across the whole set. None or 0 uses every sample."""
    skip_bad: bool = False
    """List damaged samples in the warnings and go on without them."""
    loader: str | Callable[..., Iterable[Any]] | None = None
    """A function that yields feeds, or its name as `file.py:function`."""
    inputs: tuple[tuple[str, str], ...] = ()
    """Inputs that are the same in every sample: a name, and a number, a JSON list or the path of a .npy file."""
    state: tuple[tuple[str, str], ...] = ()
    """An output, and the input that takes it at the next step."""

    labels: Path | None = None
    """A table of file or folder names with their classes, or the class names in the model's order."""
    label_column: str | None = None
    columns: tuple[str, ...] = ()
    """The table columns that hold the features, in the model's order."""

    preprocess: str | Path | None = None
    """One of PRESETS, or the path of a Hugging Face preprocessor_config.json."""
    size: tuple[int, int] | None = None
    """Height and width."""
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    bgr: bool = False
    resize: str | None = None
    """One of RESIZE_MODES."""

    tokenizer: Path | None = None
    text_columns: tuple[str, ...] = ()
    max_length: int | None = None
    """The most tokens in a sample, where the model leaves that open."""

    sample_rate: int | None = None
    window: int | None = None
    """Cut each recording into pieces of this many audio samples."""
    hop: int | None = None
    """The distance between the pieces' starts. The default is `window`."""

    source_language: str | None = None
    """Of the texts or the speech that an encoder-decoder is given."""
    target_language: str | None = None
    """Of the texts that it is to write."""
