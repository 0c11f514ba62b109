"""Writing one graph, with its external data, in the place of an earlier one."""

import glob
from pathlib import Path

import onnx_ir as ir

from calib.files import Outputs, sha256
from calib.graph.files import load_model, save_sealed
from calib.rewrite.authorship import is_own, own_files

_INTERIM = ".landing"


def data_path(graph: Path) -> Path:
    return Path(f"{graph}.data")


def write_graph(model: ir.Model, path: Path, outputs: Outputs, *, external: bool) -> Path:
    """The result is the draft.

    Two files cannot be replaced at once. So the same model lands first with its data under a name that nothing else
    has, and at no moment does a graph lie beside another's weights.
    """
    interim, draft = outputs.file(path), outputs.file(path)
    save_sealed(model, draft, external=external)
    stale = [file for file in path.parent.glob(f"{glob.escape(path.name)}.*{_INTERIM}") if is_own(file)]
    if data_path(path).exists():
        if data_path(draft).exists():
            name = f"{path.name}.{sha256([draft, data_path(draft)])[:12]}{_INTERIM}"
            save_sealed(load_model(draft), interim, external=True, data_name=name)
            stale.append(path.with_name(name))
        elif data_path(path) in own_files(path):
            stale.append(data_path(path))
    outputs.supersede(path, stale)
    return draft
