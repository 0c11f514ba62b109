"""Teacher forcing for the durations that a speech model predicts.

One duration that rounds the other way shifts all the sound and noise behind it, which hides how much the two models
really differ. So a model is given the float model's durations, and hands out its own to be judged beside the sound.
"""

import numpy as np
import onnx_ir as ir

from calib.graph.edit import Editor
from calib.graph.flow import duration_rounding
from calib.graph.walk import operand

DURATIONS_INPUT = "calib durations"
"""Whole numbers in one row. If it is empty, the model follows its own."""
DURATIONS_OUTPUT = "predicted durations"
"""The model's own: a row before rounding and a row after. Empty for a model in which none are found."""


def force_durations(editor: Editor, given: ir.Value) -> None:
    """It is all in float64, so that no new tensor is given a range."""
    graph, rounding = editor.model.graph, duration_rounding(editor.model)

    def op(op_type: str, *inputs: ir.Value, **attributes: object) -> ir.Value:
        return editor.op(graph, op_type, *inputs, **attributes)

    if rounding is None:
        found = op("Identity", editor.constant("durations", np.zeros((2, 0))))
    else:
        own, readers = rounding.outputs[0], tuple(rounding.outputs[0].uses())
        rows = [op("Flatten", op("Cast", one, to=ir.DataType.DOUBLE), axis=0) for one in (operand(rounding, 0), own)]
        found = op("Concat", *rows, axis=0)
        both = op("Concat", op("Cast", given, to=ir.DataType.DOUBLE), op("Reshape", rows[1], editor.index(-1)), axis=0)
        count = op("Reshape", op("Size", own), editor.index(1))
        first = op("Reshape", op("Slice", both, editor.index(0), count), op("Shape", own))
        forced = op("Cast", first, to=own.dtype or ir.DataType.FLOAT)
        for reader, index in readers:
            reader.replace_input_with(index, forced)
    found.name, found.type = DURATIONS_OUTPUT, ir.TensorType(ir.DataType.DOUBLE)
    graph.outputs.append(found)
