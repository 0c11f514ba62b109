"""Boxes from COCO's instances.json."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from calib.data.class_names import match_classes
from calib.data.dataset import Objects
from calib.data.files.labels import name_key
from calib.data.source import ReadRequest, decoding, read_text
from calib.stored import StoredFile

_Place = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]
_Extent = Annotated[float, msgspec.Meta(ge=0, le=1e18)]
# Beside a score for each class, a detector's row may hold "no object", a box, or a box and its confidence.
_OTHER_VALUES = (0, 1, 4, 5)


@dataclass(frozen=True)
class _Image:
    id: int | str
    file_name: str
    width: int | None = None
    height: int | None = None


@dataclass(frozen=True)
class _Annotation:
    image_id: int | str
    category_id: int
    bbox: tuple[_Place, _Place, _Extent, _Extent]
    area: _Extent | None = None
    iscrowd: bool | Annotated[int, msgspec.Meta(ge=0, le=1)] = False


@dataclass(frozen=True)
class _Category:
    id: Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
    name: str


@dataclass(frozen=True)
class _Instances:
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


@dataclass(frozen=True)
class CocoFile:
    objects: dict[str, Objects]
    """By `name_key` of the picture's file."""
    sizes: dict[Objects, tuple[int, int]]
    """The width and height that the boxes were drawn on, where the file says."""


def read_coco(path: Path, request: ReadRequest) -> CocoFile | None:
    """None for JSON of another kind."""
    with decoding(path, "JSON"):
        document = json.loads(read_text(path))
    if not isinstance(document, dict) or not isinstance(document.get("annotations"), list):
        return None
    file = StoredFile(path, "COCO's JSON", "Correct it there.", lenient=True)
    found = file.check(document, _Instances)
    names = {category.id: category.name for category in found.categories}
    # COCO's ids start at 1 and have gaps. Some models keep them, and others count the classes from 0.
    sizes = {size for spec in request.outputs for size in (spec.shape or ())[1:]}
    counts_from_0 = any(len(names) + more in sizes for more in _OTHER_VALUES)
    guess = {number: rank if counts_from_0 else number for rank, number in enumerate(sorted(names))}
    classes, ids = match_classes(names, guess, path, request), {image.id for image in found.images}
    by_image: defaultdict[int | str, list[tuple[_Annotation, int]]] = defaultdict(list)
    for position, one in enumerate(found.annotations):
        if one.image_id not in ids:
            raise file.invalid(f"annotations[{position}]", f"no image has the id {one.image_id!r}")
        by_image[one.image_id].append((one, classes.index(one.category_id, path)))
    coco, known = CocoFile({}, {}), classes.known
    for image in found.images:
        objects = _objects(by_image[image.id], known, path)
        if coco.objects.setdefault(name_key(image.file_name), objects) is not objects:
            raise file.invalid("images", f"{image.file_name!r} stands twice")
        if image.width and image.height:
            coco.sizes[objects] = image.width, image.height
    return coco


def _objects(rows: list[tuple[_Annotation, int]], known: frozenset[int], path: Path) -> Objects:
    boxes = np.array([one.bbox for one, _ in rows], np.float64).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    return Objects(
        boxes,
        np.array([index for _, index in rows], np.int64),
        np.array([one.iscrowd for one, _ in rows], bool),
        np.array([one.bbox[2] * one.bbox[3] if one.area is None else one.area for one, _ in rows], np.float64),
        known,
        path,
    )
