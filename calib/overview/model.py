"""What a model needs and holds, and what the first samples of a data set become."""

import itertools
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from calib.data.checks import likely_mistakes
from calib.data.dataset import Dataset, Label
from calib.data.signature import describe, fed_inputs, tensor_spec
from calib.files import total_size
from calib.graph.files import load_model, model_files
from calib.overview.command import likely_flags, run_command

SHOWN_SAMPLES = 3
_SHOWN_VALUES = 6


@dataclass(frozen=True)
class Port:
    """An input or an output."""

    name: str
    type: str


@dataclass(frozen=True)
class LayerSummary:
    name: str
    op_type: str
    weights: int
    """The number of constant values that it reads."""


@dataclass(frozen=True)
class ArraySummary:
    name: str
    type: str
    range: tuple[float, float] | None
    mean: float | None
    """None, like `range`, for strings and empty arrays."""
    first_values: tuple[str, ...]


@dataclass(frozen=True)
class SampleSummary:
    name: str
    label: Label
    arrays: tuple[ArraySummary, ...]


@dataclass(frozen=True)
class DataOverview:
    count: int
    first_samples: tuple[SampleSummary, ...]
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Overview:
    file_bytes: int
    opset: int | None
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    op_counts: dict[str, int]
    """Commonest first."""
    layers: tuple[LayerSummary, ...]
    """The nodes that read a matrix or kernel of weights, in the graph's order."""
    command: str
    """Words in capitals are for the user to fill in."""
    data: DataOverview | None


def overview(model: Path, graph: ir.Model | None = None, named: Path | None = None) -> Overview:
    """With no data. `graph` is the model if it is already loaded, and `named` its folder if the user named that."""
    graph = graph or load_model(model)
    nodes = [*graph.graph.all_nodes(), *(node for body in graph.functions.values() for node in body.all_nodes())]
    return Overview(
        file_bytes=total_size(model_files(model, graph)),
        opset=graph.opset_imports.get(""),
        inputs=tuple(map(_port, fed_inputs(graph))),
        outputs=tuple(map(_port, graph.graph.outputs)),
        op_counts=dict(Counter(node.op_type for node in nodes if node.op_type != "Constant").most_common()),
        layers=tuple(layer for node in nodes if (layer := _layer(node))),
        command=run_command(named or model, likely_flags(model, graph)),
        data=None,
    )


def _port(value: ir.Value) -> Port:
    spec = tensor_spec(value)
    return Port(value.name or "", describe(spec.dtype, spec.shape) if spec else str(value.type or "not stated"))


def _layer(node: ir.Node) -> LayerSummary | None:
    tensors = [tensor for value in node.inputs if value and (tensor := _stored(value)) is not None]
    if not any(sum(size > 1 for size in tensor.shape.numpy()) > 1 for tensor in tensors):
        return None
    return LayerSummary(node.name or "", node.op_type, sum(tensor.size for tensor in tensors))


def _stored(value: ir.Value) -> ir.TensorProtocol | None:
    """A weight, seen through the dequantization that a quantized model puts before it."""
    producer = value.producer()
    if producer is not None and producer.op_type == "DequantizeLinear" and producer.inputs[0] is not None:
        return ir.convenience.get_const_tensor(producer.inputs[0])
    is_packed = any(node.op_type == "DequantizeLinear" for node in value.consumers())
    return None if is_packed else ir.convenience.get_const_tensor(value)


def data_overview(dataset: Dataset) -> DataOverview:
    samples = tuple(
        SampleSummary(sample.name, sample.label, tuple(itertools.starmap(_summary, sample.feed.items())))
        for sample in itertools.islice(dataset, SHOWN_SAMPLES)
    )
    mistakes = likely_mistakes(dataset)
    return DataOverview(len(dataset), samples, (*dataset.warnings, *mistakes))


def _summary(name: str, array: NDArray[Any]) -> ArraySummary:
    first = tuple(
        f"{value:.4g}" if isinstance(value, float) else str(value) for value in array.flat[:_SHOWN_VALUES].tolist()
    )
    if array.dtype.kind == "O" or not array.size:
        return ArraySummary(name, describe(array.dtype, array.shape), None, None, first)
    with np.errstate(invalid="ignore"):  # a mask may hold both infinities
        mean = float(array.mean(dtype=np.float64))
    return ArraySummary(name, describe(array.dtype, array.shape), (float(array.min()), float(array.max())), mean, first)
