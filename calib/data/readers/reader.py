"""What a reader says about itself."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from calib.data.options import DataOptions
from calib.data.source import ReadRequest, SampleSource


@dataclass(frozen=True)
class Listing:
    folder: Path
    files: list[str]
    """Relative to the folder, with forward slashes, in natural order."""
    part: str | None = None
    """One that the reader's `parts` named. By default the first."""


PICTURE_OPTIONS = ("preprocess", "size", "mean", "std", "bgr", "resize")
TABLE_OPTIONS = ("columns", "text_columns", "tokenizer", "max_length", "source_language")


class Rank(IntEnum):
    """Which files of a mixed folder are the samples. Each rank is often a note on the ranks before it."""

    SAMPLES = 0
    TABLES = 1
    TEXT = 2
    SETTINGS = 3


@dataclass(frozen=True, eq=False)
class Reader:
    kind: str
    """What its files are called in messages."""
    suffixes: tuple[str, ...]
    read: Callable[[Listing, ReadRequest], SampleSource]
    rank: Rank = Rank.SAMPLES
    options: tuple[str, ...] = ()
    """The fields of `DataOptions` that it follows, of those that are for some kinds of data only."""
    asked_for: Callable[[DataOptions], object] = lambda options: False
    """Whether the options speak of such files, which then win over all others."""
    recognizes: Callable[[Path], bool] = lambda path: False
    """Whether it can read a file whose suffix belongs to no reader."""
    may_be_listed: bool = True
    """Whether a `ListReader` that finds its list among these files takes over."""
    parts: Callable[[Path], tuple[str, str | None] | None] = lambda path: None
    """For a file that divides its samples, the names of those to calibrate on and of any to gate on."""
    idle: Callable[[Listing], tuple[str, ...]] = lambda listing: ()
    """Those of its `options` that these files have no use for."""


@dataclass(frozen=True, eq=False)
class ListReader:
    """For one file that names the files of the samples."""

    suffixes: tuple[str, ...]
    read: Callable[[Listing, ReadRequest], SampleSource]
    recognizes: Callable[[Path, ReadRequest], bool]
    options: tuple[str, ...] = ()
