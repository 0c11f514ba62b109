"""Which array files belong together, for layouts that keep each input in a file of its own."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from calib.data.readers.reader import Listing
from calib.data.source import LABEL, ReadRequest, decoding, suffix
from calib.errors import InputError

_TEST_SET_FILE = re.compile(r"(input|output)_(\d+)\.pb", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Bundle:
    """The files of one sample, or of one stack of samples."""

    name: str
    files: dict[str, str] | None = None
    """A file for each input. None if `name` is the only file."""
    raw_type: np.dtype[Any] | None = None
    """Of the values in headerless files, if that is not the input's own."""


def bundle_files(listing: Listing, request: ReadRequest) -> Sequence[Bundle]:
    # Names such as gpu_0/data:0 cannot be file names as they are.
    keys = {re.sub(r"[/:]", "_", spec.name): spec.name for spec in request.inputs}
    keys |= {spec.name: spec.name for spec in request.inputs} | dict.fromkeys(request.label_names, LABEL)
    return (
        _test_sets(listing, request)
        or _folder_for_each_input(listing, keys)
        or _file_for_each_input(listing, keys)
        or [Bundle(name) for name in listing.files]
    )


def listed_file(file: str, folder: Path) -> Path:
    """Beside the list, or else from the working directory. A missing file fails when its sample is read."""
    named = Path(file.replace("\\", "/"))
    with decoding(file, "a path"):
        return named if named.exists() and not (folder / named).exists() else folder / named


def _test_sets(listing: Listing, request: ReadRequest) -> list[Bundle]:
    """test_data_set_0/input_0.pb, test_data_set_0/input_1.pb, ..."""
    sets: dict[str, dict[str, str]] = {}
    for name in listing.files:
        folder, _, file = name.rpartition("/")
        match = _TEST_SET_FILE.fullmatch(file)
        if match is None:
            return []
        if match[1].lower() == "output":
            continue
        if int(match[2]) >= len(request.inputs):
            if not folder:  # input_0.pb, input_1.pb, ... are then samples, not inputs
                return []
            cause = f"is input {match[2]}, counting from 0, but the model has {len(request.inputs)}"
            raise InputError(listing.folder / name, cause, "Use the test set of this model.")
        sets.setdefault(folder, {})[request.inputs[int(match[2])].name] = name
    return _by_folder(sets)


def _folder_for_each_input(listing: Listing, keys: dict[str, str]) -> list[Bundle]:
    """input_ids/0.npy, attention_mask/0.npy, ..."""
    samples: dict[str, dict[str, str]] = {}
    for name in listing.files:
        folder, slash, rest = name.partition("/")
        if not slash or folder not in keys:
            return []
        _add(samples.setdefault(rest.rpartition(".")[0], {}), keys[folder], name, listing)
    return [Bundle(next(iter(files.values())).partition("/")[2], files) for files in samples.values()]


def _file_for_each_input(listing: Listing, keys: dict[str, str]) -> list[Bundle]:
    """0/input_ids.npy, 0/attention_mask.npy, ..., or one such group of stacked arrays."""
    samples: dict[str, dict[str, str]] = {}
    for name in listing.files:
        folder, _, file = name.rpartition("/")
        stem = file.rpartition(".")[0]
        if stem not in keys or suffix(file) in ("npz", "safetensors"):
            return []
        _add(samples.setdefault(folder, {}), keys[stem], name, listing)
    return _by_folder(samples)


def _add(files: dict[str, str], key: str, name: str, listing: Listing) -> None:
    if files.setdefault(key, name) != name:
        raise InputError(listing.folder / name, f"fills the same input as {files[key]}", "Remove one of them.")


def _by_folder(samples: dict[str, dict[str, str]]) -> list[Bundle]:
    return [Bundle(folder or next(iter(files.values())), files) for folder, files in samples.items()]
