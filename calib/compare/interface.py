"""Whether two models take and give the same things."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from calib.compare.encodings import dequantize, quantize, read_encoding, written_encoding
from calib.compare.results import QuantizedPort
from calib.errors import InputError
from calib.graph.walk import name_of


def match_interfaces(float_graph: ir.Graph, quantized_graph: ir.Graph, path: Path) -> tuple[QuantizedPort, ...]:
    """The inputs and outputs that became integers. Any other difference is refused."""
    ports = []
    for direction, wanted, got in (
        ("input", _fed(float_graph), _fed(quantized_graph)),
        ("output", _given(float_graph), _given(quantized_graph)),
    ):
        if wanted.keys() - got.keys() or (direction == "input" and got.keys() - wanted.keys()):
            cause = f"its {direction}s are {', '.join(got)}, but the float model's are {', '.join(wanted)}"
            raise InputError(path, cause, "Give a model that was quantized from this float model.")
        for name, value in wanted.items():
            before, after = value.dtype, got[name].dtype
            if before and after and before.is_floating_point() and after.is_integer():
                encoding = read_encoding(got[name], after) if direction == "input" else written_encoding(got[name])
                if encoding is None:
                    cause = f"{direction} {name} is {after.name.lower()}, and no node gives its scale"
                    raise InputError(path, cause, "Export the model with float inputs and outputs.")
                ports.append(QuantizedPort(name, direction, encoding))
    return tuple(ports)


def convert_ports(values: Mapping[str, Any], ports: Sequence[QuantizedPort], direction: str) -> dict[str, Any]:
    """A feed with its quantized inputs as integers, or outputs with the quantized ones as real values."""
    convert = quantize if direction == "input" else dequantize
    converted = {port.name: convert(values[port.name], port.encoding) for port in ports if port.direction == direction}
    return {**values, **converted}


def _given(graph: ir.Graph) -> dict[str, ir.Value]:
    return {name_of(value): value for value in graph.outputs}


def _fed(graph: ir.Graph) -> dict[str, ir.Value]:
    return {name_of(value): value for value in graph.inputs if not value.is_initializer()}
