"""Reading rows that the graph itself has picked, from outputs whose columns nothing names."""

from collections.abc import Sequence

import numpy as np

from calib.objective.detections.rows import Rows, corners
from calib.objective.expected import Array, Outputs, real
from calib.objective.output_info import LARGEST_FRACTION, OutputInfo

_BOX = 4
# A share of the picture: three pixels in 640.
_LEAST_SIDE = 0.005
# LVIS has 1,203. A larger number is an anchor's, which may change while the object stays.
_MOST_CLASSES = 2048
# A head with unbounded distances turns a few of its background boxes inside out, or puts them past the picture.
_STRAY_SHARE = 0.05


class PickedRows:
    def __init__(self, info: OutputInfo) -> None:
        self._depth, self._tabled, self.carried = _layout(info)
        self.row_outputs = [*self._tabled, *self.carried]
        self.outputs = (*self.row_outputs, *(name for name in info.selected if is_count(info, name)))
        first = info.expected[0].outputs
        self.widths = [int(np.prod(real(first[name]).shape[self._depth :])) for name in self._tabled]
        table = np.concatenate([self._table(one.outputs) for one in info.expected])
        self._find_columns(table[(table > 0).any(1)])

    def _find_columns(self, table: Array) -> None:
        """From rows that are not padding."""
        starts = np.cumsum([0, *self.widths[:-1]]).tolist()
        whole = (table == np.rint(table)).all(0)
        fraction = ((table >= 0) & (table <= LARGEST_FRACTION)).all(0) & ~whole
        apart = [start for start, width in zip(starts, self.widths, strict=True) if width == _BOX]
        # Alone in its output, or else first, unless the number of the picture is before it.
        first = apart[0] if apart else int(table.shape[1] > _BOX + 2 and whole[0] and not whole[1])
        self.box = list(range(first, first + _BOX)) if apart or self.widths[0] > _BOX else []
        self._by_corners = bool(self.box) and nearly_all(table[:, self.box[2:]] >= table[:, self.box[:2]])
        if self.box and len(table) and not _are_boxes(self._boxes(table)):
            self.box, apart = [], []
        others = [column for column in range(table.shape[1]) if column not in self.box]
        single = [start for start, width in zip(starts, self.widths, strict=True) if width == 1 and fraction[start]]
        scores = single[:1] or [column for column in others if fraction[column]][: 1 if len(starts) == 1 else None]
        logits = [column for column in others if not whole[column]] if apart and not scores else []
        self.scores, self._are_logits = scores or logits, bool(logits)
        classes = [column for column in others if whole[column] and table[:, column].max(initial=0) < _MOST_CLASSES]
        self._classes = sorted(classes, key=lambda column: column < first)[:1] if self.box else []
        self._values = [column for column in others if not self.box or not (whole[column] or column in self.scores)]
        self._spread = np.where(table.std(0) > 0, table.std(0), 1) if len(table) else np.ones(table.shape[1])

    def read(self, outputs: Outputs) -> Rows | None:
        """None if the outputs are not laid out as the float model's are."""
        arrays = [real(outputs[name]) for name in self._tabled]
        if [int(np.prod(array.shape[self._depth :])) for array in arrays] != self.widths:
            return None
        table = self._table(outputs)
        scores = table[:, self.scores].max(1) if self.scores else (table != 0).any(1).astype(np.float64)
        boxes = self._boxes(table) if self.box else None
        values = (table / self._spread)[:, self._values]
        has_class_scores = boxes is not None and len(self.scores) > 1 and not self._classes
        classes = table[:, self.scores].argmax(1)[:, None] if has_class_scores else table[:, self._classes]
        return Rows(sigmoid(scores) if self._are_logits else scores, classes, boxes, values)

    def by_row(self, array: Array) -> Array:
        return array.reshape(int(np.prod(array.shape[: self._depth])), *array.shape[self._depth :])

    def _boxes(self, table: Array) -> Array:
        return table[:, self.box] if self._by_corners else corners(table[:, self.box])

    def _table(self, outputs: Outputs) -> Array:
        """The columns of all outputs side by side."""
        arrays = [self.by_row(real(outputs[name])) for name in self._tabled]
        return np.hstack([a.reshape(len(a), width) for a, width in zip(arrays, self.widths, strict=True)], dtype=float)


def _are_boxes(boxes: Array) -> bool:
    """Four other columns, read as boxes, have sides that are negative, or mere dots in the picture."""
    sides = boxes[:, 2:] - boxes[:, :2]
    return nearly_all(sides >= 0) and bool((np.median(sides, axis=0) > _LEAST_SIDE * np.ptp(boxes)).all())


def nearly_all(holds: Array) -> bool:
    return bool(np.count_nonzero(~holds) <= _STRAY_SHARE * holds.size)


def sigmoid(logits: Array) -> Array:
    return np.asarray((1 + np.tanh(logits / 2)) / 2)


def is_count(info: OutputInfo, name: str) -> bool:
    """Whether an output is the number of rows that are not padding."""
    arrays = [np.asarray(one.outputs[name]) for one in info.expected]
    if len(info.selected) < 2 or any(array.dtype.kind not in "iu" or array.size != 1 for array in arrays):
        return False
    return any(np.size(one.outputs[other]) > _BOX for one in info.expected for other in info.selected)


def _shapes(info: OutputInfo, name: str) -> list[tuple[int, ...]]:
    return [value.shape if isinstance(value := one.outputs[name], np.ndarray) else () for one in info.expected]


def _layout(info: OutputInfo) -> tuple[int, list[str], Sequence[str]]:
    """How many axes count the rows; the outputs that are their columns; and those, such as masks, that go along."""
    first = info.expected[0].outputs
    arrays = [name for name in dict.fromkeys([*info.selected, info.name]) if all(_shapes(info, name))]
    names = [n for n in arrays if n == info.name or (first[n].dtype.kind in "fiu" and not is_count(info, n))]
    lead = next((name for name in names if first[name].ndim > 1 and first[name].shape[-1] == _BOX), info.name)
    for main in (lead, info.name):
        depth = row_axes(first[main].ndim)
        rows = [shape[:depth] for shape in _shapes(info, main)]
        members = [name for name in names if [shape[:depth] for shape in _shapes(info, name)] == rows]
        if info.name in members:
            break
    even = [name for name in members if len({shape[depth:] for shape in _shapes(info, name)}) == 1]
    tabled = [name for name in even if first[name].ndim <= depth + 1] or [info.name]
    return depth, tabled, [name for name in members if name not in tabled]


def row_axes(rank: int) -> int:
    """Three axes are a batch, rows and columns."""
    return 2 if rank == 3 else 1
