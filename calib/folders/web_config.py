"""What config.json tells transformers.js: which variant of the graphs to load, and how their weights are stored."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from calib.folders.earlier import WEB_SETTINGS
from calib.folders.layout import WEB_GRAPHS, part_of
from calib.graph.external import stored_tensors
from calib.graph.walk import attribute

ENDINGS = {"q8": "_quantized", "q4": "_q4", "fp16": "_fp16", "q4f16": "_q4f16"}
"""How a graph's name ends, for each dtype that calib writes."""
_DTYPES = {ending: dtype for dtype, ending in ENDINGS.items()} | {"": "fp32", "_int8": "int8", "_uint8": "uint8"}
_DATA = "use_external_data_format"


def variant_of(model: ir.Model) -> str:
    """The dtype that describes a graph: by its narrowest weights, and by its floats."""
    types = {tensor.dtype for tensor, _ in stored_tensors(model)}
    packed = (attribute(node, "bits", 4) for node in model.graph.all_nodes() if node.op_type == "MatMulNBits")
    if types & {ir.DataType.INT4, ir.DataType.UINT4} or 4 in packed:
        casts = (attribute(node, "to") for node in model.graph.all_nodes() if node.op_type == "Cast")
        return "q4f16" if ir.DataType.FLOAT16 in casts else "q4"
    return "fp16" if ir.DataType.FLOAT16 in types and not types & {ir.DataType.INT8, ir.DataType.UINT8} else "q8"


def web_config(config: Mapping[str, Any], graphs: Mapping[Path, bool]) -> dict[str, Any]:
    """For a folder with these graphs, and whether each keeps its weights in a file of their own.

    Each device has a default variant, and the config may give it another. None of those is in the new folder.
    """
    found = {part_of(graph): _DTYPES.get(graph.stem.removeprefix(part_of(graph))) for graph in graphs}
    dtypes = set(found.values())
    is_served = None not in dtypes and all(graph.parent == Path(WEB_GRAPHS) for graph in graphs)
    named = {"dtype": dtypes.pop() if len(dtypes) == 1 else found} if is_served else {}
    old = _table(config.get(WEB_SETTINGS))
    settings = _without_files(old) | named
    if is_served and (_DATA in old or any(graphs.values())):
        settings[_DATA] = {graph.name: 1 for graph, is_apart in graphs.items() if is_apart}
    if devices := _table(old.get("device_config")):
        tables = {device: _table(table) for device, table in devices.items()}
        settings["device_config"] = {
            device: _without_files(table) | (named if "dtype" in table else {}) for device, table in tables.items()
        }
    return {**config, WEB_SETTINGS: settings}


def _without_files(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in ("dtype", _DATA)}


def _table(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
