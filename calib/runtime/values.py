"""Any ONNX value as one array."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray


def as_array(value: Any) -> tuple[NDArray[Any], object]:
    """The value's elements, and its layout. Two values can be compared only if their layouts are equal."""
    if value is None:
        return np.empty(0, np.float32), "absent"
    if isinstance(value, Mapping):
        keys = sorted(value)
        return np.array([value[key] for key in keys]), keys
    if isinstance(value, list):
        parts = [as_array(item) for item in value]
        arrays, layouts = [array for array, _ in parts], [layout for _, layout in parts]
        if len({array.shape for array in arrays}) > 1:
            return np.concatenate([array.ravel() for array in arrays]), layouts
        return np.array(arrays), layouts
    array = np.asarray(value)
    return array, list(array.shape)
