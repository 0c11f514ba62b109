"""Rows that the model picks as it runs, such as boxes after suppression. Their number and order may change."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from calib.objective.clues import LARGEST_FRACTION, Clues
from calib.objective.expected import Array, Expected, Outputs, energy, real
from calib.objective.results import TaskFigure
from calib.objective.tasks.task import Readings, Standard, Task, share_figure

MATCHED, OVERLAP = "Boxes matched", "Their overlap"
# PASCAL VOC's overlap for the same object, less a little for a neighbouring anchor that lies just at it.
_SAME_OBJECT = 0.45
# Without a box, rows are the same within this many standard deviations.
_SAME_ROW = 0.25
# Five rows in a hundred without a partner count as much as noise at 20 dB.
_NOISE_PER_UNMATCHED = 0.2
# A row with more columns is a vector of features or logits.
_WIDEST = 64
Indices = NDArray[np.intp]


@dataclass(frozen=True)
class _Columns:
    box: list[int]
    by_corners: bool
    scores: list[int]
    are_logits: bool
    classes: list[int]

    @classmethod
    def of(cls, table: Array, widths: Sequence[int]) -> "_Columns":
        """From rows that are not padding, and the width of each output among their columns."""
        starts = np.cumsum([0, *widths]).tolist()
        whole = (table == np.rint(table)).all(0)
        fraction = ((table >= 0) & (table <= LARGEST_FRACTION)).all(0) & ~whole
        apart = [start for start, width in zip(starts, widths, strict=False) if width == 4]
        # Alone in its output, or else first, unless the number of the picture is before it.
        first = apart[0] if apart else int(table.shape[1] > 6 and whole[0] and not whole[1])
        box = list(range(first, first + 4)) if apart or widths[0] > 4 else []
        others = [column for column in range(table.shape[1]) if column not in box]
        single = [start for start, width in zip(starts, widths, strict=False) if width == 1 and fraction[start]]
        scores = single[:1] or [column for column in others if fraction[column]][: 1 if len(widths) == 1 else None]
        logits = [column for column in others if not whole[column]] if apart and not scores else []
        by_corners = bool(box) and bool((table[:, box[2:]] >= table[:, box[:2]]).all())
        classes = [column for column in others if whole[column]][:2] if box else []
        return cls(box, by_corners, scores or logits, bool(logits), classes)


class Boxes(Task):
    name = "boxes"
    by_value = False
    standards = (
        # Of the boxes that come and go, about half are for the better, and most of the rest were doubtful.
        Standard("matched boxes", MATCHED, limit=90.0, healthy=95.0, broken=90.0),
        Standard("box overlap", OVERLAP, limit=85.0, healthy=92.0),
    )

    def __init__(self, clues: Clues, reason: str) -> None:
        super().__init__(clues, reason)
        self._depth, self._tabled, self._carried = _layout(clues)
        counts = [name for name in clues.selected if _is_count(clues, name)]
        self.outputs = tuple(dict.fromkeys([*self._tabled, *self._carried, *counts]))
        first = clues.expected[0].outputs
        self._widths = [int(np.prod(real(first[name]).shape[self._depth :])) for name in self._tabled]
        table = np.concatenate([self._table(one.outputs) for one in clues.expected])
        table = table[(table > 0).any(1)]
        self.columns = _Columns.of(table, self._widths)
        self._spread = np.where(table.std(0) > 0, table.std(0), 1) if len(table) else np.ones(table.shape[1])
        scores = self._scores(table)
        # Rows just over the model's own cut-off come and go in any model, so they count for little.
        self._cut_off = min(float(scores[scores > 0].min(initial=1)), 0.5) if self.columns.scores else 0.0

    @staticmethod
    def fits(clues: Clues) -> bool:
        arrays = [one.outputs[clues.name] for one in clues.expected]
        if not all(isinstance(array, np.ndarray) and array.dtype.kind in "fiu" and array.ndim for array in arrays):
            return False
        return len({array.shape[2 if array.ndim == 3 else 1 :] for array in arrays}) == 1

    @staticmethod
    def recognize(clues: Clues) -> str | None:
        choosers = clues.selected.get(clues.name, frozenset())
        if not choosers or _is_count(clues, clues.name):
            return None
        if "NonMaxSuppression" in choosers:
            return "NonMaxSuppression picks its rows"
        feeds = {tuple(array.shape for array in one.sample.feed.values()) for one in clues.expected}
        if len({one.outputs[clues.name].shape for one in clues.expected}) > len(feeds):
            return "the number of its rows depends on what the model finds"
        found = Boxes(clues, "")
        is_detector = found.columns.box and found.columns.scores and (4 in found._widths or found._widths[0] <= _WIDEST)
        return f"{min(choosers)} picks its rows, which hold boxes and scores" if is_detector else None

    def signals(self, expected: Expected) -> Sequence[float]:
        return [float(self._weights(self._table(expected.outputs)).sum())]

    def errors(self, expected: Expected, got: Outputs) -> Sequence[float]:
        wanted, actual = self._table(expected.outputs), self._table(got)
        if wanted.shape[1] != actual.shape[1]:
            return [np.nan]
        ours, theirs, _ = self._match(wanted, actual)
        weights = self._weights(wanted)
        gaps = np.delete((wanted[ours] - actual[theirs]) / self._spread, self.columns.classes, axis=1)
        noise = energy(gaps * np.sqrt(weights[ours, None])) / max(gaps.shape[1], 1)
        return [noise + _NOISE_PER_UNMATCHED * self._unmatched(wanted, actual, ours, theirs) / 2]

    def note(self, expected: Expected, got: Outputs) -> tuple[float, ...]:
        """By weight: the rows without a partner, all rows, the overlap that pairs lack, and all pairs."""
        wanted, actual = self._table(expected.outputs), self._table(got)
        ours, theirs, overlaps = self._match(wanted, actual)
        weights, total = self._weights(wanted)[ours], self._weights(wanted).sum() + self._weights(actual).sum()
        return self._unmatched(wanted, actual, ours, theirs), total, float(weights @ (1 - overlaps)), weights.sum()

    def figures(self, readings: Readings) -> list[TaskFigure]:
        unmatched, total, lacking, paired = np.array(readings.notes, np.float64).T
        figures = [share_figure(MATCHED, unmatched, total, rest=True)]
        has_pairs = self.columns.box and paired.any()
        return [*figures, share_figure(OVERLAP, lacking, paired, rest=True)] if has_pairs else figures

    def aligned(self, wanted: Outputs, got: Outputs) -> tuple[Outputs, Outputs]:
        """Only the rows that have a partner. A NaN is left where it is, to be found."""
        tables = self._table(wanted), self._table(got)
        if tables[0].shape[1] != tables[1].shape[1] or not np.isfinite(tables[1]).all():
            return wanted, got
        sides = []
        for outputs, rows in zip((wanted, got), self._match(*tables), strict=False):
            arrays = {name: outputs[name] for name in (*self._tabled, *self._carried)}
            flat = {
                name: a.reshape(np.prod(a.shape[: self._depth]), *a.shape[self._depth :]) for name, a in arrays.items()
            }
            sides.append({**outputs, **{name: array[rows] for name, array in flat.items()}})
        return sides[0], sides[1]

    def _table(self, outputs: Outputs) -> Array:
        """A row for each box, with the columns of all outputs side by side."""
        arrays = [real(outputs[name]) for name in self._tabled]
        shapes = [(int(np.prod(a.shape[: self._depth])), int(np.prod(a.shape[self._depth :]))) for a in arrays]
        return np.hstack([array.reshape(shape) for array, shape in zip(arrays, shapes, strict=True)], dtype=np.float64)

    def _scores(self, table: Array) -> Array:
        if not self.columns.scores:
            return np.asarray((table != 0).any(1), np.float64)
        best = table[:, self.columns.scores].max(1)
        return np.asarray((1 + np.tanh(best / 2)) / 2 if self.columns.are_logits else best)

    def _weights(self, table: Array) -> Array:
        return np.asarray(np.clip((self._scores(table) - self._cut_off) / (1 - self._cut_off), 0, 1))

    def _unmatched(self, wanted: Array, got: Array, ours: Indices, theirs: Indices) -> float:
        return float(np.delete(self._weights(wanted), ours).sum() + np.delete(self._weights(got), theirs).sum())

    def _match(self, wanted: Array, got: Array) -> tuple[Indices, Indices, Array]:
        """Surest first, each row takes the free one that is most like it, as in COCO's evaluation."""
        pairs: list[tuple[int, int, float]] = []
        if wanted.shape[1] == got.shape[1]:
            free, scores = self._scores(got) > 0, self._scores(wanted)
            for row in np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > 0)].tolist():
                likeness = np.where(free, np.nan_to_num(self._likeness(wanted[row], got)), 0)
                if likeness.max(initial=0) >= _SAME_OBJECT:
                    free[best := int(likeness.argmax())] = False
                    pairs.append((row, best, likeness[best]))
        ours, theirs, overlaps = np.array(pairs, np.float64).reshape(-1, 3).T
        return ours.astype(np.intp), theirs.astype(np.intp), overlaps

    def _likeness(self, row: Array, others: Array) -> Array:
        """From 0 to 1: for boxes of one class, their intersection over union."""
        columns = self.columns
        if not columns.box:
            distances = np.sqrt(np.mean(np.square((others - row) / self._spread), axis=1))
            return np.asarray(1 - (1 - _SAME_OBJECT) * distances / _SAME_ROW)
        boxes = np.vstack([row, others])[:, columns.box]
        low, high = boxes[:, :2], boxes[:, 2:]
        if not columns.by_corners:
            low, high = low - high / 2, low + high / 2
        shared = np.maximum(np.minimum(high[0], high[1:]) - np.maximum(low[0], low[1:]), 0).prod(1)
        areas = np.maximum(high - low, 0).prod(1)
        overlaps = np.where(
            (boxes[1:] == boxes[0]).all(1), 1, shared / np.maximum(areas[0] + areas[1:] - shared, 1e-30)
        )
        return np.asarray(overlaps * (others[:, columns.classes] == row[columns.classes]).all(1))


