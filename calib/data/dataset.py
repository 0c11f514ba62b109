"""Samples that are named at once and read on demand."""

import hashlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.data.sampling import further_draws

Feed = dict[str, NDArray[Any]]


@dataclass(frozen=True, eq=False)
class Objects:
    """What a picture shows."""

    boxes: NDArray[np.float64]
    """A row of x0, y0, x1, y1 for each object, in the pixels of the picture's file."""
    classes: NDArray[np.int64]
    """As the model numbers them."""
    crowd: NDArray[np.bool_]
    areas: NDArray[np.float64]
    known: frozenset[int]
    """The model's classes that the data set has too. It says nothing about the others."""
    file: Path
    """Where the label stands."""

    def __str__(self) -> str:
        return f"{len(self.boxes)} object{'' if len(self.boxes) == 1 else 's'}"


Label = int | float | tuple[float, ...] | str | Objects | None
"""A class index, what a regression or ranking output should be, the text to produce, or the objects to find."""


@dataclass(frozen=True)
class Picture:
    """Where a sample's pixels came from. A place in the tensor is the place in the file * `scale` + `offset`."""

    path: Path
    size: tuple[int, int]
    """Width and height, once the picture is upright."""
    fed: tuple[int, int]
    """Width and height of the tensor."""
    scale: tuple[float, float]
    offset: tuple[float, float]
    """Both for x and y."""


@dataclass(frozen=True)
class Sample:
    """One feed that the model accepts as it is."""

    name: str
    feed: Feed
    label: Label = None
    picture: Picture | None = None
    step: int | None = None
    """For `Dataset.run_freely`: its place among all the samples of the data."""
    stretch: Hashable | None = None
    """Equal for the steps that the gate counts as one sample."""
    own_state: Feed | None = None
    """The state that the quantized model reached by itself. `feed` has the float model's."""

    @property
    def as_used(self) -> "Sample":
        """What the quantized model is fed."""
        return replace(self, feed=self.feed | self.own_state, own_state=None) if self.own_state else self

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


Run = Callable[[Sample], Mapping[str, Any]]


@dataclass(frozen=True)
class Dataset:
    """A stable sequence of samples. `read` may be called from any thread, and gives None for a skipped sample."""

    names: Sequence[str]
    read: Callable[[int], Sample | None]
    labelled: bool = False
    warnings: list[str] = field(default_factory=list)
    """Grows as samples are read, and is shared with subsets."""
    spare: "Dataset | None" = None
    """More samples of the same kind, which nothing has seen, for a gate that is undecided."""
    run_freely: "Callable[[Dataset, Run], Dataset] | None" = None
    """Where a sample's feed holds what the float model gave for earlier ones: what gives each its `own_state`."""
    ignores: frozenset[str] = frozenset()
    """The fields of `DataOptions` that mean nothing for data of this kind."""

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[Sample]:
        return (sample for index in range(len(self)) if (sample := self.read(index)) is not None)

    def subset(self, indices: Iterable[int]) -> "Dataset":
        chosen = list(indices)
        names = [self.names[index] for index in chosen]
        return replace(self, names=names, read=lambda index: self.read(chosen[index]), spare=None)

    def __add__(self, other: "Dataset") -> "Dataset":
        def read(index: int) -> Sample | None:
            return self.read(index) if index < len(self) else other.read(index - len(self))

        return replace(self, names=[*self.names, *other.names], read=read, spare=None)

    def mapped(self, change: Callable[[Sample], Sample]) -> "Dataset":
        return replace(self, read=lambda index: (sample := self.read(index)) and change(sample), spare=None)

    def as_used(self, run: Run) -> "Dataset":
        """For a model that is fed its own results, and not the float model's. Only that shows errors that build up."""
        return self.run_freely(self, run) if self.run_freely else self

    def draws(self) -> Iterator["Dataset"]:
        """These samples, and then more and more of the spare ones."""
        yield self
        if self.spare:
            yield from map(self.spare.subset, further_draws(len(self), len(self.spare)))

    def spread(self, count: int) -> "Dataset":
        """At most `count` samples, evenly spaced."""
        count = min(count, len(self))
        return self.subset(index * len(self) // count for index in range(count))
