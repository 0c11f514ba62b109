"""A language model's statistics, and their file. `docs/language-models.md` describes it."""

import hashlib
import json
import math
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from calib.archive import DamagedArchive, read_archive, write_archive
from calib.collect.summary import Summary
from calib.decoding.passages import Passage
from calib.errors import InputError, unreadable
from calib.files import staged
from calib.language.encode import Hessians
from calib.language.sensitivity import Sensitivity
from calib.numerics.schemes import Range
from calib.numerics.weights import Floats
from calib.stored import StoredFile

FORMAT, VERSION = "calib-language-statistics", 1
_HEADER = "language"
_Count = Annotated[int, msgspec.Meta(gt=0)]


@dataclass(frozen=True)
class Source:
    """Which float graph a stored file is for."""

    file: str
    sha256: str

    def check(self, model: "Source", stored_in: Path) -> None:
        if self.sha256 != model.sha256:
            cause = f"it was made for another model ({self.file}), or another version of {model.file}"
            raise InputError(stored_in, cause, "Make it again from this model.")


@dataclass(frozen=True)
class Statistics:
    model: Source
    passages: Mapping[str, str]
    """Each one's name, by the digest of its name and tokens."""
    widths: Mapping[str, int]
    """The channels of each source of a matrix."""
    moments: Hessians
    sensitivity: Sensitivity


@dataclass(frozen=True)
class _Header:
    model: Source
    passages: dict[str, str]
    widths: dict[str, _Count]
    tokens: _Count
    probed_tokens: _Count
    divergences: dict[str, Annotated[float, msgspec.Meta(ge=0, le=1e30)]]


def digests(passages: Sequence[Passage]) -> dict[str, str]:
    return {hashlib.sha256(ascii(p.name).encode() + p.tokens.tobytes()).hexdigest()[:16]: p.name for p in passages}


def keep_hessians(moments: Iterator[tuple[str, Floats]], tokens: int, folder: Path) -> Hessians:
    """On disk, since together they can outweigh the model."""
    files: dict[str, Path] = {}
    for name, moment in moments:
        files[name] = folder / f"{len(files)}.npy"
        np.save(files[name], _triangle(moment))
    return Hessians(tokens, lambda name: _square(np.load(files[name])))


def save_statistics(statistics: Statistics, path: Path) -> None:
    header = _Header(
        statistics.model,
        dict(sorted(statistics.passages.items())),
        dict(statistics.widths),
        statistics.moments.tokens,
        statistics.sensitivity.tokens,
        dict(statistics.sensitivity.divergences),
    )
    text = json.dumps({"format": FORMAT, "version": VERSION, **msgspec.to_builtins(header)})

    def arrays() -> Iterator[tuple[str, NDArray[Any]]]:
        yield _HEADER, np.frombuffer(text.encode(), np.uint8)
        for index, name in enumerate(statistics.widths):
            yield f"moments_{index}", _triangle(statistics.moments.of(name))

    with staged(path) as draft:
        write_archive(draft, arrays(), level=0)


def is_language_statistics(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return f"{_HEADER}.npy" in archive.namelist()
    except Exception:  # whoever opens it next says what is wrong with it
        return False


def load_statistics(path: Path) -> Statistics:
    file = StoredFile(path, "the statistics of a language model", "Make it again with `calib collect`.")
    header = file.check(file.parse(_read(file, _HEADER, np.uint8).tobytes(), FORMAT, VERSION), _Header)
    members = {name: f"moments_{index}" for index, name in enumerate(header.widths)}

    def moment(name: str) -> Floats:
        values, width = _read(file, members[name], np.float32), header.widths[name]
        if values.shape != (width * (width + 1) // 2,) or not np.isfinite(values).all():
            raise file.invalid(members[name], "the second moments are damaged")
        return _square(values)

    sensitivity = Sensitivity(header.probed_tokens, header.divergences)
    return Statistics(header.model, header.passages, header.widths, Hessians(header.tokens, moment), sensitivity)


def merge_files(paths: Sequence[Path]) -> Statistics:
    parts = [(path, load_statistics(path)) for path in paths]
    counted: dict[str, Path] = {}
    first = parts[0][1]
    for path, part in parts:
        if _subject(part) != _subject(first):
            cause = f"it describes another model ({part.model.file}) than {paths[0]} does ({first.model.file})"
            raise InputError(path, cause, "Merge only statistics of the same model, from the same calib.")
        for digest in counted.keys() & part.passages.keys():
            cause = f"the passage {part.passages[digest]} is also in {counted[digest]}, and would count twice"
            raise InputError(path, cause, "Give each shard once, all cut with the same N in --shard I/N.")
        counted |= dict.fromkeys(part.passages, path)
    # Floats are added in one order, whatever that of the files.
    ordered = sorted((part for _, part in parts), key=lambda part: sorted(part.passages))
    moments = Hessians(sum(part.moments.tokens for part in ordered), partial(_summed, ordered))
    passages = {digest: name for part in ordered for digest, name in part.passages.items()}
    sensitivity = reduce(Sensitivity.__add__, (part.sensitivity for part in ordered))
    return Statistics(first.model, passages, first.widths, moments, sensitivity)


def summarize(statistics: Statistics, warnings: Sequence[str] = ()) -> Summary:
    """A tensor's range is here that of its channels' root mean squares."""
    ranges: dict[str, Range | None] = {}
    for name in statistics.widths:
        sizes = np.sqrt(np.abs(np.diagonal(statistics.moments.of(name))) / statistics.moments.tokens)
        ranges[name] = Range(float(sizes.min()), float(sizes.max()))
    count = len(statistics.passages)
    return Summary(statistics.model.file, count, count, ranges, tuple(warnings))


def _subject(statistics: Statistics) -> tuple[object, ...]:
    return statistics.model.sha256, statistics.widths, statistics.sensitivity.divergences.keys()


def _summed(parts: list[Statistics], name: str) -> Floats:
    return reduce(np.add, (part.moments.of(name) for part in parts))


def _read(file: StoredFile, member: str, dtype: type[np.generic]) -> NDArray[Any]:
    try:
        with file.path.open("rb") as opened:
            return read_archive(opened, {member: dtype})[member]
    except OSError as error:
        raise unreadable(file.path, error, "Give a file from `calib collect`.") from error
    except DamagedArchive as error:
        raise InputError(file.path, f"not {file.kind}, or a damaged file ({error})", file.fix) from error


def _triangle(square: Floats) -> Floats:
    return np.asarray(square[np.tri(len(square), dtype=bool)])


def _square(triangle: Floats) -> Floats:
    lower = np.tri((math.isqrt(8 * len(triangle) + 1) - 1) // 2, dtype=bool)
    square = np.empty(lower.shape, np.float32)
    square[lower] = square.T[lower] = triangle
    return square
