"""An LSTM as ONNX Runtime's integer kernel, which quantizes the input and each step's state as it goes."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from calib.graph.edit import Editor, remove
from calib.graph.layers import Layer
from calib.graph.walk import graph_of, input_of
from calib.numerics.weights import Floats

# The bias, the lengths, the two initial states and the peepholes, which both ops take in the same places.
_FLOAT_INPUTS = range(3, 8)


def replace_lstm(editor: Editor, layer: Layer, weights: Sequence[ir.Value], scales: Sequence[Floats]) -> None:
    """`weights` are the two stored matrices, as [direction, gate, input]. Directions share their scales."""
    node, graph = layer.node, graph_of(layer.node)
    shape = layer.weights[0].shape[:2]
    inputs = [node.inputs[0], *(editor.op(graph, "Transpose", weight, perm=[0, 2, 1]) for weight in weights)]
    inputs += [input_of(node, index) for index in _FLOAT_INPUTS]
    for each in scales:
        inputs += (
            editor.constant("scale", np.broadcast_to(each, shape).copy()),
            editor.constant("zero", np.zeros(shape, np.int8)),
        )
    kernel = editor.runtime_node(graph, "DynamicQuantizeLSTM", inputs, outputs=len(node.outputs))
    kernel.attributes.update({name: found for name, found in node.attributes.items() if name != "layout"})
    for old, new in zip(node.outputs, kernel.outputs, strict=True):
        if old.name:
            editor.hand_over(old, new)
    remove(node)
    kernel.name = layer.name
