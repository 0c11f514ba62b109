"""Which samples are one piece of evidence: the steps of a recording, and copies of one input."""

import hashlib
from collections.abc import Hashable, Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from calib.data.dataset import Sample

Units = NDArray[np.intp]
"""For each sample, the number of the piece of evidence that it is part of."""
# They follow from the tokens.
_BESIDE_TOKENS = ("attention_mask", "token_type_ids", "position_ids")
_FEW_TOKENS = 4  # the marks of a text's start and end, padding, and the unknown word


def unit_of(sample: Sample) -> Hashable:
    """Silence is the same sample at any length, and so is a text of nothing but unknown words."""
    if sample.stretch is not None:
        return sample.stretch
    digest = hashlib.sha256()
    for name, array in sorted(sample.feed.items()):
        if name == "input_ids" and len(tokens := np.unique(array)) <= _FEW_TOKENS:
            array = tokens
        elif array.size and array.dtype.kind in "fiub" and array.min() == array.max():
            array = array.ravel()[:1]
        if name not in _BESIDE_TOKENS or "input_ids" not in sample.feed:
            digest.update(Sample("", {name: array}).sha256())
    return digest.digest()


def numbered(keys: Iterable[Hashable]) -> Units:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.intp)


def pooled(units: Units, rows: ArrayLike) -> NDArray[np.float64]:
    """From a row for each sample, their sum for each unit."""
    values = np.asarray(rows, np.float64)
    sums = np.zeros((units.max(initial=-1) + 1, *values.shape[1:]))
    np.add.at(sums, units, values)
    return sums
