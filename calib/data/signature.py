"""What a model takes and gives."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from calib.errors import InputError

MAX_SAMPLE_BYTES = 2 * 2**30
PIXEL_MASK, ATTENTION_MASK = "pixel_mask", "attention_mask"
"""Inputs that mark a batch's padding in a picture and in a recording."""

Dimension = int | str
"""A fixed size, or an open axis's name ("?" if it has none)."""


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: np.dtype[Any]
    """`object` stands for strings."""
    shape: tuple[Dimension, ...] | None
    """None where even the rank is open."""

    def fixed(self, axis: int) -> int | None:
        """The axis's size, if the model states it."""
        if self.shape is None or not -len(self.shape) <= axis < len(self.shape):
            return None
        size = self.shape[axis]
        return size if isinstance(size, int) else None

    @property
    def least_values(self) -> int:
        """How many values it holds if each open axis has one."""
        return math.prod(size for size in self.shape or () if isinstance(size, int))

    def accepts(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            got == wanted or isinstance(wanted, str) for got, wanted in zip(shape, self.shape, strict=True)
        )

    def __str__(self) -> str:
        return f"{self.name} {describe(self.dtype, self.shape)}"


@dataclass(frozen=True)
class ImageLayout:
    channels: int
    channels_last: bool
    height: int | None
    width: int | None


def image_layout(spec: TensorSpec) -> ImageLayout | None:
    """How the input holds an image, or None if it cannot hold one. NCHW is assumed where the model is silent."""
    rank = 4 if spec.shape is None else len(spec.shape)
    first, last = spec.fixed(-3), spec.fixed(-1)
    if rank not in (3, 4):
        return None
    if last in (1, 3) and first not in (1, 3):
        return ImageLayout(last, True, first, spec.fixed(-2))
    if first is None or first in (1, 3):  # [batch, height, width] holds grey images
        return ImageLayout(first or (3 if rank == 4 else 1), False, spec.fixed(-2), last)
    return None


def describe(dtype: np.dtype[Any], shape: Iterable[Dimension] | None) -> str:
    """As in `float32[batch, 3, 224, 224]`."""
    axes = "any shape" if shape is None else ", ".join(map(str, shape))
    return f"{'string' if dtype.kind in 'OSU' else dtype.name}[{axes}]"


def listed(specs: Iterable[TensorSpec]) -> str:
    return ", ".join(map(str, specs)) or "no input"


def fed_inputs(model: ir.Model) -> list[ir.Value]:
    """The graph's inputs, without the weights that old exporters list among them."""
    return [value for value in model.graph.inputs if value.name not in model.graph.initializers]


def tensor_spec(value: ir.Value) -> TensorSpec | None:
    """None for a value that is not a plain tensor."""
    if not isinstance(value.type, ir.TensorType):
        return None
    dtype = np.dtype(object) if value.type.dtype == ir.DataType.STRING else value.type.dtype.numpy()
    shape = None if value.shape is None else tuple(map(_dimension, value.shape))
    return TensorSpec(value.name or "", dtype, shape)


def input_specs(model: ir.Model, path: Path) -> tuple[TensorSpec, ...]:
    specs = []
    for value in fed_inputs(model):
        spec = tensor_spec(value)
        if spec is None:
            cause = f"the input {value.name!r} is a sequence, an optional or a map, and calib feeds only tensors"
            raise InputError(path, cause, "Export the model with plain tensor inputs.")
        if (size := spec.least_values * spec.dtype.itemsize) > MAX_SAMPLE_BYTES:
            cause = f"the input {spec} takes {size / 2**30:,.1f} GiB, and the limit is {MAX_SAMPLE_BYTES // 2**30} GiB"
            raise InputError(path, cause, "Export the model with a smaller batch or size, or leave that axis open.")
        specs.append(spec)
    return tuple(specs)


def is_from_ultralytics(metadata: Mapping[str, str]) -> bool:
    return metadata.get("author") == "Ultralytics" or {"imgsz", "stride"} <= metadata.keys()


def score_outputs(model: ir.Model) -> tuple[TensorSpec, ...]:
    """The outputs that could be a classifier's: one row of scores for each sample."""
    specs = (spec for value in model.graph.outputs if (spec := tensor_spec(value)) and spec.dtype.kind == "f")
    # A reader of questions scores each token as an answer's start and end, and its labels are texts.
    rows = (spec for spec in specs if set((spec.shape or ())[2:]) <= {1})
    return tuple(spec for spec in rows if spec.name not in ("start_logits", "end_logits"))


def _dimension(size: int | ir.SymbolicDim) -> Dimension:
    if isinstance(size, int):
        return size if size >= 0 else "?"  # PaddlePaddle writes -1 for an open axis
    return size.value or "?"
