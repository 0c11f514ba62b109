"""Telling the models that calib wrote from everyone else's. In doubt, a file is someone else's."""

import re
from contextlib import suppress
from pathlib import Path

import onnx_ir as ir

from calib.errors import InputError
from calib.files import is_plain_file
from calib.graph.files import MAKER_KEY, load_model, model_files
from calib.graph.walk import name_of
from calib.seal import is_sealed

_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")
# What release 0.1 called stored weights and zero points. None of these changes with later releases.
_NARROW_NAMES = re.compile(r"(.+_[qh]|codes|zero)(_\d+)*")
_NARROW_TYPES = {ir.DataType[name] for name in ("INT4", "UINT4", "INT8", "UINT8", "INT16", "UINT16", "FLOAT16")}


def own_files(graph: Path) -> list[Path]:
    """Of a graph's file and its external data, those that are as calib wrote them."""
    with suppress(InputError, OSError):
        if is_plain_file(graph) and is_sealed(graph):
            with suppress(InputError):  # its data may be missing
                return [file for file in model_files(graph) if is_own(file)]
            return [graph]
        if (model := unsealed_model(graph)) and _has_own_quantizers(model):
            return [file for file in model_files(graph, model) if is_plain_file(file)]
    return []


def is_own(file: Path) -> bool:
    """For a graph or a file of weights, by its seal alone."""
    with suppress(OSError):
        return is_plain_file(file) and is_sealed(file)
    return False


def unsealed_model(graph: Path) -> ir.Model | None:
    """The model, if it is packaged as by release 0.1, which had no seal: all nodes named, and no inner shapes."""
    if not is_plain_file(graph):
        return None
    try:
        model = load_model(graph)
    except InputError:
        return None
    nodes = list(model.graph.all_nodes())
    is_bare = all(value.shape is None or value.is_graph_output() for node in nodes for value in node.outputs)
    is_marked = MAKER_KEY in model.graph.metadata_props
    return model if is_bare and not is_marked and all(node.name for node in nodes) else None


def _has_own_quantizers(model: ir.Model) -> bool:
    """Release 0.1 named each node that it added for the capitals of its op, as in `dl_3`."""

    def is_added(node: ir.Node) -> bool:
        return bool(re.fullmatch(rf"{''.join(filter(str.isupper, node.op_type)).lower()}(_\d+)*", node.name or ""))

    nodes = list(model.graph.all_nodes())
    constants = (value for graph in model.graphs() for value in graph.initializers.values())
    return (
        any(value.dtype in _NARROW_TYPES and _NARROW_NAMES.fullmatch(name_of(value)) for value in constants)
        and any(is_added(node) for node in nodes if node.op_type in (*_QUANTIZERS, "Cast", "Transpose"))
        and all(is_added(node) for node in nodes if node.op_type in _QUANTIZERS)
    )
