"""Computing a half or double precision model in float32, behind an unchanged interface."""

import numpy as np
import onnx_ir as ir

from calib.graph.edit import Editor
from calib.graph.layers import Kind, find_layers
from calib.graph.ops import OPS
from calib.graph.walk import all_values, graph_of, input_of, op_of, operand, stored

_OTHER_FLOATS = {ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE}
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
_INTEGER_INPUT = {Kind.TABLE: 1, Kind.RECURRENT: 4}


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


def compute_layers_in_float32(editor: Editor) -> None:
    """Only the layers. A model is in doubles for a reason, such as a time in seconds from which its mean is taken."""
    narrowed: dict[tuple[ir.Value, ir.Graph], ir.Value] = {}

    def narrow(value: ir.Value, graph: ir.Graph) -> ir.Value:
        tensor, producer = stored(value), value.producer()
        key = value, editor.model.graph if tensor is not None else graph
        if key in narrowed:
            return narrowed[key]
        if tensor is not None:
            narrowed[key] = editor.constant(f"{value.name}_float", tensor.numpy().astype(np.float32))
        elif producer is not None and op_of(producer) == "Transpose" and stored(producer.inputs[0]) is not None:
            order = {name: found.value for name, found in producer.attributes.items()}
            narrowed[key] = editor.op(graph, "Transpose", narrow(operand(producer, 0), graph), **order)
        else:
            narrowed[key] = editor.op(graph, "Cast", value, to=ir.DataType.FLOAT)
        return narrowed[key]

    for layer in find_layers(editor.model):
        node, graph = layer.node, graph_of(layer.node)
        if not any(weight.dtype == ir.DataType.DOUBLE for weight in layer.weights):
            continue
        for index, value in enumerate(node.inputs):
            if value is not None and index != _INTEGER_INPUT.get(layer.kind):
                node.replace_input_with(index, narrow(value, graph))
        for value in [value for value in node.outputs if value.name]:
            widened = editor.node(graph, "Cast", [value], to=ir.DataType.DOUBLE)
            editor.hand_over(value, widened.outputs[0], keep=[widened])
            value.type = None


def _is_tensor_of(value: ir.Value, dtypes: set[ir.DataType]) -> bool:
    return isinstance(value.type, ir.TensorType) and value.dtype in dtypes


def _as_float32(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    def convert() -> ir.Tensor[np.ndarray]:
        return ir.Tensor(tensor.numpy().astype(np.float32))

    return ir.LazyTensor(convert, ir.DataType.FLOAT, ir.Shape(tensor.shape.numpy()), name=tensor.name)
