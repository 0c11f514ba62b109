"""Loading and saving model files."""

from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from calib.errors import InputError, unreadable
from calib.graph.map_types import hide_map_types, restore_map_types

# Protobuf holds 2 GiB; the rest is room for the nodes.
_INLINE_LIMIT = 2**31 - 2**27
# Shape inference reads small constants, such as a Reshape's, only from the model's own file.
_LEAST_EXTERNAL = 1024


def load_model(path: Path) -> ir.Model:
    """Read a model. External weights stay on disk until they are used."""
    try:
        proto = onnx.load_model_from_string(path.read_bytes())
        hide_map_types(proto)
        model = ir.from_proto(proto)
    except OSError as error:
        raise unreadable(path, error, "Give the path of an .onnx file.") from error
    except (DecodeError, ir.serde.SerdeError, ValueError) as error:
        raise _not_a_model(path) from error
    if not model.graph.outputs or not model.opset_imports:
        raise _not_a_model(path)
    for tensor in _tensors(model):
        if isinstance(tensor, ir.ExternalTensor):
            tensor.base_dir = path.parent
    for file, end in _external_extents(model).items():
        _check_external(path, file, end)
    return model


def model_files(path: Path, model: ir.Model | None = None) -> list[Path]:
    """The model's own file, then its external data. Pass `model` if it is already loaded."""
    return [path, *sorted(_external_extents(model or load_model(path)))]


def weight_bytes(model: ir.Model) -> int:
    return sum(tensor.nbytes for tensor in _tensors(model))


def save_model(model: ir.Model, path: Path, *, external: bool) -> None:
    """Write the model, with its weights in `path.data` if asked to or if they would not fit.

    The model then refers to that file.
    """
    if external or weight_bytes(model) > _INLINE_LIMIT:
        ir.external_data.unload_from_model(
            model, path.parent, f"{path.name}.data", size_threshold_bytes=_LEAST_EXTERNAL
        )
    proto = ir.to_proto(model)
    restore_map_types(proto)
    path.write_bytes(proto.SerializeToString())


def _tensors(model: ir.Model) -> list[ir.TensorProtocol]:
    stored = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
    attributes = (attribute for node in model.graph.all_nodes() for attribute in node.attributes.values())
    stored += [attribute.value for attribute in attributes if attribute.type == ir.AttributeType.TENSOR]
    return [tensor for tensor in stored if tensor is not None]


def _external_extents(model: ir.Model) -> dict[Path, int]:
    extents: dict[Path, int] = {}
    for tensor in _tensors(model):
        if isinstance(tensor, ir.ExternalTensor):
            file = Path(tensor.base_dir) / tensor.location
            extents[file] = max(extents.get(file, 0), (tensor.offset or 0) + tensor.nbytes)
    return extents


def _check_external(model: Path, file: Path, end: int) -> None:
    if not file.is_file():
        raise InputError(file, f"{model.name} keeps its weights here, but there is no such file", "Copy it there.")
    if not file.resolve().is_relative_to(model.parent.resolve()) or file.stat().st_nlink > 1:
        cause = "external data must be a plain file inside the model's folder, not a link"
        raise InputError(file, cause, "Copy the model and its data into one folder with `cp -L`.")
    if file.stat().st_size < end:
        raise InputError(file, f"truncated: {model.name} needs {end:,} bytes of it", "Copy or export it again.")


def _not_a_model(path: Path) -> InputError:
    return InputError(path, "not an ONNX model, or a truncated one", "Export or download the .onnx file again.")
