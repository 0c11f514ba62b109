"""Raising a model's opset."""

import onnx
import onnx.version_converter
import onnx_ir as ir

from calib.graph.detached import attach_weights, detach_weights
from calib.graph.walk import name_of

PER_CHANNEL_OPSET = 13


class OpsetError(Exception):
    """ONNX's converter has no rule for one of the model's ops."""


def raise_opset(model: ir.Model, version: int) -> ir.Model:
    """The model at `version`, or the same object if it is there already."""
    if model.opset_imports.get("", version) >= version:
        return model
    proto, weights = detach_weights(model)
    try:
        converted = onnx.version_converter.convert_version(proto, version)
    except (
        RuntimeError,
        ValueError,
        onnx.version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ) as error:
        raise OpsetError(" ".join(str(error).split())) from error
    raised = attach_weights(converted, weights)
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", version)])
    raised.ir_version = max(model.ir_version, needed)
    # The converter fills in inferred shapes and drops documentation; the interface must stay as declared.
    declared = {name_of(value): value for value in (*model.graph.inputs, *model.graph.outputs)}
    for value in (*raised.graph.inputs, *raised.graph.outputs):
        if (source := declared.get(name_of(value))) is not None:
            value.shape, value.doc_string = source.shape, source.doc_string
    raised.graph.metadata_props.update(model.graph.metadata_props)
    return raised
