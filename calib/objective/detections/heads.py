"""Reading the heads that leave it to their caller to pick boxes: DETR's and YOLO's."""

from dataclasses import dataclass

import numpy as np

from calib.objective.decisions import softmax
from calib.objective.detections.picked import nearly_all, sigmoid
from calib.objective.detections.rows import Rows, corners, suppressed
from calib.objective.expected import Array, Outputs, real
from calib.objective.output_info import LARGEST_FRACTION, OutputInfo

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
    """For each query, a score for each class, and a box as its centre and size from 0 to 1.

    DETR and RF-DETR give them as two outputs. Ultralytics' RT-DETR gives one, with the box in the first columns.
    """

    scores: str
    boxes: str
    are_logits: bool
    has_no_object: bool
    classes: int
    reason = "it holds a class and a box for each query, as in DETR"

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((self.scores, self.boxes)))

    @classmethod
    def find(cls, info: OutputInfo) -> "Queries | None":
        if not info.is_real or len(info.shape) != 3 or "NonMaxSuppression" in info.selected.get(info.name, ()):
            return None
        peers = [info.of(name) for name in info.expected[0].outputs]
        peers = [one for one in peers if one.is_real and len(one.shape) == 3 and one.shape[:2] == info.shape[:2]]
        peers = [one for one in peers if one.is_fixed(1) and one.is_fixed(2)]
        boxes = [one for one in peers if one.shape[2] == 4 and _are_shares(one)]
        box = next((one for one in boxes if one.is_named("box|det")), None)
        others = [one for one in peers if one is not box and one.is_named("logit|label|score|class")]
        if box is None or not others:
            return cls._in_one_output(info) if any(one.name == info.name for one in peers) else None
        scores = min(others, key=lambda one: not one.is_named("logit"))
        if info.name not in (box.name, scores.name) or _are_whole(np.concatenate(scores.arrays)):
            return None
        last_wins = np.mean([np.mean(array.argmax(2) == array.shape[2] - 1) for array in scores.arrays])
        # Under a sigmoid, a query that finds nothing has no positive logit at all.
        is_softmax = scores.shape[2] > 1 and np.mean([np.mean(a.max(2) > 0) for a in scores.arrays]) > 1 / 2
        has_no_object = bool(is_softmax and last_wins > _NO_OBJECT_SHARE and not scores.is_fraction)
        return cls(scores.name, box.name, not scores.is_fraction, has_no_object, scores.shape[2] - has_no_object)

    @classmethod
    def _in_one_output(cls, info: OutputInfo) -> "Queries | None":
        """Most queries find nothing, and a column of whole numbers would be a class, as in a head without NMS."""
        if "TopK" not in info.selected.get(info.name, ()) or info.shape[2] < 5 or not _are_shares(info):
            return None
        scores = np.concatenate(info.arrays)[..., 4:]
        is_scored = scores.min() >= 0 and scores.max() <= LARGEST_FRACTION and not _are_whole(scores[..., -1])
        if not is_scored or scores.max(2).mean() >= _MOST_MEAN_SCORE:
            return None
        return cls(info.name, info.name, False, False, scores.shape[2])

    def read(self, outputs: Outputs) -> Rows | None:
        scores, boxes = real(outputs[self.scores]), real(outputs[self.boxes])
        if self.scores == self.boxes:
            scores, boxes = scores[..., 4:], boxes[..., :4]
        if scores.ndim != 3 or not scores.shape[2] or boxes.shape != (*scores.shape[:2], 4):
            return None
        chances = scores.reshape(-1, scores.shape[2])
        if self.are_logits:
            chances = softmax(chances)[:, :-1] if self.has_no_object else sigmoid(chances)
        return Rows.of_boxes(corners(boxes.reshape(-1, 4)), chances.max(1), chances.argmax(1))


def _are_shares(info: OutputInfo) -> bool:
    """Whether the first four columns are centres and sizes. Corners would have the last two past the first two."""
    boxes = np.concatenate([array[..., :4].reshape(-1, 4) for array in info.arrays])
    return nearly_all((boxes >= 0) & (boxes <= LARGEST_FRACTION)) and not nearly_all(boxes[:, 2:] > boxes[:, :2])


def _are_whole(values: Array) -> bool:
    return bool((values == np.rint(values)).all())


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
    def find(cls, info: OutputInfo) -> "Anchors | None":
        if not info.is_real or len(info.shape) != 3 or info.name in info.selected:
            return None
        anchors_last = info.shape[2] > info.shape[1]
        head = cls(info.name, anchors_last, max(min(info.shape[1:]) - (4 if anchors_last else 5), 1))
        if min(info.shape[1:]) < 5 or max(info.shape[1:]) < _LEAST_ANCHORS or not info.is_fixed(2 - head.anchors_last):
            return None
        for table in map(head._table, info.arrays):
            scores = table[:, 4:]
            is_scored = scores.min() >= 0 and scores.max() <= LARGEST_FRACTION
            # Centres in pixels follow the grid.
            if not is_scored or not nearly_all(table[:, 2:4] >= 0) or table[:, :2].max() <= 2 * LARGEST_FRACTION:
                return None
        background = np.mean([head._chances(head._table(array)).max(1).mean() for array in info.arrays])
        return head if background < _MOST_MEAN_SCORE else None

    def read(self, outputs: Outputs, *, every_class: bool = False) -> Rows | None:
        """Ultralytics predicts with each anchor's best class, and validates with `every_class` that has a score."""
        array = real(outputs[self.output])
        if array.ndim != 3 or array.shape[2 - self.anchors_last] < 5:
            return None
        table = self._table(array)
        chances = self._chances(table)
        best = np.arange(len(table)), chances.argmax(1)
        anchors, classes = np.nonzero(chances > _LEAST_SCORE) if every_class else best
        rows = Rows.of_boxes(corners(table[anchors, :4]), chances[anchors, classes], classes)
        return suppressed(rows.take(rows.best(_MOST_CANDIDATES, _LEAST_SCORE)), _OVERLAP, _MOST_BOXES)

    def _table(self, array: Array) -> Array:
        turned = array.transpose(0, 2, 1) if self.anchors_last else array
        return turned.reshape(-1, turned.shape[2])

    def _chances(self, table: Array) -> Array:
        """With the anchors first, the fifth column is the chance that there is an object at all."""
        return table[:, 4:] if self.anchors_last or table.shape[1] == 5 else table[:, 5:] * table[:, 4:5]
