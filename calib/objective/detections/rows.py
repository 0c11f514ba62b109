"""What a model found in one picture, and which of two models' finds are the same."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from calib.objective.expected import Array

Indices = NDArray[np.intp]
# PASCAL VOC's overlap for the same object, less a little for a neighbouring anchor that lies just at it.
_SAME_OBJECT = 0.45
# Without a box, rows are the same within this many standard deviations.
_SAME_ROW = 0.25


@dataclass(frozen=True, eq=False)
class Rows:
    scores: Array
    """Zero or less for padding."""
    classes: Array
    """A column for each whole number that partners must share, such as the class."""
    boxes: Array | None
    """x0, y0, x1, y1."""
    values: Array
    """Any other columns, in standard deviations."""

    @classmethod
    def of_boxes(cls, boxes: Array, scores: Array, classes: Array) -> "Rows":
        return cls(scores, classes[:, None], boxes, np.zeros((len(scores), 0)))

    @property
    def class_indices(self) -> Indices:
        return (self.classes[:, 0] if self.classes.size else np.zeros(len(self.scores))).astype(np.intp)

    def take(self, chosen: Array) -> "Rows":
        boxes = None if self.boxes is None else self.boxes[chosen]
        return Rows(self.scores[chosen], self.classes[chosen], boxes, self.values[chosen])

    def best(self, count: int, least: float = 0.0) -> Indices:
        """The surest rows over a score, surest first."""
        return np.argsort(-self.scores, kind="stable")[: min(count, int(np.count_nonzero(self.scores > least)))]

    def best_score_for(self, others: "Rows", row: int) -> float:
        """Among the rows that are the same object as that one of the others."""
        return float(self.scores.max(initial=0, where=others.likeness(row, self) >= _SAME_OBJECT))

    def likeness(self, row: int, others: "Rows") -> Array:
        """From 0 to 1. For boxes of one class it is their intersection over union."""
        if self.boxes is None or others.boxes is None:
            distances = np.sqrt(np.mean(np.square(others.values - self.values[row]), axis=1))
            return np.asarray(1 - (1 - _SAME_OBJECT) * distances / _SAME_ROW)
        return np.asarray(overlaps(self.boxes[row], others.boxes) * (others.classes == self.classes[row]).all(1))


def corners(boxes: Array) -> Array:
    """From centres and sizes."""
    return np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])


def overlaps(box: Array, others: Array) -> Array:
    shared = np.maximum(np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2]), 0).prod(1)
    either = np.maximum(box[2:] - box[:2], 0).prod() + np.maximum(others[:, 2:] - others[:, :2], 0).prod(1) - shared
    return np.where((others == box).all(1), 1, shared / np.maximum(either, 1e-30))


def match(wanted: Rows, got: Rows, least: float = 0.0) -> tuple[Indices, Indices, Array]:
    """The partners on each side, and their likeness. Surest first, a row takes the free one that is most like it."""
    free, pairs = got.scores > 0, list[tuple[int, int, float]]()
    for row in wanted.best(len(wanted.scores), least).tolist():
        likeness = np.where(free, np.nan_to_num(wanted.likeness(row, got)), 0)
        if likeness.max(initial=0) >= _SAME_OBJECT:
            free[best := int(likeness.argmax())] = False
            pairs.append((row, best, likeness[best]))
    ours, theirs, alike = np.array(pairs, np.float64).reshape(-1, 3).T
    return ours.astype(np.intp), theirs.astype(np.intp), alike


def suppressed(rows: Rows, overlap: float, most: int) -> Rows:
    """Non-maximum suppression within each class, of rows that are in order of score."""
    alive, kept = np.ones(len(rows.scores), bool), list[int]()
    while alive.any() and len(kept) < most:
        kept.append(int(alive.argmax()))
        alive &= rows.likeness(kept[-1], rows) <= overlap
        alive[kept[-1]] = False
    return rows.take(np.array(kept, np.intp))
