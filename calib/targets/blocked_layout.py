"""Keeping float convolutions in the blocked memory layout that ONNX Runtime gives them on x86.

A Mul or an Add with a constant ends that layout, so the tensor is copied out of it and back. The same arithmetic as a
BatchNormalization stays inside, and takes one pass where the others take three or four.
"""

import numpy as np
import onnx_ir as ir

from calib.graph.affine import Affine, as_affine
from calib.graph.edit import Editor, remove
from calib.graph.layers import Kind
from calib.graph.walk import graph_of, op_of, other_operand, sole_reader
from calib.targets.passes import Lowering

# What the runtime makes part of a blocked convolution.
_ACTIVATIONS = ("Relu", "Clip", "LeakyRelu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish")
_RANK = 4
# The runtime blocks only a tensor whose channels come in fours.
_CHANNEL_MULTIPLE = 4


def keep_blocked(lowering: Lowering) -> None:
    editor, in_float = lowering.editor, () if lowering.half_nodes else lowering.float_layers
    convs = [one for one in in_float if one.kind is Kind.CONV and one.weights and len(one.weights[0].shape) == _RANK]
    readers = {layer.node for layer in convs}
    for layer in (one for one in convs if one.output_channels % _CHANNEL_MULTIPLE == 0):
        value = source = _activated(layer.node.outputs[0])
        gain, shift, chain = np.ones(layer.output_channels), np.zeros(layer.output_channels), []
        while (node := sole_reader(value)) is not None and (step := as_affine(node, _RANK, len(gain))) is not None:
            gain, shift, value = gain * step.gain, shift * step.gain + step.shift, node.outputs[0]
            chain.append(node)
        is_read_blocked = any(reader in readers and reader.inputs[0] is value for reader in value.consumers())
        if len(chain) > (0 if is_read_blocked else 1) and source is not layer.node.outputs[0]:
            editor.hand_over(value, _normalization(editor, Affine(source, gain, shift)))
            for node in reversed(chain):
                remove(node)


def _activated(value: ir.Value) -> ir.Value:
    """Behind the activation function, which may be a hard-swish in two nodes."""
    readers = value.consumers()
    gate = next((node for node in readers if op_of(node) in _ACTIVATIONS), None)
    if gate is None or len(readers) == 1:
        return gate.outputs[0] if gate else value
    product = sole_reader(gate.outputs[0])
    if op_of(gate) != "HardSigmoid" or product is None or op_of(product) != "Mul" or len(readers) > 2:
        return value
    return product.outputs[0] if other_operand(product, gate.outputs[0]) is value else value


def _normalization(editor: Editor, affine: Affine) -> ir.Value:
    graph, count = graph_of(affine.source), len(affine.gain)

    def vector(values: np.typing.NDArray[np.float64]) -> ir.Value:
        """One number is stored once, and spread when the model loads."""
        if (values != values[0]).any():
            return editor.constant("norm", values.astype(np.float32))
        return editor.op(graph, "Expand", editor.scalar("norm", np.float32(values[0])), editor.index(count))

    inputs = map(vector, (affine.gain, affine.shift, np.zeros(count), np.ones(count)))
    return editor.op(graph, "BatchNormalization", affine.source, *inputs, epsilon=0.0)
