"""The `float16` of a stored program plan: the weights that a plan of matrices passes over are stored so."""

import numpy as np
import onnx_ir as ir

from calib.graph.edit import Editor, tidy
from calib.graph.walk import stored
from calib.objective.expected import energy

# Smaller ones are biases, gains and scales.
_LEAST_VALUES = 16_384
# 60 dB, far under the error of 8 bits. Values outside float16's range miss it.
_MOST_NOISE = 1e-6


def store_in_float16(model: ir.Model) -> ir.Model:
    """The runtime widens them again as it loads the graph, so nothing is computed in float16."""
    editor = Editor(model)
    for value in list(model.graph.initializers.values()):
        tensor = stored(value)
        if tensor is not None and tensor.dtype == ir.DataType.FLOAT and tensor.size >= _LEAST_VALUES:
            with np.errstate(all="ignore"):
                half = (values := tensor.numpy()).astype(np.float16)
                is_near = energy(half - values) <= _MOST_NOISE * energy(values)
            if is_near:
                widened = editor.op(model.graph, "Cast", editor.constant("half", half), to=ir.DataType.FLOAT)
                editor.hand_over(value, widened)
    tidy(model)
    return model
