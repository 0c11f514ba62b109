"""Samples from array files: one in each file, or many stacked along the first axis."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from calib.data.conform import batched_shape, match_names, unflatten
from calib.data.files.arrays import Loaded, Stored, is_headerless, open_arrays, open_headerless
from calib.data.readers.bundles import Bundle, bundle_files
from calib.data.readers.reader import Listing, Reader
from calib.data.signature import TensorSpec
from calib.data.source import LABEL, Pieces, ReadRequest, SampleSource, shared_cache
from calib.errors import InputError

LARGEST_BATCH = 64
"""Among several files, one with more rows than this is a stack of samples, not a batch."""

_BATCH_AXIS = re.compile(r"batch", re.IGNORECASE)
_OTHER_AXIS = re.compile(r"seq|time|len|frame|node|point|token|^t$", re.IGNORECASE)


def read_arrays(listing: Listing, request: ReadRequest) -> SampleSource:
    return read_bundles(listing.folder, bundle_files(listing, request), request)


def read_bundles(folder: Path, bundles: Sequence[Bundle], request: ReadRequest) -> SampleSource:
    """The first file says whether these are stacks, so that a folder of single samples opens without reading them."""
    alone = len(bundles) == 1
    specs = {spec.name: spec for spec in request.inputs}

    def arrays_of(file: int) -> dict[str, Stored]:
        return _open_bundle(folder, bundles[file], request, alone)

    def whole(file: int) -> dict[str, Any]:
        return {key: array.whole() for key, array in arrays_of(file).items()}

    names = [bundle.name for bundle in bundles]
    for first in range(len(bundles)):
        with request.skipping():
            arrays = arrays_of(first)
            if _stacked_rows(arrays, specs) is None or _is_one_feed(arrays, specs, alone, request):
                return SampleSource(folder, names, whole)
            break

    @shared_cache(8)
    def stack(file: int) -> tuple[dict[str, Stored], int | None, set[str]]:
        arrays = arrays_of(file)
        rows = _stacked_rows(arrays, specs)
        return arrays, rows, {key for key, array in arrays.items() if array.shape[:1] == (rows,)}

    counts = [0] * len(bundles)
    for file in range(len(bundles)):
        with request.skipping():
            rows = stack(file)[1]
            if rows == 0:
                raise InputError(folder / names[file], "holds no samples", "Replace or remove it.")
            counts[file] = rows or 1
    pieces = Pieces.indexed(names, counts)

    def read(index: int) -> dict[str, Any]:
        file, row = pieces.locate(index)
        arrays, _, stacked = stack(file)
        return {key: array.row(row) if key in stacked else array.whole() for key, array in arrays.items()}

    return SampleSource(folder, pieces, read)


def _open_bundle(folder: Path, bundle: Bundle, request: ReadRequest, alone: bool) -> dict[str, Stored]:
    """The arrays by input name, and the label if there is one."""
    path = folder / bundle.name
    if bundle.files is not None:
        match_names(list(bundle.files), request.wanted, path)
        return {
            key: _open_one(folder / file, key, request, alone, bundle.raw_type) for key, file in bundle.files.items()
        }
    if is_headerless(path):
        name = request.only_input(path, "a headerless file").name
        return {name: _open_one(path, name, request, alone)}
    stored = open_arrays(path)
    label = next((name for name in request.label_names if name in stored), None)
    arrays = {} if label is None else {LABEL: stored.pop(label)}
    arrays |= {name: stored[key] for name, key in match_names(list(stored), request.wanted, path).items()}
    return arrays | {spec.name: stored[spec.name] for spec in request.inputs if spec.name in stored}


def _open_one(path: Path, key: str, request: ReadRequest, alone: bool, raw_type: np.dtype[Any] | None = None) -> Stored:
    spec = next((spec for spec in request.inputs if spec.name == key), None)
    if not is_headerless(path):
        stored = open_arrays(path)
        if key not in stored and len(stored) != 1:
            raise InputError(path, f"holds {len(stored)} arrays, and none is {key!r}", "Keep one array in it.")
        return stored[key] if key in stored else next(iter(stored.values()))
    if spec is None:
        raise InputError(path, "labels in a headerless file have no known type", "Save them as .npy.")
    flat = open_headerless(path, spec.dtype if raw_type is None else raw_type)
    shape = unflatten(flat.shape[0], spec, path, request.options.size, stacked=alone)
    return Loaded(flat.array.reshape(shape)) if isinstance(flat, Loaded) else replace(flat, shape=shape)


def _stacked_rows(arrays: Mapping[str, Stored], specs: Mapping[str, TensorSpec]) -> int | None:
    """How many samples there are if each row is one, or None if the arrays cannot be read in that way."""
    counts = set()
    for key in arrays.keys() & specs.keys():
        shape, spec = arrays[key].shape, specs[key]
        if spec.shape is None:
            return None
        if shape and len(shape) >= len(spec.shape) and batched_shape(shape[1:], spec) is not None:
            counts.add(shape[0])
        elif shape:
            return None
    return counts.pop() if len(counts) == 1 else None


def _is_one_feed(
    arrays: Mapping[str, Stored], specs: Mapping[str, TensorSpec], alone: bool, request: ReadRequest
) -> bool:
    """Whether arrays that could be a stack are better taken as they are."""
    shapes = [(arrays[key].shape, specs[key]) for key in arrays.keys() & specs.keys()]
    if any(batched_shape(shape, spec) is None for shape, spec in shapes):
        return False
    for shape, spec in shapes:
        if not shape or not spec.shape:
            continue
        first, *others = map(str, spec.shape)
        if spec.fixed(0) is not None or any(_BATCH_AXIS.search(axis) for axis in others):
            return True
        named_batch = bool(_BATCH_AXIS.search(first))
        if not named_batch and (_OTHER_AXIS.search(first) or not others):
            return True
        if request.options.state and shape[0] > 1:
            return False  # the rows of a recording are its steps
        # An axis called N may count the points of one cloud, so only its size gives a stack away.
        if not alone and (shape[0] <= LARGEST_BATCH or not (named_batch or math.prod(shape) > 2**22)):
            return True
    return False


def _idle(listing: Listing) -> tuple[str, ...]:
    return () if any(is_headerless(Path(file)) for file in listing.files) else ("size",)


READER = Reader("arrays", ("npz", "npy", "safetensors", "pb", "raw", "bin"), read_arrays, options=("size",), idle=_idle)
