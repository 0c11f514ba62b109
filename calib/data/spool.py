"""Keeping samples that can be produced only once on disk, so that they can be read again in any order."""

import itertools
import math
import shutil
import tempfile
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.data.dataset import Dataset, Feed, Sample
from calib.errors import InputError
from calib.scratch import Scratch

_NO_ROOM = "Make room there, set TMPDIR to a larger disk, or use fewer samples."
_Layout = tuple[str, np.dtype[Any], tuple[int, ...]]


def check_room(scratch: Scratch, subject: object, size: int) -> None:
    if size > shutil.disk_usage(scratch.path).free:
        raise InputError(subject, f"needs {size / 2**30:,.1f} GiB in {tempfile.gettempdir()} to unpack", _NO_ROOM)


class Spool:
    """A file of raw values for each sample. Names, shapes, labels and strings stay in memory."""

    def __init__(self) -> None:
        self._scratch = Scratch()
        self._keys = itertools.count()
        self._entries: dict[int, tuple[Sample, list[_Layout]]] = {}

    def add(self, sample: Sample) -> int:
        key = next(self._keys)
        strings = {name: array for name, array in sample.feed.items() if array.dtype.kind == "O"}
        numbers = {name: array for name, array in sample.feed.items() if name not in strings}
        try:
            (self._scratch.path / str(key)).write_bytes(b"".join(array.tobytes() for array in numbers.values()))
        except OSError as error:
            raise InputError(tempfile.gettempdir(), f"cannot hold the samples ({error.strerror})", _NO_ROOM) from error
        layouts = [(name, array.dtype, array.shape) for name, array in numbers.items()]
        self._entries[key] = replace(sample, feed=strings), layouts
        return key

    def remove(self, key: int) -> None:
        del self._entries[key]
        (self._scratch.path / str(key)).unlink()

    def dataset(self, labelled: bool, warnings: list[str]) -> Dataset:
        """What is left, in the order in which it was added."""
        keys = list(self._entries)
        names = [self._entries[key][0].name for key in keys]
        return Dataset(names, lambda index: self._read(keys[index]), labelled, warnings)

    def _read(self, key: int) -> Sample:
        sample, layouts = self._entries[key]
        feed: Feed = dict(sample.feed)
        with (self._scratch.path / str(key)).open("rb") as file:
            for name, dtype, shape in layouts:
                values: NDArray[Any] = np.fromfile(file, dtype, math.prod(shape))
                feed[name] = values.reshape(shape)
        return replace(sample, feed=feed)
