"""Reading BatchNorm, and arithmetic with per-channel constants, as a gain and a shift."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from calib.graph.walk import attribute, constant, op_of, operand

Vector = NDArray[np.float64]


@dataclass(frozen=True)
class Affine:
    """`source * gain + shift`, channel by channel."""

    source: ir.Value
    gain: Vector
    shift: Vector


def as_affine(node: ir.Node | None, rank: int, channels: int) -> Affine | None:
    if node is None or any(value.name for value in node.outputs[1:]):
        return None
    arrays = [constant(value) for value in node.inputs]
    if op_of(node) == "BatchNormalization" and not attribute(node, "training_mode"):
        vectors = [array.astype(np.float64) for array in arrays[1:] if array is not None and array.shape == (channels,)]
        if len(vectors) != 4:
            return None
        scale, offset, mean, variance = vectors
        gain = scale / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        return Affine(operand(node, 0), gain, offset - mean * gain)
    if op_of(node) not in ("Add", "Sub", "Mul", "Div") or (arrays[0] is None) == (arrays[1] is None):
        return None
    position = int(arrays[0] is None)
    vector = _per_channel(arrays[position], rank, channels)
    if vector is None:
        return None
    source, one, zero = operand(node, 1 - position), np.ones(channels), np.zeros(channels)
    match node.op_type, position:
        case "Add", _:
            return Affine(source, one, vector)
        case "Mul", _:
            return Affine(source, vector, zero)
        case "Sub", 1:
            return Affine(source, one, -vector)
        case "Sub", 0:
            return Affine(source, -one, vector)
        case "Div", 1 if vector.all():
            return Affine(source, 1 / vector, zero)
    return None


def _per_channel(array: NDArray[np.generic] | None, rank: int, channels: int) -> Vector | None:
    if array is None or array.ndim > rank or array.dtype != np.float32 or not np.isfinite(array).all():
        return None
    shape = (1,) * (rank - array.ndim) + array.shape
    if array.size != shape[1] or shape[1] not in (1, channels):
        return None
    return np.broadcast_to(array.astype(np.float64).ravel(), channels)
