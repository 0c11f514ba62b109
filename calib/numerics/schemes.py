"""Activation number formats, and the parameters that map a range onto one."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from calib.numerics.formats import NumberFormat, rounding_noise

_LEAST_SCALE = float(np.finfo(np.float32).tiny)

MASK_MAGNITUDE = 1e30
"""Far beyond any activation: where the masks that stand in for infinity begin."""


class Range(NamedTuple):
    low: float
    high: float


@dataclass(frozen=True)
class Scheme(NumberFormat):
    symmetric: bool

    def encode(self, low: ArrayLike, high: ArrayLike) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """Scales and zero points for many ranges at once, by ArmNN's formulas."""
        lows, highs = np.minimum(low, 0, dtype=np.float64), np.maximum(high, 0, dtype=np.float64)
        highs = np.where(lows == highs, 1.0, highs)
        if self.symmetric:
            scale = np.maximum(np.maximum(-lows, highs) / self.highest, _LEAST_SCALE)
            return scale.astype(np.float32), np.zeros(scale.shape, np.int64)
        steps = self.highest - self.lowest
        scale = np.maximum((highs - lows) / steps, _LEAST_SCALE)
        # ArmNN rounds a tie away from zero, and before it shifts to a signed type.
        zero_point = np.floor(np.clip(-lows / scale, 0, steps) + 0.5).astype(np.int64) + self.lowest
        return scale.astype(np.float32), zero_point

    def parameters(self, span: Range) -> "Parameters":
        if not span.low <= span.high:
            raise ValueError(f"not a range: {span.low} to {span.high}")
        scale, zero_point = self.encode(*span)
        return Parameters(self, float(scale), int(zero_point))


@dataclass(frozen=True)
class Parameters:
    scheme: Scheme
    scale: float
    zero_point: int

    @property
    def representable(self) -> Range:
        return Range(*((code - self.zero_point) * self.scale for code in (self.scheme.lowest, self.scheme.highest)))

    @property
    def noise(self) -> float:
        return float(rounding_noise(self.scale))

    def quantize(self, values: ArrayLike) -> NDArray[Any]:
        """As QuantizeLinear does it: a float32 division, ties to even, then saturation."""
        with np.errstate(over="ignore"):
            steps = np.rint(np.asarray(values, np.float32) / np.float32(self.scale))
        codes: NDArray[Any] = np.clip(steps + self.zero_point, self.scheme.lowest, self.scheme.highest)
        return codes.astype(self.scheme.dtype)

    def dequantize(self, codes: ArrayLike) -> NDArray[np.float32]:
        return (np.asarray(codes, np.float32) - np.float32(self.zero_point)) * np.float32(self.scale)


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("qasymmu8", np.dtype(np.uint8), 8, symmetric=False),
        Scheme("qasymms8", np.dtype(np.int8), 8, symmetric=False),
        Scheme("qsymms8", np.dtype(np.int8), 8, symmetric=True),
        Scheme("qsymm16", np.dtype(np.int16), 16, symmetric=True),
        Scheme("qasymmu16", np.dtype(np.uint16), 16, symmetric=False),
    )
}
DYNAMIC_SCHEME = "qasymmu8"
"""The only one that DynamicQuantizeLinear makes."""
