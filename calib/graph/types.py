"""The types and shapes of a graph's inner values."""

from contextlib import suppress

import onnx
import onnx_ir as ir

from calib.graph.detached import detach_weights
from calib.graph.walk import name_of, stored

_RANKED_RESHAPE_OPSET = 14


def infer_types(model: ir.Model) -> None:
    """Fill in what ONNX can infer, for a model in normal form. The rest stays as it was."""
    with suppress(onnx.shape_inference.InferenceError):
        # Graph by graph, since two branches may have one name for values of different types.
        pairs = [(model.graph, onnx.shape_inference.infer_shapes(detach_weights(model)[0]).graph)]
        for graph, proto in pairs:
            inferred = {info.name: info.type for info in proto.value_info if info.type.HasField("tensor_type")}
            for node, written in zip(graph, proto.node, strict=True):
                pairs += ((node.attributes[one.name].value, one.g) for one in written.attribute if one.HasField("g"))
                for value in (
                    value for value in node.outputs if value.name in inferred and not value.is_graph_output()
                ):
                    value.type = ir.serde.deserialize_type_proto_for_type(inferred[name_of(value)])
                    value.shape = ir.serde.deserialize_type_proto_for_shape(inferred[name_of(value)])


def infer_ranks(model: ir.Model) -> dict[ir.Value, int]:
    """Of top-level values, also behind a Reshape to a computed shape, where `infer_types` often gives up."""
    proto = detach_weights(model)[0]
    for opset in proto.opset_import:
        if not opset.domain and opset.version == _RANKED_RESHAPE_OPSET - 1:
            opset.version += 1  # which changed no op's inputs or meaning
    with suppress(onnx.shape_inference.InferenceError):
        proto = onnx.shape_inference.infer_shapes(proto, data_prop=True)
    kinds = {info.name: info.type.tensor_type for info in (*proto.graph.input, *proto.graph.value_info)}
    values = (*model.graph.inputs, *(value for node in model.graph for value in node.outputs))
    return {v: len(kind.shape.dim) for v in values if (kind := kinds.get(name_of(v))) and kind.HasField("shape")}


def tensor_type(value: ir.Value | None) -> ir.DataType | None:
    """None for a sequence, a map, or a value whose type is not known."""
    if (tensor := stored(value)) is not None:
        return tensor.dtype
    return value.dtype if value is not None and isinstance(value.type, ir.TensorType) else None
