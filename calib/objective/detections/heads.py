"""Reading the heads that leave it to their caller to pick boxes: DETR's and YOLO's."""

from dataclasses import dataclass

import numpy as np

from calib.objective.clues import LARGEST_FRACTION, Clues
from calib.objective.decisions import softmax
from calib.objective.detections.picked import sigmoid
from calib.objective.detections.rows import Rows, corners, suppressed
from calib.objective.expected import Array, Outputs, real

# Ultralytics validates with these.
_LEAST_SCORE, _OVERLAP, _MOST_BOXES = 0.001, 0.7, 300
# Suppression rarely looks further down the list before it has enough.
_MOST_CANDIDATES = 3000
# Most queries find nothing, so a last class that wins this often stands for "no object".
_NO_OBJECT_SHARE = 0.3
# A grid of anchors has at least this many, and most of them see background.
_LEAST_ANCHORS, _MOST_MEAN_SCORE = 50, 0.25


@dataclass(frozen=True)
class Queries:
    """Logits [batch, query, class], and boxes [batch, query, 4] as centres and sizes from 0 to 1."""

    logits: str
    boxes: str
    has_no_object: bool
    classes: int
    reason = "it holds a class and a box for each query, as in DETR"

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.logits, self.boxes

    @classmethod
    def find(cls, clues: Clues) -> "Queries | None":
        if not clues.is_real or len(clues.shape) != 3:
            return None
        peers = [clues.of(name) for name in clues.expected[0].outputs]
        peers = [one for one in peers if one.is_real and len(one.shape) == 3 and one.shape[:2] == clues.shape[:2]]
        boxes = next((one for one in peers if one.shape[2] == 4 and one.is_named("box") and one.is_fraction), None)
        logits = next((one for one in peers if one is not boxes and one.is_named("logit") and one.is_fixed(2)), None)
        if boxes is None or logits is None or clues.name not in (boxes.name, logits.name):
            return None
        last_wins = np.mean([np.mean(array.argmax(2) == array.shape[2] - 1) for array in logits.arrays])
        # Under a sigmoid, a query that finds nothing has no positive logit at all.
        is_softmax = logits.shape[2] > 1 and np.mean([np.mean(a.max(2) > 0) for a in logits.arrays]) > 1 / 2
        has_no_object = bool(is_softmax and last_wins > _NO_OBJECT_SHARE)
        return cls(logits.name, boxes.name, has_no_object, logits.shape[2] - has_no_object)

    def read(self, outputs: Outputs) -> Rows | None:
        logits, boxes = real(outputs[self.logits]), real(outputs[self.boxes])
        if logits.ndim != 3 or boxes.shape != (*logits.shape[:2], 4):
            return None
        logits = logits.reshape(-1, logits.shape[2])
        chances = softmax(logits)[:, :-1] if self.has_no_object else sigmoid(logits)
        return Rows.of_boxes(corners(boxes.reshape(-1, 4)), chances.max(1), chances.argmax(1))


@dataclass(frozen=True)
class Anchors:
    """For each anchor, a centre, a size and each class's score. YOLOv8 has the anchors last; YOLOv5 has them first."""

    output: str
    anchors_last: bool
    classes: int
    reason = "it holds a box and scores for each anchor, as in YOLO"

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.output,)

    @classmethod
    def find(cls, clues: Clues) -> "Anchors | None":
        if not clues.is_real or len(clues.shape) != 3 or clues.name in clues.selected:
            return None
        anchors_last = clues.shape[2] > clues.shape[1]
        head = cls(clues.name, anchors_last, max(min(clues.shape[1:]) - (4 if anchors_last else 5), 1))
        if (
            min(clues.shape[1:]) < 5
            or max(clues.shape[1:]) < _LEAST_ANCHORS
            or not clues.is_fixed(2 - head.anchors_last)
        ):
            return None
        for table in map(head._table, clues.arrays):
            scores = table[:, 4:]
            is_scored = scores.min() >= 0 and scores.max() <= LARGEST_FRACTION
            # Centres in pixels follow the grid, and sizes are never negative.
            if not is_scored or table[:, 2:4].min() < 0 or table[:, :2].max() <= 2 * LARGEST_FRACTION:
                return None
        background = np.mean([head._chances(head._table(array)).max(1).mean() for array in clues.arrays])
        return head if background < _MOST_MEAN_SCORE else None

    def read(self, outputs: Outputs) -> Rows | None:
        array = real(outputs[self.output])
        if array.ndim != 3 or array.shape[2 - self.anchors_last] < 5:
            return None
        table = self._table(array)
        chances = self._chances(table)
        rows = Rows.of_boxes(corners(table[:, :4]), chances.max(1), chances.argmax(1))
        return suppressed(rows.take(rows.best(_MOST_CANDIDATES, _LEAST_SCORE)), _OVERLAP, _MOST_BOXES)

    def _table(self, array: Array) -> Array:
        turned = array.transpose(0, 2, 1) if self.anchors_last else array
        return turned.reshape(-1, turned.shape[2])

    def _chances(self, table: Array) -> Array:
        """With the anchors first, the fifth column is the chance that there is an object at all."""
        return table[:, 4:] if self.anchors_last or table.shape[1] == 5 else table[:, 5:] * table[:, 4:5]
