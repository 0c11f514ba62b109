"""What every number format has. `schemes.py` holds those of activations, and `weights.py` those of weights."""

from dataclasses import dataclass
from typing import Any

import numpy as np

# Quantizers have had a scale for each channel since opset 13, and 4 bits, 16 bits and blocks since 21.
_BYTE_OPSET, _OTHER_WIDTHS_OPSET = 13, 21


@dataclass(frozen=True)
class NumberFormat:
    name: str
    dtype: np.dtype[Any]
    """Its ONNX type, as NumPy names it."""
    bits: int

    @property
    def lowest(self) -> int:
        return -(1 << self.bits - 1) if self.dtype.kind == "i" else 0

    @property
    def highest(self) -> int:
        return self.lowest + (1 << self.bits) - 1

    @property
    def opset(self) -> int:
        """The first that can hold a model in this format."""
        return _BYTE_OPSET if self.bits == 8 or self.dtype.kind == "f" else _OTHER_WIDTHS_OPSET


def rounding_noise(step: Any) -> Any:
    """The mean squared error of rounding to a grid with this step."""
    return step**2 / 12
