"""Rows that the model picks as it runs, such as boxes after suppression. Their number and order may change."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from calib.data.dataset import Objects, Picture
from calib.data.signature import is_from_ultralytics
from calib.errors import InputError
from calib.objective.check import Limit, count_limit
from calib.objective.detections.drawing import box_example
from calib.objective.detections.picked import PickedRows, is_count, row_axes
from calib.objective.detections.precision import AveragePrecision
from calib.objective.detections.rows import Indices, Rows, match
from calib.objective.detections.ultralytics_precision import UltralyticsPrecision
from calib.objective.expected import Array, Expected, Outputs
from calib.objective.intervals import AMPLITUDE, KEPT, SHARE, estimate, exact, jackknife
from calib.objective.output_info import OutputInfo, class_names
from calib.objective.results import POINTS_LOST, SKILL, Example, TaskFigure
from calib.objective.tasks.task import Readings, SampleReading, Task

FOUND, NEW, SHIFT, OVERLAP = "Detections kept", "New detections", "Score shift", "Box overlap"
OTHERS, WEAKEST = "Other columns' error", "Weakest class kept"
# Each of these counts as much as noise at 20 dB: five rows in a hundred without a partner, or an overlap of 93%.
_NOISE_PER_UNMATCHED, _NOISE_PER_OVERLAP = 0.2, 2.0
# A row with more columns is a vector of features or logits.
_WIDEST = 64
# A graph that drops rows by their score does so at this or under.
_HIGHEST_CUT_OFF = 0.5
# Boxes that are given as shares of the picture may reach past its edge, but not this far.
_LARGEST_SHARE = 3.0
# Ultralytics' own limit for a picture.
_MOST_KEPT = 300
_EXAMPLES = 4
# A class is judged apart if this many pictures have it. Fewer could lose it by chance.
_LEAST_PICTURES = 4


@dataclass(frozen=True, eq=False)
class Shown:
    """Both models' boxes, in the pixels of the picture's file."""

    name: str
    path: Path
    wanted: Rows
    got: Rows
    truth: Objects | None
    scored: tuple[Rows, ...]
    """Each model's rows as they are scored against the truth."""


@dataclass(frozen=True, eq=False)
class Note:
    """For a sample that was read from a picture."""

    change: float
    shown: Shown


