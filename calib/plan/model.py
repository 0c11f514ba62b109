"""A plan: with the float model, everything that the quantized one is made from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np
from numpy.typing import NDArray

from calib.collect.statistics import Origin
from calib.numerics.schemes import Range

GAIN_STEPS_PER_OCTAVE = 8


class Form(StrEnum):
    STATIC = "static"
    DYNAMIC = "dynamic"
    PER_SAMPLE = "per-sample"
    WEIGHTS = "weights"
    FLOAT = "float"

    @property
    def is_integer(self) -> bool:
        return self in (Form.STATIC, Form.DYNAMIC, Form.PER_SAMPLE)


@dataclass(frozen=True)
class LayerPlan:
    form: Form
    scheme: str
    """Of its activations, in the static form."""
    weights: str = "int8"
    block_size: int | None = None
    per_tensor: bool = False
    reason: str = field(default="", compare=False)


@dataclass(frozen=True, eq=False)
class Balance:
    """Each channel is divided by its gain before it is quantized, and the layers beside it make up for that."""

    steps: NDArray[np.int16]
    """How many eighths of an octave each gain is under 1."""
    range: Range
    """Of the divided tensor."""

    @property
    def gains(self) -> NDArray[np.float32]:
        return np.exp2(self.steps / -GAIN_STEPS_PER_OCTAVE).astype(np.float32)


@dataclass(frozen=True, eq=False)
class TensorPlan:
    range: Range
    axis: int | None = None
    """The axis of the channels that `balance` and `means` are for."""
    balance: Balance | None = None
    """Used where the forms of the tensor's neighbours allow it."""
    means: NDArray[np.float16] | None = None
    """Of each channel, to take the mean error of rounded weights out of the bias."""


@dataclass(frozen=True, eq=False)
class Rounding:
    """Where a layer's weights are not rounded to the nearest integer."""

    offsets: NDArray[np.int8]
    checksum: int
    """Of the nearest integers. After an edit that changes those, the offsets are of no use."""


@dataclass(frozen=True, eq=False)
class Plan:
    origin: Origin
    target: str
    scheme: str
    """Of tensors that no layer decides, such as quantized inputs and outputs."""
    method: str
    quantized_io: bool
    layers: Mapping[str, LayerPlan]
    tensors: Mapping[str, TensorPlan]
    excluded: frozenset[str] = frozenset()
    """Nodes other than layers that must run in float."""
    roundings: Mapping[str, Rounding] = field(default_factory=dict)
