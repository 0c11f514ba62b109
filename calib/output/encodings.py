"""The files of --export-encodings: the one that the user names, one in the older layout, and their float graph."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from calib.errors import InputError
from calib.files import Outputs, is_plain_file, sha256
from calib.graph.files import load_model, model_files
from calib.graph.walk import all_values, constant, name_of
from calib.output.graph import data_path, write_graph
from calib.rewrite.aimet import in_layout_1, in_layout_2, strip_quantizers
from calib.rewrite.authorship import is_own, own_files, unsealed_model
from calib.targets.target import METADATA_KEY

_OLDER_DIGEST = "calib.encodings"
"""In the graph's metadata, since the layout has no room for a seal."""
# In steps. Float32 keeps a restored weight of 8 bits far nearer to its integer than this.
_OFF_GRID = 1e-3


def companions(path: Path) -> tuple[Path, Path]:
    return path.parent / f"{path.stem}.1.0.0{path.suffix}", path.parent / f"{path.stem}.float.onnx"


def write_encodings(model: ir.Model, path: Path, outputs: Outputs, *, external: bool) -> None:
    model.metadata_props.pop(METADATA_KEY, None)
    quantizers, (older, graph) = strip_quantizers(model), companions(path)
    for file, layout in ((path, in_layout_2), (older, in_layout_1)):
        (draft := outputs.file(file)).write_text(json.dumps(layout(quantizers)) + "\n", encoding="utf-8")
    model.metadata_props[_OLDER_DIGEST] = sha256([draft])
    write_graph(model, graph, outputs, external=external)


def own_companions(path: Path) -> list[Path]:
    """Those that are as calib wrote them, with the graph's external data."""
    older, graph = companions(path)
    found, encodings = [file for file in (graph, data_path(graph)) if is_own(file)], _own_layout(older)
    if encodings is None:
        return found
    if graph in found:
        with suppress(InputError):
            return found + [older] * (load_model(graph).metadata_props.get(_OLDER_DIGEST) == sha256([older]))
    if (model := unsealed_model(graph)) and _is_rounded_by(model, encodings):
        found += filter(is_plain_file, model_files(graph, model))
    return [*found, older, *own_files(graph)]  # weights that have no encoding stay narrow in the graph


def _own_layout(file: Path) -> dict[str, Any] | None:
    """AIMET's own files are indented, and have further keys."""
    with suppress(OSError, ValueError, RecursionError):
        encodings = json.loads(text := file.read_text(encoding="utf-8")) if is_plain_file(file) else None
        if isinstance(encodings, dict) and [*encodings] == [*in_layout_1([])] and json.dumps(encodings) + "\n" == text:
            return encodings
    return None


def _is_rounded_by(model: ir.Model, encodings: dict[str, Any]) -> bool:
    """Release 0.1 did not seal the graph. Unlike a trained model's, its weights are whole steps of their scales."""
    values = {name_of(value): value for value in all_values(model)}
    try:
        entries = encodings["param_encodings"]
        return bool(entries) and all(_is_on_grid(values[entry["name"]], entry) for entry in entries)
    except (KeyError, TypeError, ValueError):
        return False


def _is_on_grid(value: ir.Value, entry: dict[str, Any]) -> bool:
    weights, scales = np.atleast_1d(np.asarray(constant(value), np.float64)), np.array(entry["scale"], np.float64)
    for axis in range(weights.ndim):
        rows = np.moveaxis(weights, axis, 0).reshape(weights.shape[axis], -1)
        block = entry.get("block_size", rows.shape[1])
        if len(scales) == 1:
            steps = rows / scales
        elif len(scales) == len(rows) * -(-rows.shape[1] // block):
            steps = rows / scales.reshape(len(rows), -1).repeat(block, 1)[:, : rows.shape[1]]
        else:
            continue
        if np.abs(steps - np.rint(steps)).max() < _OFF_GRID:
            return True
    return False