def _shapes(clues: Clues, name: str) -> list[tuple[int, ...]]:
    return [np.shape(value) if isinstance(value := one.outputs[name], np.ndarray) else () for one in clues.expected]


def _is_count(clues: Clues, name: str) -> bool:
    """Whether an output is the number of rows that are not padding."""
    arrays = [np.asarray(one.outputs[name]) for one in clues.expected]
    return all(array.dtype.kind in "iu" and array.size == 1 for array in arrays) and len(clues.selected) > 1


def _layout(clues: Clues) -> tuple[int, list[str], list[str]]:
    """How many axes count the rows; the outputs that are their columns; and those, such as masks, that go along."""
    first = clues.expected[0].outputs
    names = [name for name in dict.fromkeys([*clues.selected, clues.name]) if all(_shapes(clues, name))]
    names = [
        name for name in names if first[name].dtype.kind in "fiu" and (name == clues.name or not _is_count(clues, name))
    ]
    lead = next((name for name in names if first[name].ndim > 1 and first[name].shape[-1] == 4), clues.name)
    for main in (lead, clues.name):
        depth = 2 if first[main].ndim == 3 else 1
        rows = [shape[:depth] for shape in _shapes(clues, main)]
        members = [name for name in names if [shape[:depth] for shape in _shapes(clues, name)] == rows]
        if clues.name in members:
            break
    tabled = [name for name in members if first[name].ndim <= depth + 1] or [clues.name]
    tabled = [name for name in tabled if len({shape[depth:] for shape in _shapes(clues, name)}) == 1]
    return depth, tabled, [name for name in members if name not in tabled]
