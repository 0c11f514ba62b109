"""Samples that are named at once and read on demand."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from numpy.typing import NDArray

Feed = dict[str, NDArray[Any]]
Label = int | float | tuple[float, ...] | None
"""A class index, or what a regression or ranking output should be."""


@dataclass(frozen=True)
class Sample:
    """One feed that the model accepts as it is."""

    name: str
    feed: Feed
    label: Label = None

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.feed.values())

    def sha256(self) -> bytes:
        """Of the feed. Reports store a digest of these, so it must not change."""
        digest = hashlib.sha256()
        for name, array in sorted(self.feed.items()):
            digest.update(repr((name, array.dtype.name, array.shape)).encode())
            digest.update(repr(array.tolist()).encode() if array.dtype.hasobject else array.ravel().view("u1").data)
        return digest.digest()


@dataclass(frozen=True)
class Dataset:
    """A stable sequence of samples. `read` may be called from any thread, and gives None for a skipped sample."""

    names: Sequence[str]
    read: Callable[[int], Sample | None]
    labelled: bool = False
    warnings: list[str] = field(default_factory=list)
    """Grows as samples are read, and is shared with subsets."""

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[Sample]:
        return (sample for index in range(len(self)) if (sample := self.read(index)) is not None)

    def subset(self, indices: Iterable[int]) -> "Dataset":
        chosen = list(indices)
        return replace(self, names=[self.names[i] for i in chosen], read=lambda index: self.read(chosen[index]))

    def spread(self, count: int) -> "Dataset":
        """At most `count` samples, evenly spaced."""
        count = min(count, len(self))
        return self.subset(index * len(self) // count for index in range(count))
