"""One number for how far a candidate's outputs are from the float model's: noise over signal, at its worst.

It must suit logits, probabilities, embeddings, masks and regressions without knowing which it has. So an output is
looked at in each way that can hide an error from the others: as it is, without the offset that a softmax ignores,
and with its small values apart from large ones in other units.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.numerics.schemes import MASK_MAGNITUDE
from calib.objective.difference import LARGEST_FRACTION
from calib.runtime.values import as_array

Outputs = Mapping[str, Any]
Array = NDArray[np.float32]

BROKEN = 1e3
"""The noise of an output with a new NaN, or another shape."""
_LEAST_ROW = 16
_UNIT_GAP = 20
_LEAST_SHARE_OF_SLICES = 0.1
# Large slices that are often as quiet as the small ones are one quantity with them, as a mask and its margin are.
_MOST_BACKGROUND = 0.25
# One changed answer in a hundred counts as much as noise at 30 dB.
_NOISE_PER_DISAGREEMENT = 0.1


class NoiseMeter:
    def __init__(self, expected: Sequence[Outputs], ignored: frozenset[str] = frozenset()) -> None:
        names = [name for name in expected[0] if name not in ignored]
        meters = {name: _OutputMeter([as_array(outputs[name])[0] for outputs in expected]) for name in names}
        # Labels and counts follow from the real values beside them, which change more smoothly.
        self._meters = {name: meter for name, meter in meters.items() if meter.is_real} or meters

    def noise(self, actual: Sequence[Outputs]) -> float:
        """For the first of the expected samples, or for all."""
        return sum(
            meter.noise([as_array(outputs[name])[0] for outputs in actual]) for name, meter in self._meters.items()
        ) / len(self._meters)

    def worst(self, actual: Sequence[Outputs]) -> float:
        return max(
            meter.noise([as_array(outputs[name])[0] for outputs in actual]) for name, meter in self._meters.items()
        )


class _OutputMeter:
    def __init__(self, expected: list[NDArray[Any]]) -> None:
        self._expected = expected
        self.is_real = expected[0].dtype.kind == "f"
        if not self.is_real:
            return
        self._finite = [_finite(array) for array in expected]
        self._small = _small_slices(self._finite)
        self._signals = np.mean([list(self._energies(array)) for array in self._finite], axis=0)
        sizes, totals = sum(array.size for array in self._finite), sum(array.sum(dtype=float) for array in self._finite)
        # Where there are no rows to centre, a constant level is taken out over all samples.
        if sizes >= _LEAST_ROW and not self._signals[1]:
            self._signals[0] = max(self._signals[0] - totals**2 / sizes / len(expected), self._signals[0] / 1e3)

    def noise(self, actual: list[NDArray[Any]]) -> float:
        pairs = [(index, got) for index, got in enumerate(actual) if got.shape == self._expected[index].shape]
        # Detections and the like may come and go at a threshold.
        reshaped = _NOISE_PER_DISAGREEMENT * (1 - len(pairs) / len(actual))
        if not pairs:
            return BROKEN
        if not self.is_real:
            changed = sum(np.count_nonzero(got != self._expected[index]) for index, got in pairs)
            return reshaped + _NOISE_PER_DISAGREEMENT * changed / max(1, sum(got.size for _, got in pairs))
        errors = np.mean([list(self._energies(self._error(index, got))) for index, got in pairs], axis=0)
        if not np.isfinite(errors).all():
            return BROKEN
        ratios = [error / signal for error, signal in zip(errors, self._signals, strict=True) if signal > 0]
        return reshaped + min(BROKEN, float(max(ratios, default=errors[0])))

    def _error(self, index: int, got: NDArray[Any]) -> Array:
        finite, expected = self._finite[index], self._expected[index]
        with np.errstate(all="ignore"):
            error: Array = got.astype(np.float32, copy=False) - finite
        return error if finite is expected else np.where(finite == expected, error, np.float32(0))

    def _energies(self, array: Array) -> Iterator[float]:
        total = _energy(array)
        yield total
        is_row = array.ndim > 1 and array.shape[-1] >= _LEAST_ROW
        with np.errstate(all="ignore"):
            yield _energy(array - array.mean(-1, keepdims=True)) if is_row and array.size else 0.0
        for axis, chosen in self._small:
            yield _energy(np.compress(chosen, array, axis))


def _energy(array: Array) -> float:
    flat = array.ravel()
    return float(np.einsum("i,i", flat, flat, dtype=np.float64))


def _finite(array: NDArray[Any]) -> Array:
    """The same object where nothing had to be changed. Masks count as zero."""
    plain = np.abs(array.astype(np.float32, copy=False)) < MASK_MAGNITUDE
    return array if array.dtype == np.float32 and plain.all() else np.where(plain, array, 0).astype(np.float32)


def _small_slices(arrays: list[Array]) -> list[tuple[int, NDArray[np.bool_]]]:
    """For each axis with a wide gap between the sizes of its slices, the ones under the gap."""
    rank, found = arrays[0].ndim, []
    largest = max(np.abs(array).max(initial=0) for array in arrays)
    if any(array.ndim != rank for array in arrays) or largest <= LARGEST_FRACTION:
        return []
    for axis in range(1, rank):
        if len({array.shape[axis] for array in arrays}) > 1:
            continue
        others = tuple(other for other in range(rank) if other != axis)
        peaks = np.max([np.abs(array).max(others, initial=0) for array in arrays], axis=0)
        ordered = np.sort(peaks[peaks > 0])
        gaps = np.flatnonzero(ordered[1:] >= _UNIT_GAP * ordered[:-1])
        if gaps.size and gaps[-1] + 1 >= _LEAST_SHARE_OF_SLICES * len(ordered):
            level = ordered[gaps[-1]]
            if _share_under(level, arrays, axis, peaks > level) <= _MOST_BACKGROUND:
                found.append((axis, peaks <= level))
    return found


def _share_under(level: float, arrays: list[Array], axis: int, slices: NDArray[np.bool_]) -> float:
    """How much of these slices is as quiet as the level. Lines of nothing but zeros are padding, and left out."""
    quiet = held = 0
    for array in arrays:
        lines = np.moveaxis(array, axis, -1)
        sizes = np.abs(lines[lines.any(-1)][:, slices])
        quiet, held = quiet + int(np.count_nonzero(sizes <= level)), held + sizes.size
    return quiet / held
