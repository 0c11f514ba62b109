"""COCO's mean average precision, by pycocotools."""

import io
import math
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np

from calib.data.dataset import Objects
from calib.errors import import_extra
from calib.objective.detections.rows import Indices, Rows
from calib.objective.expected import Array

# COCO's own limit, for each class in a picture.
_MOST_BOXES = 100


class AveragePrecision:
    """The boxes are matched with the labels once. Any subset of the pictures can then be scored."""

    def __init__(self, truths: Sequence[Objects], found: Sequence[Rows]) -> None:
        labels = [
            _box(picture, box, kind) | {"iscrowd": int(crowd), "area": float(area)}
            for picture, one in enumerate(truths)
            for box, kind, crowd, area in zip(one.boxes, one.classes, one.crowd, one.areas, strict=True)
        ]
        detections = [
            _box(picture, box, kind) | {"score": float(score)}
            for picture, rows in enumerate(found)
            if rows.boxes is not None
            for box, kind, score in zip(rows.boxes, rows.class_indices, rows.scores, strict=True)
        ]
        self._pictures = len(truths)
        classes = sorted({int(kind) for one in truths for kind in one.classes})
        with redirect_stdout(io.StringIO()):  # pycocotools prints as it goes
            sets = [_indexed(entries, self._pictures, classes) for entries in (labels, detections)]
            self._judge = import_extra("pycocotools.cocoeval", "detection").COCOeval(*sets, "bbox")
            self._judge.params.areaRng, self._judge.params.maxDets = self._judge.params.areaRng[:1], [_MOST_BOXES]
            self._judge.evaluate()
        self._matches = self._judge.evalImgs

    def of(self, pictures: Indices) -> tuple[float, float]:
        """mAP50-95 and mAP50, in points. NaN if the pictures hold no object."""
        if not self._matches:
            return math.nan, math.nan
        chosen = set(pictures.tolist())
        self._judge.evalImgs = [entry if entry and entry["image_id"] in chosen else None for entry in self._matches]
        with redirect_stdout(io.StringIO()):
            self._judge.accumulate()
        precisions = self._judge.eval["precision"]  # by overlap first, and -1 for a class that has no label
        return _mean(precisions), _mean(precisions[0])


def _mean(precisions: Array) -> float:
    return 100 * float(precisions[precisions > -1].mean()) if (precisions > -1).any() else math.nan


def _box(picture: int, box: Array, kind: int) -> dict[str, Any]:
    sides = box[2:] - box[:2]
    place = [*box[:2].tolist(), *sides.tolist()]
    return {
        "image_id": picture,
        "category_id": int(kind),
        "bbox": place,
        "area": float(np.abs(sides).prod()),
        "iscrowd": 0,
    }


def _indexed(entries: list[dict[str, Any]], pictures: int, classes: list[int]) -> Any:
    coco = import_extra("pycocotools.coco", "detection").COCO()
    coco.dataset = {
        "images": [{"id": picture} for picture in range(pictures)],
        "categories": [{"id": kind} for kind in classes],
        "annotations": [entry | {"id": number} for number, entry in enumerate(entries, 1)],
    }
    coco.createIndex()
    return coco
