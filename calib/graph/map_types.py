"""Carrying map types, such as a classifier's ZipMap returns, through ONNX IR, which cannot represent them.

In between the value has no type, and ONNX Runtime infers it.
"""

import onnx

_KEY = "calib.map_type"


def hide_map_types(proto: onnx.ModelProto) -> None:
    for info in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
        if _holds_map(info.type):
            info.metadata_props.add(key=_KEY, value=info.type.SerializeToString().hex())
            info.ClearField("type")


def restore_map_types(proto: onnx.ModelProto) -> None:
    for info in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
        for entry in [entry for entry in info.metadata_props if entry.key == _KEY]:
            info.type.ParseFromString(bytes.fromhex(entry.value))
            info.metadata_props.remove(entry)


def _holds_map(kind: onnx.TypeProto) -> bool:
    return kind.HasField("map_type") or (kind.HasField("sequence_type") and _holds_map(kind.sequence_type.elem_type))
