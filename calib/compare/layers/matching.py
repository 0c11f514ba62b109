"""Finding each float layer, and its result, in a quantized graph from any tool.

Quantizers rename and merge nodes freely but keep most tensor names, so results are matched first.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx_ir as ir

from calib.compare.encodings import MOVERS, read_encoding, written_encoding
from calib.compare.results import IntegerEncoding
from calib.graph.flow import multiplies
from calib.graph.walk import input_of, name_of, op_of, sole_reader, stored, subgraphs

# Ops that quantizers fold into the layer before them, when their other operands are constants.
_TAIL = {"BatchNormalization", "Add", "Sub", "Mul", "Div", "Relu", "Clip", "Identity"}
RANGE_FINDERS = {"DynamicQuantizeLinear", "ReduceMin", "ReduceMax"}
_OPERATOR_FORM_SUFFIX = "_quantized"
_NEARBY = 32


@dataclass(frozen=True)
class Probe:
    """A float tensor, and the tensor that stands for it in the quantized graph."""

    wanted: ir.Value
    got: ir.Value
    encoding: IntegerEncoding | None
    renamed: bool = False
    """It was found through its node, so each of its channels may have been rescaled."""


@dataclass(frozen=True)
class Match:
    node: ir.Node
    twin: ir.Node | None
    """The node that does its work in the quantized graph."""
    probe: Probe | None


def match_layers(float_graph: ir.Graph, quantized_graph: ir.Graph) -> list[Match]:
    """The layers in order, with any other op whose result is quantized for more than a layer to read."""
    nodes = list(quantized_graph.all_nodes())
    tensors = {name_of(value): value for node in nodes for value in node.outputs if value.name}
    named = {name_of(node): node for node in nodes}
    matches: list[Match] = []
    covered: set[ir.Value] = set()
    for node in _inner_first(float_graph):
        if not node.outputs or node.outputs[0] in covered:
            continue
        tail = list(_tail(node))
        probe = next((_past_clamp(found, tail) for value in tail[::-1] if (found := _probe(value, tensors))), None)
        if is_layer(node):
            twin = (_nearest(probe.got, partial(_same_kind, node)) if probe else None) or _namesake(node, named)
            twin = twin or _as_product(node, named)
            if probe is None and twin and twin.graph is quantized_graph and twin.op_type == node.op_type:
                probe = replace(_rounded(tail[-1], [*_tail(twin)][-1]), renamed=True)
        elif probe and (_holds_layers(node) or _adds_error(node, probe)):
            twin = _nearest(probe.got, partial(_same_kind, node))
        else:
            continue
        if probe:
            covered.update(tail[: tail.index(probe.wanted) + 1])
        matches.append(Match(node, twin, probe if node.graph is float_graph else None))
    return matches


def is_layer(node: ir.Node) -> bool:
    if node.op_type == "Gather":
        table = stored(input_of(node, 0))
        return table is not None and table.dtype.is_floating_point() and len(table.shape) == 2
    return multiplies(node.op_type)


def feeds_a_layer(probe: Probe) -> bool:
    """Whether a layer reads the rounded result, and so would round it even if the layer before were in float."""
    pending = [probe.got]
    while pending:
        for reader in pending.pop().consumers():
            if reader.op_type in MOVERS | {"DequantizeLinear", "QuantizeLinear"}:
                pending += reader.outputs
            elif multiplies(reader.op_type):
                return True
    return False


def _inner_first(graph: ir.Graph) -> Iterator[ir.Node]:
    for node in graph:
        for inner in subgraphs(node):
            yield from _inner_first(inner)
        yield node


def _holds_layers(node: ir.Node) -> bool:
    return any(is_layer(inner) for graph in subgraphs(node) for inner in graph.all_nodes())


def _tail(node: ir.Node) -> Iterator[ir.Value]:
    value = node.outputs[0]
    yield value
    for _ in range(_NEARBY):
        reader = sole_reader(value)
        if reader is None or reader.op_type not in _TAIL:
            return
        if not all(other is None or other is value or _is_constant(other) for other in reader.inputs):
            return
        value = reader.outputs[0]
        yield value


def _is_constant(value: ir.Value) -> bool:
    node = value.producer()
    reshaped = node is not None and node.op_type in MOVERS and all(stored(source) for source in node.inputs)
    return value.is_initializer() or reshaped


def _probe(wanted: ir.Value, tensors: dict[str, ir.Value]) -> Probe | None:
    name = name_of(wanted)
    if (got := tensors.get(name)) is None:
        integers = tensors.get(name + _OPERATOR_FORM_SUFFIX)
        encoding = integers and (written_encoding(integers) or read_encoding(integers, ir.DataType.UINT8))
        return Probe(wanted, integers, encoding) if integers and encoding else None
    return _rounded(wanted, got)


def _rounded(wanted: ir.Value, got: ir.Value) -> Probe:
    """Where the result is quantized this takes the integers: before rounding, a folded Relu has not yet acted."""
    readers, producer = got.consumers(), got.producer()
    if producer is not None and producer.op_type == "DequantizeLinear":
        integers = producer.inputs[0]
    elif len(readers) == 1 and readers[0].op_type == "QuantizeLinear" and not got.is_graph_output():
        integers = readers[0].outputs[0]
    else:
        integers = got
    if integers is not None and integers.graph is got.graph and (encoding := written_encoding(integers)):
        return Probe(wanted, integers, encoding)
    return Probe(wanted, got, None)


def _past_clamp(probe: Probe, tail: list[ir.Value]) -> Probe:
    """Integers that cannot be negative have done the work of a Relu that is gone, whichever name they kept."""
    if probe.encoding is None or probe.wanted is tail[-1]:
        return probe
    following = tail[tail.index(probe.wanted) + 1]
    is_clamped = op_of(following.producer()) in ("Relu", "Clip")
    is_unsigned = probe.encoding.zero_point == (np.iinfo(probe.encoding.dtype).min,)
    return replace(probe, wanted=following) if is_clamped and is_unsigned else probe


def _adds_error(node: ir.Node, probe: Probe) -> bool:
    """A result that only layers read is quantized for their sake, and its error counts as theirs."""
    if probe.encoding is None:
        return False
    return probe.wanted.is_graph_output() or (node.op_type not in MOVERS and not _only_layers_read(probe.wanted))


def _only_layers_read(value: ir.Value) -> bool:
    pending = [value]
    while pending:
        for reader in pending.pop().consumers():
            if reader.op_type in MOVERS:
                pending += reader.outputs
            elif not is_layer(reader) and reader.op_type != "Shape":
                return False
    return True


def _same_kind(node: ir.Node, other: ir.Node) -> bool:
    if not multiplies(node.op_type):
        return node.op_type in other.op_type
    return multiplies(other.op_type) and ("Conv" in node.op_type) == ("Conv" in other.op_type)


def _nearest(value: ir.Value, accepts: Callable[[ir.Node], bool]) -> ir.Node | None:
    pending = deque([value])
    for _ in range(_NEARBY):
        node = pending.popleft().producer() if pending else None
        if node is None or node.op_type in RANGE_FINDERS | {"Shape"}:
            continue
        if accepts(node):
            return node
        if not multiplies(node.op_type):
            pending += (source for source in node.inputs if source is not None and source.producer())
    return None


def _as_product(node: ir.Node, named: dict[str, ir.Node]) -> ir.Node | None:
    """A convolution may be written as a matrix product of its patches."""
    other = named.get(name_of(node))
    return other if other and multiplies(node.op_type) and multiplies(other.op_type) else None


def _namesake(node: ir.Node, named: dict[str, ir.Node]) -> ir.Node | None:
    others = (named.get(name_of(node) + suffix) for suffix in ("", "_quant", "_MatMul_quant"))
    return next((other for other in others if other and _same_kind(node, other)), None)
