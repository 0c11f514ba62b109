"""Fitting attention masks into integers."""

import onnx_ir as ir

from calib.graph.walk import op_of
from calib.numerics.schemes import Range

# The mildest mask in use is BERT's -10,000, and scores stay within a few dozen of zero.
_LEAST_MASK = -5000.0
# Still far enough under any score for a Softmax to give zero, while 16 bits keep steps of 0.004.
_STAND_IN = -256.0
_ON_THE_WAY = ("Add", "Mul", "Where", "Cast", "Expand", "Reshape", "Slice", "Unsqueeze")


def without_mask(value: ir.Value, span: Range) -> Range:
    """The range to quantize a tensor over. A mask for a Softmax saturates at its lower end."""
    return Range(_STAND_IN, max(span.high, 0)) if span.low < _LEAST_MASK and _ends_in_softmax(value) else span


def _ends_in_softmax(value: ir.Value) -> bool:
    return not value.is_graph_output() and all(
        op_of(node) in ("Softmax", "Shape") or (op_of(node) in _ON_THE_WAY and _ends_in_softmax(node.outputs[0]))
        for node in value.consumers()
    )
