"""Computing a half or double precision model in float32, behind an unchanged interface."""

import numpy as np
import onnx_ir as ir

from calib.graph.edit import Editor
from calib.graph.ops import OPS
from calib.graph.walk import all_values, input_of, op_of, stored

_OTHER_FLOATS = {ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE}
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


def other_precisions(model: ir.Model) -> set[ir.DataType]:
    """The float types other than float32 that layers keep their weights in."""
    weights = (
        stored(input_of(node, index))
        for node in model.graph.all_nodes()
        if op_of(node) in OPS
        for index in OPS[op_of(node)].weights
    )
    return {weight.dtype for weight in weights if weight is not None} & _OTHER_FLOATS


def compute_in_float32(editor: Editor, dtypes: set[ir.DataType]) -> None:
    graph = editor.model.graph
    outputs = {value: value.dtype for value in graph.outputs if _is_tensor_of(value, dtypes) and value.producer()}
    for node in graph.all_nodes():
        for name, found in list(node.attributes.items()):
            if found.type == ir.AttributeType.INT and name in _TYPE_ATTRIBUTES and found.value in dtypes:
                node.attributes[name] = ir.AttrInt64(name, ir.DataType.FLOAT)
            elif found.type == ir.AttributeType.TENSOR and found.value.dtype in dtypes:
                node.attributes[name] = ir.AttrTensor(name, _as_float32(found.value))
    for value in all_values(editor.model):
        if value.const_value is not None and value.const_value.dtype in dtypes:
            value.const_value = _as_float32(value.const_value)
        if _is_tensor_of(value, dtypes) and not (value.is_graph_input() and value.graph is graph):
            value.type = ir.TensorType(ir.DataType.FLOAT)
    for value in graph.inputs:
        if _is_tensor_of(value, dtypes):
            uses = tuple(value.uses())
            widened = editor.op(graph, "Cast", value, to=ir.DataType.FLOAT)
            for reader, index in uses:
                reader.replace_input_with(index, widened)
    for value, dtype in outputs.items():
        assert dtype is not None
        readers = value.consumers()
        narrowed = editor.node(graph, "Cast", [value], to=dtype)
        editor.hand_over(value, narrowed.outputs[0], keep=[narrowed, *readers])
        narrowed.outputs[0].type = ir.TensorType(dtype)


def _is_tensor_of(value: ir.Value, dtypes: set[ir.DataType]) -> bool:
    return isinstance(value.type, ir.TensorType) and value.dtype in dtypes


def _as_float32(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    def convert() -> ir.Tensor[np.ndarray]:
        return ir.Tensor(tensor.numpy().astype(np.float32))

    return ir.LazyTensor(convert, ir.DataType.FLOAT, ir.Shape(tensor.shape.numpy()), name=tensor.name)
