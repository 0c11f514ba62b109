"""The part of an output that is news: what is left without the level that all samples share, or the input."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from calib.objective.expected import Array, Expected, energy, plain, real
from calib.objective.output_info import OutputInfo

# Samples that differ by less than this many roundings of their type are the same sample.
_ROUNDINGS = 8
# An input that explains less of the variation than this is one cause among others, and no shortcut.
_LEAST_EXPLAINED = 0.5
# With one sample, its rows stand in for samples if it has this many.
_LEAST_ROWS = 8
_LEAST_SIDE = 8
# In energy, against the median sample. One that is this loud would set the level of all others.
_FAR_LOUDER = 100.0
# No sample counts for more than this many ordinary ones, unless they are 80 dB under it, and so only rounding.
_MOST_WEIGHT, _LEAST_SHARE = 10.0, 1e-8


@dataclass(frozen=True, eq=False)
class Level:
    """The mean over samples, and over each axis whose length varies."""

    mean: Array
    gain: float = 1.0
    """Bessel's correction: samples lie closer to their own mean than to the true one."""

    @classmethod
    def of(cls, arrays: Sequence[Array]) -> "Level":
        """Zero where the samples show no variation, so that the output is then judged as it is."""
        none = cls(np.zeros(()))
        if len({array.ndim for array in arrays}) != 1:
            return none
        axes = tuple(axis for axis in range(arrays[0].ndim) if len({array.shape[axis] for array in arrays}) > 1)
        powers = np.array([_power(array) for array in arrays])
        most = _FAR_LOUDER * np.median(powers) or np.inf
        arrays = [array for array, power in zip(arrays, powers, strict=True) if not power > most]
        count = len(arrays)
        if count == 1:
            axes, count = (0,), len(arrays[0]) if arrays[0].ndim > 1 and len(arrays[0]) >= _LEAST_ROWS else 1
        if count == 1:
            return none
        mean = sum(array.mean(axes, np.float64, keepdims=True) for array in arrays) / len(arrays)
        level = cls(np.asarray(mean, arrays[0].dtype), (count / (count - 1)) ** 0.5)
        return level if any(_exceeds_rounding(level.removed(array), array) for array in arrays) else none

    def removed(self, array: Array) -> Array:
        if array.ndim != self.mean.ndim:
            return array
        other = tuple(axis for axis, size in enumerate(self.mean.shape) if size not in (1, array.shape[axis]))
        return np.asarray((array - (self.mean.mean(other, keepdims=True) if other else self.mean)) * self.gain)


@dataclass(frozen=True)
class Loudness:
    """Scales loud samples down, so that a storm neither hides the calm days nor is lost among them."""

    most: float

    @classmethod
    def of(cls, signals: Sequence[Array]) -> "Loudness":
        powers = [_power(signal) for signal in signals] or [0.0]
        return cls(_MOST_WEIGHT * float(np.median(powers)) or np.inf)

    def weight(self, signal: Array) -> float:
        power = _power(signal)
        return max(self.most / power, _LEAST_SHARE) if power > self.most else 1.0


def _power(array: Array) -> float:
    return energy(array) / max(array.size, 1)


Source = Callable[[Expected, tuple[int, ...]], Array | None]
"""Gives what could stand in for an output of this shape with no model at all."""


@dataclass(frozen=True, eq=False)
class Shortcut:
    """Most of an output, had from the input for nothing. The model's work is the correction that it adds."""

    source: Source
    gain: float
    level: Level

    @classmethod
    def find(cls, info: OutputInfo, level: Level) -> "Shortcut | None":
        outputs = [one.numbers(info.name) for one in info.expected]
        best, least = None, (1 - _LEAST_EXPLAINED) * sum(energy(level.removed(array)) for array in outputs)
        for source in _sources(info):
            found = [source(one, array.shape) for one, array in zip(info.expected, outputs, strict=True)]
            pairs = [(y, x) for y, x in zip(outputs, found, strict=True) if x is not None and y.size]
            if len(pairs) < len(info.arrays) or not (gain := _gain(pairs, level)):
                continue
            corrections = [y - gain * x for y, x in pairs]
            shortcut = cls(source, gain, Level.of(corrections))
            left = [shortcut.level.removed(correction) for correction in corrections]
            if sum(map(energy, left)) < least and any(map(_exceeds_rounding, left, info.arrays)):
                best, least = shortcut, sum(map(energy, left))
        return best

    def correction(self, expected: Expected, output: Array) -> Array:
        passed = self.source(expected, output.shape)
        return self.level.removed(output if passed is None else output - self.gain * passed)


def _exceeds_rounding(part: Array, whole: Array) -> bool:
    return bool(energy(part) > energy(whole) * (_ROUNDINGS * float(np.finfo(whole.dtype).eps)) ** 2)


def _gain(pairs: Sequence[tuple[Array, Array]], level: Level) -> float:
    """By least squares. A few values would fit any input by chance."""
    own = Level.of([x for _, x in pairs])
    centred = [(level.removed(y).ravel(), own.removed(x).ravel()) for y, x in pairs]
    total = sum(energy(x) for _, x in centred)
    if not total or sum(x.size for _, x in centred) < 2 * _LEAST_ROWS:
        return 0.0
    return sum(float(np.einsum("i,i", y, x, dtype=np.float64)) for y, x in centred) / total


def _sources(info: OutputInfo) -> Iterator[Source]:
    first = info.expected[0]
    if info.name in first.bypass:
        yield partial(_bypass, info.name)
    yield from (partial(_input, name) for name, array in first.sample.feed.items() if array.dtype.kind in "fu")


def _bypass(name: str, expected: Expected, shape: tuple[int, ...]) -> Array | None:
    array = plain(real(expected.bypass[name])) if name in expected.bypass else None
    return array if array is not None and array.shape == shape else None


def _input(name: str, expected: Expected, shape: tuple[int, ...]) -> Array | None:
    """The input itself, or a picture resized to the output's size: a net may have learnt to pass it on."""
    array = plain(real(expected.sample.feed[name]))
    if [size for size in array.shape if size != 1] == [size for size in shape if size != 1]:
        return array.reshape(shape)
    axes = [axis for axis, size in enumerate(shape) if size != array.shape[axis]] if array.ndim == len(shape) else []
    if len(axes) != 2 or len(shape) < 3 or min(min(shape[axis], array.shape[axis]) for axis in axes) < _LEAST_SIDE:
        return None
    from PIL import Image  # slow to import, and few models get here

    planes, size = np.moveaxis(array, axes, (-2, -1)).astype(np.float32), (shape[axes[1]], shape[axes[0]])
    pictures = map(Image.fromarray, planes.reshape(-1, *planes.shape[-2:]))
    resized = np.array([np.asarray(picture.resize(size, Image.Resampling.BICUBIC)) for picture in pictures])
    return np.moveaxis(resized.reshape(*planes.shape[:-2], *size[::-1]), (-2, -1), axes)
