"""What the float model makes of a sample: all that a quantized model is measured against."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.data.dataset import Sample
from calib.numerics.schemes import MASK_MAGNITUDE
from calib.runtime.values import as_array

Outputs = Mapping[str, Any]
Array = NDArray[Any]


@dataclass(frozen=True)
class Expected:
    sample: Sample
    outputs: Outputs
    bypass: Outputs = field(default_factory=dict)
    """For outputs that an input reaches past every layer, as in a residual net: their values with no weights."""

    @property
    def nbytes(self) -> int:
        values = (*self.outputs.values(), *self.bypass.values())
        return self.sample.nbytes + sum(as_array(value)[0].nbytes for value in values)

    def numbers(self, name: str) -> Array:
        """An output as real numbers, with zero for NaN, infinity and stand-ins for it."""
        return plain(real(self.outputs[name]))


def real(value: Any) -> Array:
    """Any numeric ONNX value, as floats of at least 32 bits and one axis."""
    array = np.atleast_1d(as_array(value)[0])
    return array.astype(np.result_type(array.dtype, np.float32), copy=False)


def plain(array: Array) -> Array:
    is_plain = np.abs(array) < MASK_MAGNITUDE
    return array if is_plain.all() else np.where(is_plain, array, 0)


def error_in(wanted: Any, got: Any) -> Array:
    """Zero where the float model gives a mask, and NaN throughout for another shape."""
    wanted, got = real(wanted), real(got)
    if wanted.shape != got.shape:
        return np.full(wanted.shape or 1, np.nan)
    with np.errstate(all="ignore"):
        return np.where(np.abs(wanted) < MASK_MAGNITUDE, got - wanted, 0)


def energy(array: Array) -> float:
    flat = array.ravel()
    return float(np.einsum("i,i", flat, flat, dtype=np.float64))
