"""A table of tokens that is also the last layer's weights."""

from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from calib.graph.branches import fingerprint
from calib.graph.edit import Editor, tidy
from calib.graph.layers import Kind, Layer, find_layers
from calib.graph.rows import as_rows
from calib.graph.walk import graph_of, name_of, op_of, operand

# A column that hardly varies is not blown up as if all of it mattered.
_LEAST_SHARE_OF_MEDIAN = 0.1


def tie_tables(model: ir.Model) -> None:
    """Store each such table once, where the exporter wrote it again transposed, and with its columns standardized.

    Integers that serve two layers cannot be fitted to either. But much of such a table is a row that all tokens share,
    and the channels that are loudest before the last layer tend to have its quietest columns. With the mean and the
    spread of each column kept apart in float, rounding moves the logits several times less.
    """
    layers, editor = find_layers(model), Editor(model)
    lookups: dict[Hashable, list[Layer]] = {}
    for layer in (layer for layer in layers if layer.kind is Kind.TABLE):
        lookups.setdefault(fingerprint(layer.weights[0].source), []).append(layer)
    products = [layer for layer in layers if layer.kind is Kind.LINEAR and op_of(layer.node) == "MatMul"]
    for readers in lookups.values():
        table = readers[0].weights[0].array
        alike = (one for one in products if (one.output_channels, one.input_channels) == table.shape)
        if heads := [one for one in alike if np.array_equal(as_rows(one, one.weights[0], one.weights[0].array), table)]:
            _standardize(editor, readers, heads)
    tidy(model)


def _standardize(editor: Editor, lookups: list[Layer], heads: list[Layer]) -> None:
    weight = lookups[0].weights[0]
    means = weight.array.mean(0, dtype=np.float64).astype(np.float32)
    centred = weight.array - means
    spreads = np.sqrt(np.einsum("ij,ij->j", centred, centred, dtype=np.float64) / len(centred)).astype(np.float32)
    spreads = np.maximum(spreads, _LEAST_SHARE_OF_MEDIAN * np.median(spreads) or 1)
    centred /= spreads
    table = editor.constant(name_of(weight.source), centred)
    mean, spread = editor.constant("means", means), editor.constant("spreads", spreads)
    for node in (layer.node for layer in lookups):
        graph, rows = graph_of(node), node.outputs[0]
        node.replace_input_with(0, table)
        scaling = editor.node(graph, "Mul", [rows, spread])
        editor.hand_over(rows, editor.op(graph, "Add", scaling.outputs[0], mean), keep=[scaling])
    for node in (layer.node for layer in heads):
        graph, values, logits = graph_of(node), operand(node, 0), node.outputs[0]
        node.replace_input_with(0, editor.op(graph, "Mul", values, spread))
        node.replace_input_with(1, editor.op(graph, "Transpose", table, perm=[1, 0]))
        shared = editor.op(graph, "ReduceSum", editor.op(graph, "Mul", values, mean), editor.constant("axes", [-1]))
        total = editor.node(graph, "Add", [logits, shared])
        editor.hand_over(logits, total.outputs[0], keep=[total])
