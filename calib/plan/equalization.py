"""Evening out a tensor's channels before they share one scale.

Between two convolutions this is known as channel equalization, and before a matrix product as SmoothQuant. Quiet
channels get finer steps, and the weights that read them get coarser ones. The strength is the one with the least
expected noise in those layers' results.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from calib.graph.layers import Layer
from calib.graph.rows import as_rows, by_column
from calib.numerics.formats import rounding_noise
from calib.numerics.schemes import Range, Scheme
from calib.numerics.weights import INT8
from calib.plan.model import GAIN_STEPS_PER_OCTAVE, Equalization

Vector = NDArray[np.float64]

# Never 1: what is left over is the headroom of a channel that the samples happened to leave quiet.
_STRENGTHS = (0.3, 0.5, 0.65, 0.8)
# A channel that the samples left almost silent is not boosted as if it always were.
_QUIETEST_SHARE_OF_MEDIAN = 0.25
# A channel that fires on rare inputs has not shown its peak yet. All get the room by which the halves of the samples
# disagree, at this quantile of the channels.
_STEADY_SHARE = 0.95
# Only the sum over a layer's output channels matters, and this many estimate it to about half a decibel.
_SAMPLED_ROWS = 64
# Where zero may stand in a range, as a share of its width.
_ZERO_POSITIONS = np.linspace(0.02, 0.98, 25)[:, None]


@dataclass(frozen=True, eq=False)
class NoiseModel:
    """The error that rounding adds to a layer's result, from a sample of its output channels."""

    layer: Layer
    weights: NDArray[np.float32]
    groups: NDArray[np.intp]

    @classmethod
    def of(cls, layer: Layer) -> "NoiseModel":
        weight, count = layer.weights[0], layer.output_channels
        chosen = np.arange(0, count, -(-count // (count if layer.groups > 1 else _SAMPLED_ROWS)))
        sampled = np.take(weight.array, chosen, axis=weight.axis)
        return cls(layer, np.abs(as_rows(layer, weight, sampled)), chosen // (count // layer.groups))

    def through(self, per_channel: Vector) -> float:
        """The energy in the result of independent inputs with these energies."""
        return float(np.sum(self._column_energies * by_column(self.layer, per_channel)))

    @cached_property
    def _column_energies(self) -> Vector:
        by_group = self.weights.reshape(self.layer.groups, -1, self.weights.shape[1])
        energies: Vector = np.square(by_group, dtype=np.float64).sum(1)
        return energies

    def of_weights(self, energies: Vector, gains: Vector, per_tensor: bool) -> float:
        steps = (self.weights * self._columns(gains)).max(1) / INT8.highest
        inputs = by_column(self.layer, energies / gains**2).sum(1)[self.groups]
        return float(np.sum(rounding_noise(steps.max() if per_tensor else steps) * inputs))

    def _columns(self, per_channel: Vector) -> Vector:
        columns = by_column(self.layer, per_channel)
        return columns if len(columns) == 1 else columns[self.groups]


def choose_equalization(
    lows: Vector,
    highs: Vector,
    variances: Vector,
    readers: Sequence[NoiseModel],
    scheme: Scheme,
    per_tensor: bool,
    least_db: float,
) -> Equalization | None:
    """None where no gains would save `least_db` of noise.

    `lows` and `highs` have a row for each half of the samples.
    """
    halves, lows, highs = highs - lows, lows.min(0), highs.max(0)
    widths = _widths(lows, highs, scheme)
    if not widths.any():
        return None
    halves = np.maximum(halves, _QUIETEST_SHARE_OF_MEDIAN * np.median((highs - lows)[widths > 0]))
    headroom = np.quantile(halves.max(0) / halves.min(0), _STEADY_SHARE)
    shares = np.maximum(widths, _QUIETEST_SHARE_OF_MEDIAN * np.median(widths[widths > 0])) / widths.max()
    # Nothing is known of a channel that never woke, and other inputs may wake it. So it keeps the whole range.
    shares = np.where(widths > 0, np.minimum(shares * headroom, 1), 1)

    def equalized(strength: float) -> Equalization:
        steps = np.floor(np.log2(shares) * -strength * GAIN_STEPS_PER_OCTAVE).astype(np.int16)
        gains = Equalization(steps, Range(0, 0)).gains
        return Equalization(steps, Range(float((lows / gains).min()), float((highs / gains).max())))

    def noise(equalization: Equalization) -> float:
        gains = equalization.gains.astype(np.float64)
        rounding = scheme.parameters(equalization.range).noise * gains**2
        if not readers:
            return float(rounding.mean())
        return sum(model.through(rounding) + model.of_weights(variances, gains, per_tensor) for model in readers)

    candidates = [equalized(strength) for strength in (0, *_STRENGTHS)]
    noises = [noise(candidate) for candidate in candidates]
    best = int(np.argmin(noises))
    return candidates[best] if noises[best] * 10 ** (least_db / 10) < noises[0] else None


def _widths(lows: Vector, highs: Vector, scheme: Scheme) -> Vector:
    """The range that each channel needs, when zero must stand at the same place in all of them."""
    if scheme.symmetric or not lows.any() or not highs.any():
        return np.maximum(-lows, highs)
    options = np.maximum(-lows / _ZERO_POSITIONS, highs / (1 - _ZERO_POSITIONS))
    best: Vector = options[np.argmin(np.square(options).sum(1))]
    return best
