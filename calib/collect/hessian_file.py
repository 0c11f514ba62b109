"""Hessians and sensitivities, and their file. `docs/formats.md` describes it."""

import hashlib
import json
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from calib.archive import write_archive
from calib.collect.hessians import SourceHessians, square_of, triangle_of
from calib.collect.statistics import Origin
from calib.collect.summary import Summary
from calib.collect.validation import AGAIN
from calib.data.dataset import Sample
from calib.files import staged
from calib.numerics.schemes import Range
from calib.numerics.weights import Floats
from calib.stored import StoredFile

FORMAT, VERSION = "calib-language-statistics", 1
_HEADER = "language"
# Of one matrix at 4 bits, in a model of a few hundred.
_USUAL_DIVERGENCE = 2e-4
_Count = Annotated[int, msgspec.Meta(gt=0)]


@dataclass(frozen=True)
class MatrixSensitivity:
    rows: int
    divergences: Mapping[str, float]
    """What each matrix alone adds to the KL divergence at 4 bits, summed over the rows."""

    def __add__(self, other: "MatrixSensitivity") -> "MatrixSensitivity":
        summed = {name: value + other.divergences[name] for name, value in self.divergences.items()}
        return MatrixSensitivity(self.rows + other.rows, summed)

    def of(self, name: str) -> float:
        """If nothing could be measured, all are taken to matter alike."""
        return self.divergences.get(name, 0.0) / self.rows if self.divergences else _USUAL_DIVERGENCE


UNMEASURED = MatrixSensitivity(1, {})


@dataclass(frozen=True)
class MatrixStatistics:
    origin: Origin
    samples: Mapping[str, str]
    """Each one's name, by the digest of its name and values."""
    widths: Mapping[str, int]
    """The channels of each source of a matrix."""
    hessians: SourceHessians
    sensitivity: MatrixSensitivity


@dataclass(frozen=True)
class _HessianHeader:
    model: dict[str, Any]
    passages: dict[str, str]
    widths: dict[str, _Count]
    tokens: _Count
    probed_tokens: _Count
    divergences: dict[str, Annotated[float, msgspec.Meta(ge=0, le=1e30)]]


def digests(samples: Sequence[Sample]) -> dict[str, str]:
    contents = (b"".join([ascii(one.name).encode(), *map(np.ndarray.tobytes, one.feed.values())]) for one in samples)
    return {hashlib.sha256(held).hexdigest()[:16]: one.name for held, one in zip(contents, samples, strict=True)}


def read_origin(file: StoredFile, entry: object) -> Origin:
    """Version 1 does not say whether the graph was simplified, and it never is."""
    return file.check({"simplified": False} | file.check(entry, dict[str, Any], "model"), Origin, "model")


def save_statistics(statistics: MatrixStatistics, path: Path) -> None:
    header = _HessianHeader(
        statistics.origin.stored(),
        dict(sorted(statistics.samples.items())),
        dict(statistics.widths),
        statistics.hessians.rows,
        statistics.sensitivity.rows,
        dict(statistics.sensitivity.divergences),
    )
    text = json.dumps({"format": FORMAT, "version": VERSION, **msgspec.to_builtins(header)})

    def arrays() -> Iterator[tuple[str, NDArray[Any]]]:
        yield _HEADER, np.frombuffer(text.encode(), np.uint8)
        for index, name in enumerate(statistics.widths):
            yield f"moments_{index}", triangle_of(statistics.hessians.of(name))

    with staged(path) as draft:
        write_archive(draft, arrays(), level=0)


def holds_hessians(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return f"{_HEADER}.npy" in archive.namelist()
    except Exception:  # whoever opens it next says what is wrong with it
        return False


def load_statistics(path: Path) -> MatrixStatistics:
    file = StoredFile(path, "a statistics file of a language model", AGAIN)
    header = file.check(file.parse(file.member(_HEADER), FORMAT, VERSION), _HessianHeader)
    members = {name: f"moments_{index}" for index, name in enumerate(header.widths)}

    def hessian(name: str) -> Floats:
        values, width = file.arrays({members[name]: np.float32})[members[name]], header.widths[name]
        if values.shape != (width * (width + 1) // 2,) or not np.isfinite(values).all():
            raise file.invalid(members[name], "the Hessian is damaged")
        return square_of(values)

    origin, hessians = read_origin(file, header.model), SourceHessians(header.tokens, hessian)
    sensitivity = MatrixSensitivity(header.probed_tokens, header.divergences)
    return MatrixStatistics(origin, header.passages, header.widths, hessians, sensitivity)


def combine(parts: Iterable[MatrixStatistics]) -> MatrixStatistics:
    """Floats are added in one order, whatever that of the parts."""
    ordered = sorted(parts, key=lambda part: sorted(part.samples))

    def hessian(name: str) -> Floats:
        return reduce(np.add, (part.hessians.of(name) for part in ordered))

    return replace(
        ordered[0],
        samples={digest: name for part in ordered for digest, name in part.samples.items()},
        hessians=SourceHessians(sum(part.hessians.rows for part in ordered), hessian),
        sensitivity=reduce(MatrixSensitivity.__add__, (part.sensitivity for part in ordered)),
    )


def summarize(statistics: MatrixStatistics) -> Summary:
    """A tensor's range is here that of its channels' root mean squares."""
    ranges: dict[str, Range | None] = {}
    for name in statistics.widths:
        sizes = np.sqrt(np.abs(np.diagonal(statistics.hessians.of(name))) / statistics.hessians.rows)
        ranges[name] = Range(float(sizes.min()), float(sizes.max()))
    count = len(statistics.samples)
    return Summary(statistics.origin.file, count, count, ranges, ())
