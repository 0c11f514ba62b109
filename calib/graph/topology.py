"""Which tensors of a graph could be integers, whatever the plan or the target."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from calib.graph.layers import Kind, Layer, find_layers
from calib.graph.ops import OPS, Role, data_inputs, role_of
from calib.graph.walk import constant, input_of, name_of, op_of, sole_reader
from calib.numerics.schemes import Range


@dataclass(frozen=True)
class Channels:
    axis: int
    """1 for a convolution's tensor, -1 for a matrix product's."""
    count: int
    rank: int | None


def clamp_bounds(node: ir.Node | None) -> Range | None:
    """The interval that a Relu or Clip keeps, if it is constant and holds zero, as every quantized range does."""
    if node is None or role_of(node) is not Role.CLAMP:
        return None
    if op_of(node) == "Relu":
        return Range(0, np.inf)
    bounds = []
    for index, default in ((1, -np.inf), (2, np.inf)):
        array = np.array(default) if input_of(node, index) is None else constant(node.inputs[index])
        if array is None or array.size != 1:
            return None
        bounds.append(float(array.item()))
    return Range(*bounds) if bounds[0] <= 0 <= bounds[1] else None


def past_clamp(value: ir.Value) -> ir.Value:
    """Where an integer kernel's result is quantized: behind its Relu or Clip, if it has one."""
    reader = sole_reader(value)
    return reader.outputs[0] if reader is not None and clamp_bounds(reader) else value


def connector_outputs(node: ir.Node) -> list[ir.Value]:
    return [past_clamp(node.outputs[0])] if role_of(node) is Role.REQUANTIZING else list(node.outputs)


def joining_nodes(candidates: Iterable[ir.Node], made: set[ir.Value], wanted: set[ir.Value]) -> list[ir.Node]:
    """The candidates that lead from integers that kernels make to integers that kernels want, with no float between."""
    made, wanted, reachable = set(made), set(wanted), []
    for node in candidates:
        inputs = data_inputs(node)
        if any(value in made for value in inputs) and all(value in made or value in wanted for value in inputs):
            made.update(connector_outputs(node))
            reachable.append(node)
    joining = []
    for node in reversed(reachable):
        if any(value in wanted for value in connector_outputs(node)):
            wanted.update(data_inputs(node))
            joining.append(node)
    return joining[::-1]


class Topology:
    """The layers of a prepared model, the nodes that could join them, and the tensors that need statistics."""

    def __init__(self, model: ir.Model, *, every_tensor: bool = False) -> None:
        """With `every_tensor`, statistics are wanted for all float tensors, as a model with no float node needs."""
        self.model, self.every_tensor = model, every_tensor
        self.layers = find_layers(model)
        self.multiplying = [layer for layer in self.layers if layer.activations and not layer.obstacle]
        self.connectors = joining_nodes(
            (node for node in model.graph.all_nodes() if _may_connect(node)),
            {past_clamp(layer.result) for layer in self.multiplying},
            {value for layer in self.multiplying for value in layer.inputs},
        )

    @cached_property
    def sharers(self) -> dict[ir.Value, list[Layer]]:
        """The layers that read each weight."""
        sharers = defaultdict(list)
        for layer in self.layers:
            for weight in layer.weights:
                sharers[weight.source].append(layer)
        return sharers

    @cached_property
    def readers(self) -> dict[ir.Value, list[Layer]]:
        """The layers that multiply each tensor."""
        readers = defaultdict(list)
        for layer in self.multiplying:
            for value in dict.fromkeys(layer.inputs):
                readers[value].append(layer)
        return dict(readers)

    @cached_property
    def writers(self) -> dict[ir.Value, Layer]:
        return {past_clamp(layer.result): layer for layer in self.multiplying}

    @cached_property
    def channels(self) -> dict[ir.Value, Channels]:
        """The tensors whose channels are worth statistics of their own."""
        found: dict[ir.Value, Channels] = {}
        for value, layer in self.writers.items():
            if layer.kind is Kind.CONV:
                found[value] = Channels(1, layer.output_channels, len(layer.weights[0].shape))
        for layer in self.multiplying:
            if layer.kind in (Kind.CONV, Kind.LINEAR):
                found.setdefault(layer.inputs[0], input_layout(layer))
        return found

    @cached_property
    def hooks(self) -> dict[str, ir.Value]:
        """The tensors to gather statistics for, by name and in the graph's order."""
        graph = self.model.graph
        hooked = {*self.writers, *map(self.measured_at, self.readers)}
        hooked.update(past_clamp(node.outputs[0]) for node in self.connectors if role_of(node) is Role.REQUANTIZING)
        hooked.update(value for value in (*graph.inputs, *graph.outputs) if is_float_tensor(value))
        if self.every_tensor:
            hooked.update(v for node in graph for v in node.outputs if is_float_tensor(v) and self.may_cross(v))
        inputs = [value for inner in self.model.graphs() for value in inner.inputs]
        ordered = [*inputs, *(value for node in graph.all_nodes() for value in node.outputs)]
        return {name_of(value): value for value in ordered if value in hooked}

    def measured_at(self, value: ir.Value) -> ir.Value:
        """The hooked tensor that holds the same numbers as `value`."""
        source = value
        while source not in self.channels and (node := source.producer()) and op_of(node) in ("Reshape", "Transpose"):
            source = data_inputs(node)[0]
            if source in self.writers:
                return source
        return value

    def may_cross(self, value: ir.Value) -> bool:
        """Whether the graph can be cut at a value without parting a layer from its bias, clamp or weight."""
        return value not in self._inner_values

    @cached_property
    def _inner_values(self) -> set[ir.Value | None]:
        inner: set[ir.Value | None] = {
            value for layer in self.multiplying for value in (*layer.node.outputs, layer.result)
        }
        inner.update(layer.node.inputs[weight.index] for layer in self.layers for weight in layer.weights)
        return inner - set(self.writers)


def input_layout(layer: Layer) -> Channels:
    if layer.kind is Kind.CONV:
        return Channels(1, layer.input_channels, len(layer.weights[0].shape))
    return Channels(-1, layer.input_channels, None)


def is_float_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.dtype == ir.DataType.FLOAT


def _may_connect(node: ir.Node) -> bool:
    return role_of(node) in (Role.REQUANTIZING, Role.PASS_THROUGH) and OPS[op_of(node)].is_safe(node)
