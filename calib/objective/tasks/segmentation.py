"""A class for each pixel, or masks that each pixel is inside of or not. A small class counts as much as a large one."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from calib.objective.check import count_limit
from calib.objective.decisions import LOGITS, PROBABILITIES, Choice, Threshold, centred, softmax
from calib.objective.expected import Array, Expected, Outputs, energy, error_in, plain, real
from calib.objective.intervals import KEPT, SHARE, estimate, worst_of
from calib.objective.margins import MARGIN_LIMITS, Margins
from calib.objective.output_info import OutputInfo
from calib.objective.results import DEFAULT_DROP, TaskFigure
from calib.objective.tasks.classes import choice_on, sampled_rows
from calib.objective.tasks.image import LEAST_SIDE
from calib.objective.tasks.task import Readings, Task
from calib.objective.variation import Level

DROP = "Est. IoU drop"
_NAMES = "mask|seg|logit"
_MOST_CLASSES = 256
# In a map of regions, most pixels are of their neighbour's class. In a map of features, they are not.
_LEAST_COHERENCE = 0.85
# A trained net is sure of most pixels. Read as logits, the colours of a picture from 0 to 1 are not.
_LEAST_CONFIDENCE = 0.75
# Colours and features rise together, and classes at each other's cost, so that most of their variation is not shared.
_LEAST_RIVALRY = 0.6
# Logits do not reach as far as grey levels do.
_LARGEST_LOGIT = 100.0
# A class with fewer pixels in all samples is a speck, which comes and goes in any model.
_LEAST_PIXELS = 64
# In each sample, a class that is absent counts as this many pixels, so that a stray one is no disaster.
_SPECK = 4.0
_LISTED = 3
# Neighbouring pixels say much the same, so the mean margin is taken from every seventh.
_STRIDE = 7
_DECIDERS = ("ArgMax", "ArgMin", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
# A map of classes shows no confidence. Most changed pixels lie on a border, where the float model is hardly surer.
_REGRET_IN_A_MAP = 0.25


def _class_axis(info: OutputInfo) -> int | None:
    """None for a single mask."""
    shape, given = info.shape, info.options.argmax_axis
    if given != -1 and -len(shape) <= given < len(shape):
        return given
    if len(shape) < 4 or 1 in (shape[1], shape[-1]):
        return None
    fixed = [axis for axis in (1, -1) if info.is_fixed(axis)]
    # The sides of a map tend to be alike, and the odd one out holds the classes.
    return min(fixed, key=lambda axis: (shape[axis] == shape[2], shape[axis]), default=None)


def _choice(info: OutputInfo) -> Choice:
    axis = _class_axis(info)
    choice = None if axis is None else choice_on(info, axis)
    if choice is None or (choice.scores == LOGITS and info.is_fraction):
        return Threshold(-1 if axis is None else axis, scores=PROBABILITIES if info.is_fraction else LOGITS)
    return choice


class Segmentation(Task):
    name = "segmentation"
    limits = (count_limit("estimated IoU drop", DROP, DEFAULT_DROP), *MARGIN_LIMITS)
    choice: Choice

    def __init__(self, info: OutputInfo, reason: str) -> None:
        super().__init__(info, reason)
        self.is_smooth = info.is_real
        if info.is_real:
            self.choice, axis = _choice(info), _class_axis(info)
            self._classes = 1 if axis is None else info.shape[axis]
        else:
            self.choice, self._classes = Choice(-1, scores=PROBABILITIES), max(int(info.bounds[1]) + 1, 2)
        self._level = Level.of(info.arrays if self.choice.scores == LOGITS else [])
        rows = [self._rows(self._scores(one.outputs))[::_STRIDE] for one in info.expected]
        self._margins = Margins.of(self.choice, rows, has_background=True)

    @staticmethod
    def fits(info: OutputInfo) -> bool:
        return len(info.shape) >= 3 and (info.is_real or (info.bounds[0] >= 0 and info.bounds[1] < _MOST_CLASSES))

    @staticmethod
    def recognize(info: OutputInfo) -> str | None:
        if not info.is_real:
            is_map = sum(size >= LEAST_SIDE for size in info.shape[1:]) > 1 and info.op in _DECIDERS
            return f"{info.op} gives each pixel a class" if is_map else None
        shape, axis = info.shape, _class_axis(info)
        sides = [size for index, size in enumerate(shape) if index and (axis is None or index != axis % len(shape))]
        if sum(size >= LEAST_SIDE for size in sides) < 2 or (axis is not None and shape[axis] > _MOST_CLASSES):
            return None
        if axis is None and len(shape) > 3 and 1 not in (shape[1], shape[-1]):
            return None
        choice = _choice(info)
        if _coherence(info.arrays, choice) < _LEAST_COHERENCE or (len(shape) == 3 and not info.is_named("mask")):
            return None
        if info.is_named(_NAMES) or info.is_architecture("Segmentation"):
            return "it is a map of regions, and is named as one"
        if choice.scores == PROBABILITIES and not isinstance(choice, Threshold):
            return "each pixel's values add up to 1"
        rows = sampled_rows(info, choice)
        if choice.scores == PROBABILITIES:
            is_mask = rows.max(1).mean() > (1 + _LEAST_CONFIDENCE) / 2 and info.op == "Sigmoid"
            return "a Sigmoid makes it, and most pixels are near 0 or 1" if is_mask else None
        is_sure = softmax(rows).max(1).mean() >= _LEAST_CONFIDENCE and -_LARGEST_LOGIT < info.bounds[0] < -1
        varied = rows - rows.mean(0)
        are_rivals = isinstance(choice, Threshold) or energy(centred(varied)) > _LEAST_RIVALRY * energy(varied)
        is_sure = is_sure and info.bounds[1] < _LARGEST_LOGIT and (axis is not None or np.abs(rows).mean() > 1)
        return "it holds regions, in each of which one class wins" if is_sure and are_rivals else None

    def signals(self, expected: Expected) -> Sequence[float]:
        """The scores' variation, and for each class, the energy of its soft mask."""
        scores = plain(self._scores(expected.outputs))
        return [
            energy(self._level.removed(scores)),
            *(np.square(self._soft_masks(scores)).sum(0, np.float64) + _SPECK).tolist(),
        ]

    def errors(self, expected: Expected, got: Outputs) -> Sequence[float]:
        wanted, actual = self._scores(expected.outputs), self._scores(got)
        if wanted.shape != actual.shape:
            return [np.nan] * (1 + self._classes)
        gaps = np.square(self._soft_masks(wanted) - self._soft_masks(actual)).sum(0, np.float64)
        return [self._weight * error for error in (energy(error_in(wanted, actual)), *gaps.tolist())]

    def tallies(self, expected: Expected, got: Outputs) -> Sequence[float]:
        """After the margins', by class: the pixels that either model gives it, that only one does, and their regret."""
        wanted, actual = self._scores(expected.outputs), self._scores(got)
        if wanted.shape != actual.shape:
            return [*self._margins.tallies(None, None), *[np.nan] * (3 * self._classes)]
        rows, quantized_rows = self._rows(wanted), self._rows(actual)
        before, after = rows.argmax(1), quantized_rows.argmax(1)
        changed = before != after
        regrets = self._weight * self.choice.regrets(rows[changed], after[changed])
        if isinstance(self.choice, Threshold):
            mask = np.arange(len(rows)) % self._classes
            held, moved = mask[(before | after) > 0], mask[changed]
        else:
            held, moved = np.r_[before, after[changed]], np.r_[before[changed], after[changed]]
            regrets = np.r_[regrets, regrets]
        counted = (held, None), (moved, None), (moved, regrets)
        by_class = np.ravel([np.bincount(classes, weights, self._classes) for classes, weights in counted])
        return [*self._margins.tallies(rows, quantized_rows), *by_class.tolist()]

    def figures(self, readings: Readings) -> list[TaskFigure]:
        unions, moved, regrets = readings.tallies.T[-3 * self._classes :].reshape(3, self._classes, -1)
        present = np.flatnonzero(~(unions.sum(1) < _LEAST_PIXELS)).tolist() or [0]
        names = {index: f"IoU, class {index}" if self._classes > 1 else "IoU with float" for index in present}
        ious = [estimate(names[index], KEPT, moved[index], unions[index], unseen=1, most=1) for index in present]
        ious.sort(key=lambda iou: iou.value or 0)
        # A sample without a class shows that the quantized model does not invent it.
        drop = worst_of([estimate(DROP, SHARE, regrets[index], unions[index], most=1) for index in present])
        drop = replace(drop, samples=drop.samples and int(np.count_nonzero(unions.any(0))))
        shifts = self._margins.figures(readings.tallies)[:-1] if self.is_smooth else []
        return [*ious[:_LISTED], drop, *shifts, *ious[_LISTED:]]

    @property
    def _weight(self) -> float:
        return 1.0 if self.is_smooth else _REGRET_IN_A_MAP

    def _scores(self, outputs: Outputs) -> Array:
        array = real(outputs[self.output])
        return array if self.is_smooth else (array[..., None] == np.arange(self._classes)).astype(np.float32)

    def _rows(self, array: Array) -> Array:
        is_stack = isinstance(self.choice, Threshold) and self._classes > 1
        rows = self.choice.rows(np.moveaxis(array, self.choice.axis, -1) if is_stack else array)
        assert rows is not None
        return rows

    def _soft_masks(self, array: Array) -> Array:
        with np.errstate(all="ignore"):
            chances = self.choice.chances(self._rows(array))
        return chances[:, 1].reshape(-1, self._classes) if isinstance(self.choice, Threshold) else chances


def _coherence(arrays: Sequence[Array], choice: Choice) -> float:
    """The share of pixels that are of the same class as the next one along the longest side."""
    shares = []
    for array in arrays:
        if isinstance(choice, Threshold):
            classes = array > (0.5 if choice.scores == PROBABILITIES else 0)
        else:
            classes = array.argmax(choice.axis, keepdims=True)
        side = 2 if array.ndim > 3 and array.shape[2] > 1 else int(np.argmax(classes.shape))
        shares.append(np.mean(np.diff(classes, axis=side) == 0))
    return float(np.mean(shares))
