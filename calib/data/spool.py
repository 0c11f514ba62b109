"""Keeping a stream of samples on disk, so that it can be read again in any order."""

import json
import random
import shutil
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from calib.data.dataset import Dataset, Sample
from calib.errors import InputError

MAX_STREAM_SAMPLES = 1_000_000


class Scratch:
    """A temporary folder that lasts as long as this object."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="calib-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


def spool(samples: Iterable[Sample], limit: int | None, warnings: list[str]) -> Dataset:
    scratch = Scratch()
    kept = []
    for sample in samples:
        np.savez(scratch.path / f"{len(kept)}.npz", **sample.feed)
        kept.append(sample.name)
    return Dataset(kept, lambda i: Sample(kept[i], dict(np.load(scratch.path / f"{i}.npz"))), False, warnings)
