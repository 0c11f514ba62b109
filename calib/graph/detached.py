"""A graph apart from its large weights, for ONNX's tools that copy a model whole or stop at 2 GB."""

from collections.abc import Mapping

import onnx
import onnx_ir as ir

from calib.graph.map_types import hide_map_types, restore_map_types

# Shape inference reads small constants from the graph itself, so only larger ones travel beside it.
_DETACHED_BYTES = 4096
_DETACHED_TYPES = {ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.INT8, ir.DataType.UINT8}


def detach_weights(
    model: ir.Model, *, keep_files: bool = False
) -> tuple[onnx.ModelProto, dict[str, ir.TensorProtocol]]:
    """The model as a proto in which each large top-level weight is only a reference, and those weights.

    With `keep_files`, a large weight that is in a file already goes on referring to that.
    """
    weights: dict[str, ir.TensorProtocol] = {}
    originals = [(value, value.const_value) for graph in model.graphs() for value in graph.initializers.values()]
    try:
        for value, tensor in originals:
            if tensor is None or value.name is None:
                continue
            is_large, in_file = tensor.nbytes > _DETACHED_BYTES, isinstance(tensor, ir.ExternalTensor)
            if is_large and in_file and keep_files:
                continue
            if is_large and value.graph is model.graph and tensor.dtype in _DETACHED_TYPES:
                weights[value.name] = tensor
                shape = ir.Shape(tensor.shape.numpy())
                value.const_value = ir.ExternalTensor("-", 0, tensor.nbytes, tensor.dtype, shape=shape, name=value.name)
            elif in_file:
                value.const_value = ir.Tensor(tensor.numpy().copy(), tensor.dtype, name=value.name)
        proto = ir.to_proto(model)
        restore_map_types(proto)
        return proto, weights
    finally:
        for value, tensor in originals:
            value.const_value = tensor


def attach_weights(proto: onnx.ModelProto, weights: Mapping[str, ir.TensorProtocol]) -> ir.Model:
    """The reverse of `detach_weights`."""
    hide_map_types(proto)
    model = ir.from_proto(proto)
    for name, value in model.graph.initializers.items():
        value.const_value = weights.get(name, value.const_value)
    return model
