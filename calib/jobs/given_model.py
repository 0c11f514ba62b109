"""A model that the caller holds in memory, or names by its path."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
import onnx_ir as ir

from calib.errors import InputError
from calib.graph.files import save_model
from calib.graph.map_types import hide_map_types
from calib.scratch import Scratch

ModelSource = str | Path | onnx.ModelProto | ir.Model | bytes


@contextmanager
def as_file(model: ModelSource, name: str = "model.onnx") -> Iterator[Path]:
    """A model in memory is written to a temporary file, since the gate believes only what a runtime loads."""
    if not isinstance(model, onnx.ModelProto | ir.Model | bytes):
        yield Path(model)
        return
    with Scratch() as folder:
        if isinstance(model, bytes):
            (folder / name).write_bytes(model)
        else:
            save_model(_copy(model), folder / name, external=False)
        yield folder / name


def check_has_output(model: ModelSource, output: object) -> None:
    if output is None and isinstance(model, onnx.ModelProto | ir.Model | bytes):
        raise InputError("output", "a model in memory has no folder to write beside", "Give the path to write to.")


def _copy(model: onnx.ModelProto | ir.Model) -> ir.Model:
    """Saving edits a model, and this one is the caller's."""
    if isinstance(model, ir.Model):
        return model.clone()
    proto = onnx.ModelProto()
    proto.CopyFrom(model)
    hide_map_types(proto)
    return ir.from_proto(proto)
