"""Qualcomm's input_list.txt: a line for each sample, with a raw file for each input as `path` or `name:=path`."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from calib.data.readers.arrays import read_bundles
from calib.data.readers.bundles import Bundle, listed_file
from calib.data.readers.reader import Listing, ListReader
from calib.data.signature import image_layout
from calib.data.source import ReadRequest, SampleSource, decoding, first_lines, read_text
from calib.errors import InputError, suggest

_OUTPUT_NAMES = ("#", "%")
_SNIFFED_VALUES = 4096


def read_list(listing: Listing, request: ReadRequest) -> SampleSource:
    path = listing.folder / listing.files[0]
    bundles = [
        Bundle(f"{path.name}:{number}", _files(line, path, number, request))
        for number, line in enumerate(map(str.strip, read_text(path).split("\n")), 1)
        if line and not line.startswith(_OUTPUT_NAMES)
    ]
    for spec in request.wanted:
        if (
            len(spec.shape or ()) == 4
            and (layout := image_layout(spec))
            and layout.channels > 1
            and not layout.channels_last
        ):
            request.warn(
                f"The files of {path.name} are read with the channels first, as {spec} has them. Files made for "
                "Qualcomm's tools often have the channels last, and calib cannot tell: if so, transpose them."
            )
    if bundles and _are_float32(bundles[0], request):
        bundles = [replace(bundle, raw_type=np.dtype(np.float32)) for bundle in bundles]
    return read_bundles(path.parent, bundles, request)


def _recognizes(path: Path, request: ReadRequest) -> bool:
    lines = (line.strip() for line in first_lines(path))
    first = next((line for line in lines if line and not line.startswith(_OUTPUT_NAMES)), "")
    takes_text = request.options.tokenizer or any(spec.dtype.kind == "O" for spec in request.wanted)
    words = first.lower().split()
    return not takes_text and bool(words) and all(":=" in word or word.endswith((".raw", ".bin")) for word in words)


def _files(line: str, path: Path, number: int, request: ReadRequest) -> dict[str, str]:
    # Qualcomm's converters keep only letters, digits and underscores of a name.
    names = {re.sub(r"\W", "_", spec.name): spec.name for spec in request.inputs}
    names |= {spec.name: spec.name for spec in request.inputs}
    entries = [word.rpartition(":=") for word in line.split()]
    order = request.inputs if len(entries) == len(request.inputs) else request.wanted
    where, files = f"{path}:{number}", dict[str, str]()
    for position, (name, _, file) in enumerate(entries):
        if not name and len(entries) != len(order):
            cause = f"names {len(entries)} files, but the model takes {len(order)}"
            raise InputError(where, cause, "Give a file for each input, with spaces between them.")
        if name and name not in names:
            raise InputError(where, f"the model has no input {name!r}", suggest(name, names))
        key = names[name] if name else order[position].name
        if key in files:
            raise InputError(where, f"has two files for {key}", "Remove one.")
        files[key] = str(_located(file, path.parent).absolute())
    return files


def _located(file: str, folder: Path) -> Path:
    """A list often has the paths that its files have on the device, which end as those beside the list do."""
    named = listed_file(file, folder)
    parts = Path(file.replace("\\", "/")).parts
    places = (named, *(folder.joinpath(*parts[start:]) for start in range(1, len(parts))))
    with decoding(file, "a path"):
        return next((place for place in places if place.exists()), named)


def _are_float32(first: Bundle, request: ReadRequest) -> bool:
    """Qualcomm's tools read float32 whatever the input's type, unless told otherwise. The bytes show which it is."""
    for spec in request.wanted:
        file = Path((first.files or {}).get(spec.name, ""))
        if spec.dtype == np.float32 or not file.is_file():
            continue
        with decoding(file, "a tensor"):
            values, size = np.fromfile(file, "<f4", _SNIFFED_VALUES), file.stat().st_size
        if spec.dtype.kind == "f":
            if size == 4 * spec.least_values:
                return True
        # The bits of an integer are a tiny fraction, or NaN, as a float.
        elif np.isfinite(values).all() and values.any() and (values == values.round().clip(-(2**24), 2**24)).all():
            return True
    return False


READER = ListReader(("txt",), read_list, _recognizes, options=("size",))