class Boxes(Task):
    name = "boxes"
    has_score = True
    _classes: float = math.inf
    limits = (
        # Those whose score lies near the confidence come and go in any model: up to one in ten, each way.
        count_limit("detections kept", FOUND, 80.0),
        count_limit("new detections", NEW, 20.0),
        # An object that is gone has lost its whole score. Rounding to 8 bits moves scores by a third of this.
        Limit("score shift", SHIFT, 12.0),
        # Good boxes lack about 20% of overlap with the truth. Another 8% at random costs two points of mAP50-95.
        count_limit("box overlap", OVERLAP, 92.0),
        # No mean over all classes shows that a rare one is gone.
        Limit("weakest class", WEAKEST, 50.0),
        # Such as keypoints, against their spread, as in a regression.
        Limit("other columns", OTHERS, 14.1),
    )

    def __init__(self, info: OutputInfo, reason: str) -> None:
        super().__init__(info, reason)
        self._set_up(info)
        found = [rows for one in info.expected if (rows := self.read(one.outputs))]
        scores = np.concatenate([rows.scores for rows in found])
        self._confidence = info.options.confidence
        # Rows count for less the closer they are to being dropped.
        self._cut_off = max(self._confidence, min(float(scores[scores > 0].min(initial=1)), _HIGHEST_CUT_OFF))
        self._in_pixels = any(rows.boxes is not None and rows.boxes.max(initial=0) > _LARGEST_SHARE for rows in found)
        self._has_classes = len(np.unique(np.concatenate([rows.class_indices for rows in found]))) > 1
        shown = np.concatenate([rows.class_indices[rows.scores >= self._confidence] for rows in found])
        self._kinds = np.unique(shown).tolist() if self._has_classes else []
        self._is_ultralytics = is_from_ultralytics(info.metadata)
        self._names = class_names(info.config, info.metadata)

    def _set_up(self, info: OutputInfo) -> None:
        self._picked = PickedRows(info)
        self.outputs = tuple(dict.fromkeys(self._picked.outputs))

    @property
    def by_value(self) -> Sequence[str]:
        return self._picked.carried

    def read(self, outputs: Outputs) -> Rows | None:
        return self._picked.read(outputs)

    def validated(self, outputs: Outputs) -> Rows | None:
        """The rows that the model's own library would score against labels."""
        return self.read(outputs)

    @staticmethod
    def fits(info: OutputInfo) -> bool:
        arrays = [one.outputs[info.name] for one in info.expected]
        if not all(isinstance(array, np.ndarray) and array.dtype.kind in "fiu" and array.ndim for array in arrays):
            return False
        return len({array.shape[row_axes(array.ndim) :] for array in arrays}) == 1

    @staticmethod
    def recognize(info: OutputInfo) -> str | None:
        choosers = info.selected.get(info.name, frozenset())
        if not choosers or is_count(info, info.name):
            return None
        if "NonMaxSuppression" in choosers:
            return "NonMaxSuppression picks its rows"
        feeds = {tuple(array.shape for array in one.sample.feed.values()) for one in info.expected}
        if len({one.outputs[info.name].shape for one in info.expected}) > len(feeds):
            return "the number of its rows depends on what the model finds"
        picked = PickedRows(info)
        is_detector = picked.box and picked.scores and (4 in picked.widths or picked.widths[0] <= _WIDEST)
        is_detector = (
            is_detector
            and info.op != "TopK"
            and any(
                np.ndim(info.expected[0].outputs[name]) == 3 or len(info.expected[0].outputs[name]) > 1
                for name in picked.row_outputs
            )
        )
        return f"{min(choosers)} picks its rows, which hold boxes and scores" if is_detector else None

    def signals(self, expected: Expected) -> Sequence[float]:
        rows = self.read(expected.outputs)
        return [float(self._weights(rows).sum()) if rows else 0.0] * 3

    def errors(self, expected: Expected, got: Outputs) -> Sequence[float]:
        pairing = self._pairing(expected, got)
        return self._errors(got, *pairing) if pairing else [np.nan] * 3

    def observe(self, expected: Expected, got: Outputs) -> SampleReading:
        if (pairing := self._pairing(expected, got)) is None:
            return SampleReading(self.signals(expected), [np.nan] * 3, [np.nan] * (9 + 2 * len(self._kinds)), None)
        wanted, actual, ours, theirs, alike = pairing
        shown = self._shown(expected, got, wanted, actual)
        damage = self._unmatched(wanted, actual, ours, theirs) + self._weights(wanted)[ours] @ (1 - alike)
        note = None if shown is None else Note(damage, shown)
        return SampleReading(self.signals(expected), self._errors(got, *pairing), self._tallies(*pairing), note)

    def _pairing(self, expected: Expected, got: Outputs) -> tuple[Rows, Rows, Indices, Indices, Array] | None:
        """Both models' rows, the places of the partners in each, and how alike those are."""
        wanted, actual = self.read(expected.outputs), self.read(got)
        return None if wanted is None or actual is None else (wanted, actual, *self._match(wanted, actual))

    def _errors(
        self, got: Outputs, wanted: Rows, actual: Rows, ours: Indices, theirs: Indices, alike: Array
    ) -> list[float]:
        """In the partners' scores and values, in their boxes, and in the rows without one."""
        if not all(np.isfinite(got[name]).all() for name in self.outputs):
            return [np.nan] * 3
        noises = np.square(wanted.scores[ours] - actual.scores[theirs])
        noises += np.square(wanted.values[ours] - actual.values[theirs]).sum(1) / max(wanted.values.shape[1], 1)
        apart = (wanted.boxes is not None) * _NOISE_PER_OVERLAP * np.square(1 - alike)
        # However poor a partner is, it is no worse than none.
        paired = np.minimum([noises, apart], _NOISE_PER_UNMATCHED) @ self._weights(wanted)[ours]
        return [*paired.tolist(), _NOISE_PER_UNMATCHED * self._unmatched(wanted, actual, ours, theirs) / 2]

    def _tallies(self, wanted: Rows, actual: Rows, ours: Indices, theirs: Indices, alike: Array) -> list[float]:
        """For each figure, its loss and its size, from the float model's detections at the confidence."""
        shown, now_shown = (rows.scores >= self._confidence for rows in (wanted, actual))
        kept, pairs = np.count_nonzero(shown[ours] & now_shown[theirs]), shown[ours]
        # A crowded picture counts no more than one with a single sure object.
        weights = self._weights(wanted) / max(self._weights(wanted).sum(), 1)
        shifts = [self._shift(wanted, actual, row) for row in np.flatnonzero(weights).tolist()]
        errors = np.square(wanted.values[ours] - actual.values[theirs])[pairs]
        return [
            *(shown.sum() - kept, now_shown.sum() - kept, shown.sum()),
            *(float(weights[weights > 0] @ shifts), weights.sum()),
            *(weights[ours] @ (1 - alike), weights[ours].sum() * (wanted.boxes is not None)),
            *(errors.sum(), errors.size),
            *np.ravel([(self._lost(kind, wanted, ours[now_shown[theirs]])) for kind in self._kinds]),
        ]

    def figures(self, readings: Readings) -> list[TaskFigure]:
        lost, new, found, shifts, scores, lacking, paired, errors, values, *by_class = readings.tallies.T
        figures = [
            estimate(FOUND, KEPT, lost, found, unseen=1, most=1),
            estimate(NEW, SHARE, new, found, unseen=1),
            estimate(SHIFT, SHARE, shifts, scores, most=1),
            *([estimate(OVERLAP, KEPT, lacking, paired, most=1)] if paired.any() else []),
            *([estimate(OTHERS, AMPLITUDE, errors, values)] if values.any() else []),
        ]
        classes = zip(by_class[::2], by_class[1::2], strict=True)
        if kept := [100 - 100 * gone.sum() / had.sum() for gone, had in classes if had.sum() >= _LEAST_PICTURES]:
            figures.append(exact(WEAKEST, KEPT, float(min(kept)), int(np.count_nonzero(found))))
        labelled = [one.shown for one in readings.notes if one.shown.truth is not None]
        *precisions, skill = _precisions(labelled, self._is_ultralytics) if labelled else [None]
        return [one for one in (*precisions, *figures, skill) if one]

    def examples(self, readings: Readings) -> list[Example]:
        notes = sorted(readings.notes, key=lambda one: -one.change)
        examples = []
        for shown in [one.shown for one in notes[:_EXAMPLES] if one.change]:
            before, after = (rows.take(rows.scores >= self._confidence) for rows in (shown.wanted, shown.got))
            examples.append(box_example(shown.name, shown.path, before, after, self._names))
        return examples

    def aligned(self, wanted: Outputs, got: Outputs) -> tuple[Outputs, Outputs]:
        """Only the rows that have a partner. A NaN is left where it is, to be found."""
        names, ours, theirs = self._picked.row_outputs, self.read(wanted), self.read(got)
        if ours is None or theirs is None or not all(np.isfinite(got[name]).all() for name in names):
            return wanted, got
        before, after = (
            {**outputs, **{name: self._picked.by_row(outputs[name])[rows] for name in names}}
            for outputs, rows in zip((wanted, got), self._match(ours, theirs), strict=False)
        )
        return before, after

    def _shown(self, expected: Expected, outputs: Outputs, wanted: Rows, got: Rows) -> Shown | None:
        sample = expected.sample
        truth = sample.label if isinstance(sample.label, Objects) else None
        if truth is not None and truth.classes.max(initial=0) >= self._classes:
            cause = f"it names class {truth.classes.max()}, but the model has only {self._classes} classes"
            raise InputError(truth.file, cause, "Number the classes as the model does, from 0.")
        if sample.picture is None or wanted.boxes is None:
            return None
        before, after = self._in_file(wanted, sample.picture), self._in_file(got, sample.picture)
        scored = before, after
        if truth is not None and self._is_ultralytics:
            sides = self.validated(expected.outputs) or wanted, self.validated(outputs) or got
            scored = (
                self._in_file(sides[0], sample.picture, cut=False),
                self._in_file(sides[1], sample.picture, cut=False),
            )
        return Shown(sample.name, sample.picture.path, before, after, truth, scored)

    def _in_file(self, rows: Rows, picture: Picture, *, cut: bool = True) -> Rows:
        """Back through the resize. A box in pixels may reach into the padding, where only Ultralytics leaves it."""
        rows = rows.take(rows.best(_MOST_KEPT))
        assert rows.boxes is not None
        boxes = np.nan_to_num(rows.boxes) * (1 if self._in_pixels else picture.fed * 2)
        boxes = (boxes - picture.offset * 2) / (picture.scale * 2)
        return replace(rows, boxes=np.clip(boxes, 0, picture.size * 2) if self._in_pixels and cut else boxes)

    def _match(self, wanted: Rows, got: Rows) -> tuple[Indices, Indices, Array]:
        # A row far under the cut-off could only be the partner of one that has leapt over it.
        return match(wanted, got, self._cut_off / 5)

    def _lost(self, kind: int, wanted: Rows, kept: Indices) -> tuple[bool, bool]:
        """Whether the picture has lost its last detection of a class, and whether the float model was sure of one."""
        is_sure = bool(((wanted.class_indices == kind) & (wanted.scores >= (1 + self._confidence) / 2)).any())
        return is_sure and kind not in wanted.class_indices[kept], is_sure

    def _shift(self, wanted: Rows, got: Rows, row: int) -> float:
        """As a share of it, the change in the best score for one object. Which box has that score does not matter."""
        before, after = (rows.best_score_for(wanted, row) for rows in (wanted, got))
        return min(abs(after - before) / before, 1)

    def _weights(self, rows: Rows) -> Array:
        """mAP is a mean over classes, so a shelf of thirty books counts no more than one dog."""
        weights = np.clip((rows.scores - self._cut_off) / (1 - self._cut_off), 0, 1)
        if not self._has_classes:
            return np.asarray(weights)
        classes = np.unique(rows.class_indices, return_inverse=True)[1]
        return np.asarray(weights / np.maximum(np.bincount(classes, weights), 1)[classes])

    def _unmatched(self, wanted: Rows, got: Rows, ours: Indices, theirs: Indices) -> float:
        """A partner that has lost its score is as good as none, and so is one that has gained it."""
        before, after = self._weights(wanted), self._weights(got)
        faded = np.abs(before[ours] - after[theirs]) * (np.minimum(before[ours], after[theirs]) == 0)
        return float(np.delete(before, ours).sum() + np.delete(after, theirs).sum() + faded.sum())


def _precisions(pictures: Sequence[Shown], is_ultralytics: bool) -> list[TaskFigure]:
    truths, every = [one.truth for one in pictures if one.truth is not None], np.arange(len(pictures))
    judge = UltralyticsPrecision if is_ultralytics else AveragePrecision
    before, after = (judge(truths, [one.scored[side] for one in pictures]) for side in (0, 1))
    scores = zip(("mAP50-95", "mAP50"), after.of(every), before.of(every), strict=True)
    figures = [TaskFigure(name, now, "", old, worse="lower") for name, now, old in scores if math.isfinite(now)]
    lost = jackknife(POINTS_LOST, len(pictures), lambda some: before.of(some)[0] - after.of(some)[0])
    # A guess finds no box, so the float model's own mAP50 is its distance from chance.
    found = float(np.nan_to_num(before.of(every)[1]))
    return [*figures, lost, exact(SKILL, KEPT, found, len(pictures))]
