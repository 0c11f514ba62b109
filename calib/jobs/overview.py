"""What a model needs and holds, and what the first samples of a data set become."""

import itertools
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from calib.data.checks import likely_mistakes
from calib.data.open import open_dataset
from calib.data.options import DataOptions
from calib.data.signature import TensorSpec, describe, fed_inputs, image_layout, tensor_spec
from calib.data.supplied import is_cache
from calib.errors import flag_of
from calib.files import total_size
from calib.graph.files import load_model, model_files

SHOWN_SAMPLES = 3
_SHOWN_VALUES = 6


@dataclass(frozen=True)
class Port:
    """An input or an output."""

    name: str
    type: str


@dataclass(frozen=True)
class Layer:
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
    label: int | None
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
    layers: tuple[Layer, ...]
    """The nodes that read a matrix or kernel of weights, in the graph's order."""
    command: str
    """Words in capitals are for the user to fill in."""
    data: DataOverview | None


def overview(model: Path, data: Path | None = None, options: DataOptions | None = None) -> Overview:
    graph, options = load_model(model), options or DataOptions()
    nodes = [*graph.graph.all_nodes(), *(node for body in graph.functions.values() for node in body.all_nodes())]
    has_data = data is not None or options.loader is not None
    flags = _given_flags(data, options) if has_data else _likely_flags(graph)
    return Overview(
        file_bytes=total_size(model_files(model, graph)),
        opset=graph.opset_imports.get(""),
        inputs=tuple(map(_port, fed_inputs(graph))),
        outputs=tuple(map(_port, graph.graph.outputs)),
        op_counts=dict(Counter(node.op_type for node in nodes if node.op_type != "Constant").most_common()),
        layers=tuple(layer for node in nodes if (layer := _layer(node))),
        command=shlex.join(["calib", "run", str(model), *flags]),
        data=_data_overview(data, model, options, graph) if has_data else None,
    )


def _port(value: ir.Value) -> Port:
    spec = tensor_spec(value)
    return Port(value.name or "", describe(spec.dtype, spec.shape) if spec else str(value.type or "not stated"))


def _layer(node: ir.Node) -> Layer | None:
    tensors = [tensor for value in node.inputs if value and (tensor := _stored(value)) is not None]
    if not any(sum(size > 1 for size in tensor.shape.numpy()) > 1 for tensor in tensors):
        return None
    return Layer(node.name or "", node.op_type, sum(tensor.size for tensor in tensors))


def _stored(value: ir.Value) -> ir.TensorProtocol | None:
    """A weight, seen through the dequantization that a quantized model puts before it."""
    producer = value.producer()
    if producer is not None and producer.op_type == "DequantizeLinear" and producer.inputs[0] is not None:
        return ir.convenience.get_const_tensor(producer.inputs[0])
    is_packed = any(node.op_type == "DequantizeLinear" for node in value.consumers())
    return None if is_packed else ir.convenience.get_const_tensor(value)


def _likely_flags(graph: ir.Model) -> list[str]:
    """Flags for the kind of data that the inputs' names and shapes point to."""
    specs = [spec for value in fed_inputs(graph) if (spec := tensor_spec(value)) and not is_cache(spec)]
    outputs = [spec for value in graph.graph.outputs if (spec := tensor_spec(value))]
    states = {spec.name: output for spec in specs[1:] if (output := _next_state(spec, outputs))}
    scalars = [spec.name for spec in specs[1:] if spec.shape == () and spec.name not in states]
    fed = [spec for spec in specs if spec.name not in states and spec.name not in scalars]
    flags = ["--data", "DATA"]
    if any(re.search("ids|token", spec.name) and spec.dtype.kind == "i" for spec in fed):
        flags = ["--data", "TEXTS.txt", "--tokenizer", "tokenizer.json"]
    elif len(fed) == 1 and len(fed[0].shape or ()) == 4 and (layout := image_layout(fed[0])):
        flags = ["--data", "IMAGES"] + ([] if fed[0].dtype == np.uint8 else ["--preprocess", "PRESET"])
        flags += [] if layout.height and layout.width else ["--size", "HEIGHTxWIDTH"]
    elif len(fed) == 1 and re.search(r"audio|wav|speech|input_values|\bsr\b", " ".join([fed[0].name, *scalars])):
        flags = ["--data", "RECORDINGS", "--sample-rate", "HZ"]
        flags += ["--window", "SAMPLES"] if states and fed[0].fixed(-1) is None else []
    flags += [word for name in scalars for word in ("--input", f"{name}=VALUE")]
    return flags + [word for name, output in states.items() for word in ("--state", f"{output}={name}")]


def _next_state(spec: TensorSpec, outputs: Sequence[TensorSpec]) -> str | None:
    """The output that is named like this input, as stateN is like state, or h_out like h_in."""
    stem = re.escape(spec.name.removesuffix("_in").removeprefix("in_").removesuffix("0"))
    pattern = re.compile(rf"(new_|next_|out_)?{stem}_?(n|out|next|new)?", re.IGNORECASE)
    return next((output.name for output in outputs if pattern.fullmatch(output.name)), None)


def _given_flags(data: Path | None, options: DataOptions) -> list[str]:
    """The flags that repeat these options."""
    words = [] if data is None else ["--data", str(data)]
    for field, value in vars(options).items():
        flag = flag_of(field)
        if value is True:
            words.append(flag)
        elif field in ("inputs", "state"):
            words += [word for pair in value for word in (flag.removesuffix("s"), "=".join(pair))]
        elif field in ("columns", "text_columns"):
            words += [word for column in value for word in (flag.removesuffix("s"), column)]
        elif isinstance(value, tuple):
            words += [flag, ("x" if field == "size" else ",").join(map(str, value))]
        elif value is not None and value is not False:
            words += [flag, str(value)]
    return words


def _data_overview(data: Path | None, model: Path, options: DataOptions, graph: ir.Model) -> DataOverview:
    dataset = open_dataset(data, model, options, graph=graph)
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
