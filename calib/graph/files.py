"""Loading and saving model files."""

from contextlib import suppress
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from calib.errors import InputError, unreadable
from calib.graph.external import VettedTensor, blob_folders, stored_tensors, vet
from calib.graph.map_types import hide_map_types, restore_map_types
from calib.seal import SEAL_BYTES, seal

MAKER_KEY = "calib"
"""In the graph's own metadata. A model that has this and no valid seal was changed after calib wrote it."""
MARK_BYTES = 2 * SEAL_BYTES + len(MAKER_KEY) + 10
"""The most that `save_sealed` adds to a model's files."""
# Protobuf holds 2 GiB; the rest is room for the nodes.
INLINE_LIMIT = 2**31 - 2**27
# Shape inference reads small constants, such as a Reshape's, only from the model's own file.
_LEAST_EXTERNAL = 1024
# A second copy of a smaller file is not worth the time that it takes to be rid of it.
_LEAST_COPIED_OUT = 2**25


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
    vet(model, path)
    if path.stat().st_size >= _LEAST_COPIED_OUT:
        _copy_out_tensors(model)
    return model


def _copy_out_tensors(model: ir.Model) -> None:
    """Protobuf copies a weight at every read, and one tensor that is left in it keeps the whole file in memory."""
    for tensor, put in list(stored_tensors(model)):
        if isinstance(tensor, ir.serde.TensorProtoTensor):
            with suppress(ValueError):  # a damaged one is reported by whatever reads it
                put(ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name))


def model_files(path: Path, model: ir.Model | None = None) -> list[Path]:
    """The model's own file, then its external data. Pass `model` if it is already loaded."""
    tensors = stored_tensors(model or load_model(path))
    return [path, *sorted({tensor.named for tensor, _ in tensors if isinstance(tensor, VettedTensor)})]


def known_files(path: Path) -> list[Path]:
    """The same, where a damaged graph is no error yet. One that names no external data is not parsed."""
    with suppress(InputError, OSError):
        if b"location" in path.read_bytes():
            return model_files(path)
    return [path]


def loadable(path: Path) -> Path | ir.Model:
    """What to give ONNX Runtime: the path, or the graph where it might not follow a cache's links to the weights."""
    if not blob_folders(path):
        return path
    model = load_model(path)
    return model if any(file.is_symlink() for file in model_files(path, model)[1:]) else path


def weight_bytes(model: ir.Model) -> int:
    return sum(tensor.nbytes for tensor, _ in stored_tensors(model))


def save_model(model: ir.Model, path: Path, *, external: bool, data_name: str | None = None) -> None:
    """Write the model, with its weights in `data_name` or `path.data` if asked to or if they would not fit.

    The model then refers to that file.
    """
    if external or weight_bytes(model) > INLINE_LIMIT:
        ir.external_data.unload_from_model(
            model, path.parent, data_name or f"{path.name}.data", size_threshold_bytes=_LEAST_EXTERNAL
        )
    proto = ir.to_proto(model)
    restore_map_types(proto)
    path.write_bytes(proto.SerializeToString())


def save_sealed(model: ir.Model, path: Path, *, external: bool, data_name: str | None = None) -> None:
    """The same for a result, which a later run is to know as calib's own."""
    model.graph.metadata_props[MAKER_KEY] = "1"
    save_model(model, path, external=external, data_name=data_name)
    for file in (path, path.with_name(data_name or f"{path.name}.data")):
        if file.exists():
            seal(file)


def _not_a_model(path: Path) -> InputError:
    return InputError(path, "not an ONNX model, or a truncated one", "Export or download the .onnx file again.")
