"""Mean average precision as Ultralytics' validator computes it, which is up to a point from COCO's."""

import math
from collections.abc import Sequence

import numpy as np

from calib.data.dataset import Objects
from calib.objective.detections.rows import Indices, Rows, overlaps
from calib.objective.expected import Array

_OVERLAPS, _RECALLS = np.linspace(0.5, 0.95, 10), np.linspace(0, 1, 101)


class UltralyticsPrecision:
    """The boxes are matched with the labels once. Any subset of the pictures can then be scored."""

    def __init__(self, truths: Sequence[Objects], found: Sequence[Rows]) -> None:
        self._truths, self._found = truths, found
        self._hits = [_hits(truth, rows) for truth, rows in zip(truths, found, strict=True)]

    def of(self, pictures: Indices) -> tuple[float, float]:
        """mAP50-95 and mAP50, in points. NaN if the pictures hold no object."""
        if not any(len(self._truths[picture].classes) for picture in pictures):
            return math.nan, math.nan
        columns = ((self._found[at].scores, self._found[at].class_indices, self._hits[at]) for at in pictures)
        scores, classes, hits = map(np.concatenate, zip(*columns, strict=True))
        order = np.argsort(-scores, kind="stable")
        labelled = np.unique(np.concatenate([self._truths[at].classes for at in pictures]), return_counts=True)
        areas = np.array(
            [
                [_area(column, count) for column in hits[order[classes[order] == kind]].T]
                for kind, count in zip(*labelled, strict=True)
            ]
        )
        return 100 * float(areas.mean()), 100 * float(areas[:, 0].mean())


def _hits(truth: Objects, rows: Rows) -> Array:
    """[box, overlap]: whether it found an object of its class that no surer box had. The rows are surest first."""
    hits = np.zeros((len(rows.scores), len(_OVERLAPS)), bool)
    is_free = np.ones((len(truth.classes), len(_OVERLAPS)), bool)
    for row, box in enumerate(() if rows.boxes is None or not is_free.size else rows.boxes):
        shares = (overlaps(box, truth.boxes) * (truth.classes == rows.class_indices[row]))[:, None] * is_free
        hits[row] = shares.max(0) >= _OVERLAPS
        is_free[shares.argmax(0)[hits[row]], hits[row]] = False
    return hits


def _area(hits: Array, objects: int) -> float:
    """Under the curve of the best precision at each recall or beyond, by trapezoids. It ends where the boxes do."""
    if not len(hits):
        return 0.0
    found = np.cumsum(hits)
    recalls = np.r_[0, found / objects, found[-1] / objects, 1]
    precisions = np.maximum.accumulate(np.r_[1, found / np.arange(1, len(hits) + 1), 0, 0][::-1])[::-1]
    return float(np.trapezoid(np.interp(_RECALLS, recalls, precisions), _RECALLS))
