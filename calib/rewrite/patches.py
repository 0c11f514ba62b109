"""A convolution's input as a matrix with a row for each output position.

The integer convolution must round its result to 8 bits, and takes only a fixed range. An integer matrix product is as
fast, and has neither limit.
"""

import numpy as np
import onnx_ir as ir

from calib.graph.edit import Editor
from calib.graph.layers import Layer
from calib.graph.walk import attribute, graph_of

_END = np.iinfo(np.int64).max


def channels_last(editor: Editor, layer: Layer, value: ir.Value) -> ir.Value:
    """ONNX Runtime cancels this against `channels_first`, also across element-wise ops."""
    return editor.op(graph_of(layer.node), "Transpose", value, perm=[0, *range(2, _rank(layer)), 1])


def kept_channels_last(editor: Editor, layer: Layer, value: ir.Value) -> ir.Value:
    """A Reshape that changes nothing. Without it, ONNX Runtime would move the Transpose behind the work on rows."""
    shape = editor.index(*[0] * (_rank(layer) - 1), layer.input_channels)
    return editor.op(graph_of(layer.node), "Reshape", value, shape)


def channels_first(editor: Editor, layer: Layer, value: ir.Value) -> ir.Value:
    return editor.op(graph_of(layer.node), "Transpose", value, perm=[0, _rank(layer) - 1, *range(1, _rank(layer) - 1)])


def patches(editor: Editor, layer: Layer, values: ir.Value, zero: ir.Value | None = None) -> ir.Value:
    """From channels that stand last, to each position's taps with their channels side by side."""
    graph, kernel = graph_of(layer.node), layer.weights[0].shape[2:]
    strides, dilations = (attribute(layer.node, name, [1] * len(kernel)) for name in ("strides", "dilations"))
    if any(pads := attribute(layer.node, "pads", ())):
        sides = np.array([0, *pads[: len(kernel)], 0, 0, *pads[len(kernel) :], 0], np.int64)
        values = editor.op(graph, "Pad", values, editor.constant("pads", sides), zero)
    # An axis at a time takes fewer nodes than a tap at a time.
    for axis in reversed(range(len(kernel))):
        reach = (kernel[axis] - 1) * dilations[axis]
        if reach or strides[axis] > 1:
            bounds = (
                (start, start - reach or _END, axis + 1, strides[axis])
                for start in range(0, reach + 1, dilations[axis])
            )
            taps = [editor.op(graph, "Slice", values, *map(editor.index, each)) for each in bounds]
            values = editor.op(graph, "Concat", *taps, axis=-1) if reach else taps[0]
    return values


def filters_as_matrix(editor: Editor, layer: Layer, filters: ir.Value) -> ir.Value:
    """With its rows in the order of `patches`. Runtimes fold these nodes when they load the model."""
    graph = graph_of(layer.node)
    turned = editor.op(graph, "Transpose", filters, perm=[*range(2, _rank(layer)), 1, 0])
    return editor.op(graph, "Flatten", turned, axis=-1)


def _rank(layer: Layer) -> int:
    return len(layer.weights[0].shape)
