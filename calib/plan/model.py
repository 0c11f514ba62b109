"""A plan: with the float model, everything that the quantized one is made from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from calib.collect.statistics import Origin
from calib.numerics.schemes import Range
from calib.numerics.weights import INT8, WEIGHT_FORMATS, WeightFormat
from calib.targets.forms import Form as Form
from calib.targets.table import target_named
from calib.targets.target import Target

# A gain is then within 9% of the best one, and fits a byte in the plan file.
GAIN_STEPS_PER_OCTAVE = 8
REVISION = 3
"""Rises whenever the same plan would be built into a different model. A stored plan keeps its own."""


@dataclass(frozen=True)
class LayerPlan:
    form: Form
    scheme: str
    """Of its activations, in the static form."""
    weights: str = INT8.name
    block_size: int | None = None
    per_tensor: bool = False
    reason: str = field(default="", compare=False)

    @property
    def weight_format(self) -> WeightFormat:
        return WEIGHT_FORMATS[self.weights]

    def stored_as(self, stored: WeightFormat, block_size: int | None = None) -> "LayerPlan":
        if not stored.is_blocked:
            return replace(self, weights=stored.name, block_size=None)
        block_size = block_size or stored.default_block_size
        return replace(self, form=Form.WEIGHTS, weights=stored.name, block_size=block_size, per_tensor=False)


@dataclass(frozen=True, eq=False)
class Equalization:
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
    """The axis of the channels that `equalization` and `means` are for."""
    equalization: Equalization | None = None
    """Used where the forms of the tensor's neighbours allow it."""
    means: NDArray[np.float16] | None = None
    """Of each channel, to take the mean error of rounded weights out of the bias."""


@dataclass(frozen=True, eq=False)
class Rounding:
    """What was found by rounding a layer's weights, and cannot be told from the weights alone."""

    offsets: NDArray[np.int8]
    """From the nearest integers. With `picks`, they are the codes themselves."""
    checksum: int
    """Of the nearest integers, or with `picks` of the weights and their format. The rest is void if it changes."""
    picks: NDArray[np.uint8] | None = None
    scales: NDArray[np.float32] | None = None
    gains: NDArray[np.float32] | None = None
    """Of the rotation, if the layer's input has one."""
    frequent: NDArray[np.int32] | None = None
    """The rows of a table that keep 8 bits."""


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
    revision: int = REVISION
    float_type: str = "float32"
    """Of all that is not integer."""
    float32_nodes: Mapping[str, str] = field(default_factory=dict)
    """The nodes that stay in float32 whatever `float_type` says, each with its reason."""
    integer_only: bool = False
    """Whether every node that could run on integers does, and not only the layers and what joins them."""
    full_range: bool = False
    """Whether the target `cpu` is taken to have VNNI, so that int8 weights need no limit."""

    @property
    def rules(self) -> Target:
        return target_named(self.target, has_vnni=self.full_range)
