"""Ultralytics' data.yaml: pictures to calibrate on and to gate on, with a text file of boxes for each."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.data.class_names import ClassMap, match_classes
from calib.data.dataset import Objects
from calib.data.readers import images
from calib.data.readers.folders import natural, walk
from calib.data.readers.reader import PICTURE_OPTIONS, Listing, Rank, Reader
from calib.data.source import PICTURE, Labeller, ReadRequest, SampleSource, decoding, read_text, suffix
from calib.errors import InputError
from calib.stored import StoredFile

_ROW = "Write `class centre_x centre_y width height`, with the last four as shares of the picture's size."
# Ultralytics lets a box stand out this far, as rounding makes some do.
_SLACK = 0.01
# Ultralytics takes the first two. The third is Darknet's, and the name of Roboflow's folder.
_GATED = ("val", "validation", "valid")


@dataclass(frozen=True)
class _DataSet:
    path: str = ""
    train: str | list[str] = ""
    val: str | list[str] = ""
    names: dict[int, str] | list[str] | None = None
    nc: int = 0
    kpt_shape: list[int] | None = None


def _open(path: Path) -> _DataSet:
    import yaml

    with decoding(path, "YAML"):
        document = yaml.load(read_text(path), yaml.BaseLoader)  # only text, so that a class named "no" stays that
    file = StoredFile(path, "Ultralytics' data.yaml", "Give it `train`, `val` and `names`.", lenient=True)
    settings = file.check(document, dict[str, Any])
    stated = {key.lower(): value for key, value in settings.items() if value not in ("null", "~", "")}
    stated["val"] = next((stated[key] for key in _GATED if key in stated), "")
    found = file.check(stated, _DataSet)
    if not found.train and not found.val:
        raise file.invalid("", "it names no pictures")
    if not found.names and not 0 < found.nc < 2**20:
        raise file.invalid("", "it names no classes")
    return found


def _parts(path: Path) -> tuple[str, str | None]:
    found = _open(path)
    if not found.train:
        return "val", None
    return "train", "val" if found.val and found.val != found.train else None


def read_data_set(listing: Listing, request: ReadRequest) -> SampleSource:
    path = listing.folder / listing.files[0]
    found, part = _open(path), listing.part or _parts(path)[0]
    entries = found.train if part == "train" else found.val
    places = [_place(entry, found.path, part, path) for entry in ([entries] if isinstance(entries, str) else entries)]
    files = [file for place in places for file in _pictures(place)]
    if not files:
        raise InputError(path, f"its {part} holds no pictures", "Check that path.")
    root = Path(os.path.commonpath([path.absolute().parent, *(file.parent for file in files)]))
    names = [file.relative_to(root).as_posix() for file in files]
    source = images.read_images(Listing(root, names), replace(request, validates=True))
    return replace(source, find_labels=lambda: _labeller(found, files, path, request))


def _place(entry: str, root: str, part: str, path: Path) -> Path:
    """`path:` is often from another machine, and Roboflow starts each entry with a ../ that leads nowhere."""
    entry, here = entry.replace("\\", "/"), path.parent
    roots = [here / root, Path(root), here] if root else [here]
    tried = [base / name for base in roots for name in (entry, entry.removeprefix("../"))]
    with decoding(path, "a list of paths"):
        place = next((place for place in tried if place.exists()), None)
    if place is None:
        raise InputError(
            path, f"its {part} is {tried[0]}, which does not exist", "Correct it. calib downloads nothing."
        )
    return Path(os.path.normpath(place.absolute()))


def _pictures(place: Path) -> list[Path]:
    """In a folder, or on the lines of a text file."""
    if place.is_dir():
        return [place / name for name in sorted(walk(place), key=natural) if suffix(name) in images.READER.suffixes]
    lines = (line.strip().replace("\\", "/") for line in read_text(place).split("\n"))
    return [Path(os.path.normpath(place.parent / line)) for line in lines if line]


def _label_file(picture: Path) -> Path:
    """The same path with labels for its last images."""
    before, found, after = picture.as_posix().rpartition("/images/")
    return (Path(f"{before}/labels/{after}") if found else picture).with_suffix(".txt")


def _labeller(found: _DataSet, pictures: list[Path], path: Path, request: ReadRequest) -> Labeller | None:
    files = [*map(_label_file, pictures)]
    with decoding(path, "a list of paths"):
        present = [file.exists() for file in files]
    if not any(present):
        request.warn(f"No picture of {path} has a label file, such as {files[0]}, so there are no labels.")
        return None
    listed = found.names or [*map(str, range(found.nc))]
    names = dict(enumerate(listed)) if isinstance(listed, list) else listed
    classes = match_classes(names, {number: number for number in names}, path, request)
    known = classes.known

    def rows(index: int) -> NDArray[np.float64]:
        return _rows(files[index], classes, bool(found.kpt_shape)) if present[index] else np.zeros((0, 5))

    def label(index: int, name: str, arrays: Mapping[str, Any]) -> Objects:
        table = rows(index)
        boxes = table[:, 1:] * np.tile(arrays[PICTURE].size, 2)
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
        return Objects(boxes, table[:, 0].astype(np.int64), np.zeros(len(table), bool), areas, known, files[index])

    if not request.options.skip_bad:  # better now than after the calibration
        for index in range(len(files)):
            rows(index)
    return label


def _rows(file: Path, classes: ClassMap, has_keypoints: bool) -> NDArray[np.float64]:
    """The model's class and two corners, as shares of the picture."""
    rows = []
    for number, line in enumerate(read_text(file).split("\n"), 1):
        if not line.strip():
            continue
        where = f"{file}:{number}"
        try:
            kind, *values = map(float, line.split()[: 5 if has_keypoints else None])
        except ValueError as error:
            raise InputError(where, "holds something other than numbers", _ROW) from error
        if len(values) < 4 or len(values) % 2 or not (math.isfinite(kind) and kind.is_integer()):
            raise InputError(where, "is not a class with a box or an outline", _ROW)
        if not all(-_SLACK <= value <= 1 + _SLACK for value in values) or (len(values) == 4 and min(values[2:]) < 0):
            raise InputError(where, "has a value outside 0 to 1", _ROW)
        points = np.reshape(values, (-1, 2))
        corners = points[0] + np.outer([-0.5, 0.5], points[1]) if len(points) == 2 else points
        rows.append((classes.index(int(kind), where), *corners.min(axis=0), *corners.max(axis=0)))
    # As in Ultralytics, a repeated line is one object.
    return np.array(list(dict.fromkeys(rows)), np.float64).reshape(-1, 5)


READER = Reader(
    "a detection data set",
    ("yaml", "yml"),
    read_data_set,
    Rank.SETTINGS,
    PICTURE_OPTIONS,
    may_be_listed=False,
    parts=_parts,
)
