"""A weight as a matrix with a row for each output channel.

Columns 2i and 2i + 1 are the two that an integer kernel adds first. For a convolution those are neighbouring input
channels, and the taps of such a pair of channels stand together, since their inputs correlate most.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.graph.layers import Kind, Layer, Weight
from calib.graph.walk import attribute

# Patches are copied a position's channels at a time. In shorter runs, that takes longer than the product.
_LEAST_PATCH_CHANNELS = 16


def as_rows(layer: Layer, weight: Weight, array: NDArray[Any]) -> NDArray[Any]:
    if layer.kind is Kind.CONV:
        return conv_columns(array)
    if weight.axis is None:
        return array.reshape(1, -1)
    if weight.is_stack:
        return array.reshape(-1, array.shape[-1])
    return np.moveaxis(array, weight.axis, 0).reshape(array.shape[weight.axis], -1)


def from_rows(layer: Layer, weight: Weight, rows: NDArray[Any]) -> NDArray[Any]:
    shape = weight.shape
    if layer.kind is Kind.CONV:
        run = _channel_run(shape[1])
        return rows.reshape(shape[0], shape[1] // run, -1, run).swapaxes(2, 3).reshape(shape)
    if weight.axis is None or weight.is_stack:
        return rows.reshape(shape)
    others = shape[: weight.axis] + shape[weight.axis + 1 :]
    return np.moveaxis(rows.reshape(-1, *others), 0, weight.axis)


def conv_columns(array: NDArray[Any]) -> NDArray[Any]:
    """[row, channel, *taps], as filters and input patches both are, to [row, column]."""
    rows, channels = array.shape[:2]
    run = _channel_run(channels)
    split = array.reshape(rows, channels // run, run, -1)
    # NumPy copies slowly along an innermost axis of two, so a pair's halves are copied one after the other.
    turned = np.stack([split[:, :, 0], split[:, :, 1]], -1) if run == 2 and split.shape[3] > 1 else split.swapaxes(2, 3)
    return turned.reshape(rows, -1)


def by_column(layer: Layer, per_channel: NDArray[Any]) -> NDArray[Any]:
    """A number for each input channel of a CONV or LINEAR layer, laid out as [group, column]."""
    if layer.kind is not Kind.CONV:
        return per_channel[None]
    grouped = per_channel.reshape(layer.groups, -1, 1)
    return conv_columns(np.repeat(grouped, taps(layer), axis=2))


def taps(layer: Layer) -> int:
    return math.prod(layer.weights[0].shape[2:]) if layer.kind is Kind.CONV else 1


def has_plain_patches(layer: Layer) -> bool:
    """Whether a convolution is one matrix product with patches that a few Slices can gather."""
    if layer.kind is not Kind.CONV or not layer.weights or layer.groups > 1:
        return False
    is_gathered_fast = taps(layer) == 1 or layer.input_channels >= _LEAST_PATCH_CHANNELS
    return is_gathered_fast and not attribute(layer.node, "auto_pad", "").startswith("SAME")


def scale_columns(layer: Layer, rows: NDArray[np.float32], per_channel: NDArray[np.float32]) -> NDArray[np.float32]:
    columns = by_column(layer, per_channel)
    if len(columns) > 1:
        columns = np.repeat(columns, len(rows) // len(columns), axis=0)
    scaled: NDArray[np.float32] = rows * columns
    return scaled


def _channel_run(channels: int) -> int:
    """With an odd count, pairs straddle taps, and only the kernel's own order keeps them together."""
    return channels if channels % 2 else 2
