"""What a quantized graph does with a layer, and which kernel then ran."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from math import isnan, nan

import onnx_ir as ir

from calib.compare.encodings import MOVERS
from calib.compare.layers.matching import Match, is_layer
from calib.compare.results import LayerComparison
from calib.compare.timing import KernelRun, is_integer
from calib.graph.flow import multiplies
from calib.graph.walk import input_of, name_of, op_of, sole_reader, stored
from calib.record import LayerRecord, QuantizationRecord
from calib.targets.qdq import is_weight

_CARRIERS = MOVERS | {"Cast", "Mul", "Sub"}
_STATIC_OPS = ("QLinear", "QGemm")
_REACH = 8
# What ONNX Runtime's optimizers append to the name of a node or tensor when they replace its node.
_APPENDED = re.compile(r"(_token_\d+|_nchwc|_quant|_matmul_nbits|/\w+Fusion/?|_[a-z]+(_[a-z]+)?)$")


def describe_layers(
    matches: Sequence[Match], runs: Sequence[KernelRun], written_names: Collection[str]
) -> list[LayerComparison]:
    """A row for each match, with all that is known without tracing values. The names are those of the file's nodes."""
    kernels = _kernels(matches, runs, written_names)
    rows = []
    for match, run in zip(matches, kernels, strict=True):
        row = LayerComparison(name_of(match.node), match.node.op_type, *_form(match), weights=_weights(match.node))
        rows.append(_run_as(row, run))
    return rows


class RecordedLayers:
    """The quantizer's own layers in a model of one or more graphs, to be matched with the kernels that run."""

    def __init__(self, record: QuantizationRecord | None, graphs: Sequence[ir.Graph], clash_prefix: str = "") -> None:
        """A later graph's layer with the name of an earlier one's is recorded with `clash_prefix`."""
        self.is_own, self._count = record is not None, len(graphs)
        self._parts: list[tuple[list[LayerRecord], dict[str, str]]] = []
        left = list(record.layers) if record else []
        for graph in graphs:
            names = {node.name for node in graph.all_nodes()}
            own = {one.name if one.name in names else one.name.removeprefix(clash_prefix): one for one in left}
            if graph is not graphs[-1]:
                own = {one.name: one for one in left if one.name in names}
            left = [layer for layer in left if layer.name not in own]
            owners = {name: own[owner].name for name, owner in layer_owners(graph, own).items()}
            self._parts.append(([*own.values()], owners))

    def rows(self, kernels: Sequence[Sequence[KernelRun]]) -> tuple[LayerComparison, ...]:
        """From the kernels of one call of each graph."""
        if not self.is_own:
            return tuple(kernels_as_layers([run for runs in kernels[: self._count] for run in runs]))
        parts = zip(self._parts, kernels, strict=False)
        return tuple(row for part, runs in parts for row in recorded_layers(*part, runs))


def with_errors(rows: Sequence[LayerComparison], traced: Sequence[LayerComparison]) -> tuple[LayerComparison, ...]:
    """The rows, each with what tracing found for the layer of its name."""
    found = {layer.name: layer for layer in traced}
    kept = ("op_type", "form", "reason", "kernel", "integer", "time_ms")
    return tuple(replace(found.get(row.name, row), **{name: getattr(row, name) for name in kept}) for row in rows)


def layer_owners(graph: ir.Graph, layers: Collection[str]) -> dict[str, str]:
    """For each name that a kernel of this quantized graph may run under, the layer whose work it does."""
    twins = [node for node in graph.all_nodes() if name_of(node) in layers]
    later = {name: name_of(twin) for twin in twins for name in _later_names(twin)}
    return later | {name_of(twin): name_of(twin) for twin in twins}


def recorded_layers(
    layers: Iterable[LayerRecord], owners: Mapping[str, str], runs: Sequence[KernelRun]
) -> list[LayerComparison]:
    """For a model that is not traced: the quantizer's own layers, each with its kernel."""
    rows = {layer.name: LayerComparison(layer.name, layer.op_type, layer.form, layer.reason) for layer in layers}
    for run in runs:
        name = next((owners[name] for name in _earlier_names(run.node) if name in owners), None)
        if name in rows and _could_run(rows[name].op_type, run.op_type):
            rows[name] = _run_as(rows[name], run)
    return list(rows.values())


def kernels_as_layers(runs: Sequence[KernelRun]) -> list[LayerComparison]:
    """For such a model from another tool, of which only the kernels are known."""
    rows = []
    for run in (run for run in runs if multiplies(run.op_type)):
        form = "weights" if run.op_type == "MatMulNBits" else "dynamic" if run.integer else "float"
        form = "static" if run.op_type.startswith(_STATIC_OPS) else form
        rows.append(_run_as(LayerComparison(run.node, run.op_type, form, f"it ran as {run.op_type}"), run))
    return rows


def _run_as(row: LayerComparison, run: KernelRun | None) -> LayerComparison:
    if run is None:
        return row
    return replace(row, kernel=run.op_type, integer=run.integer, time_ms=None if isnan(run.time_ms) else run.time_ms)


def _weights(node: ir.Node) -> int:
    tensors = (stored(value) for value in node.inputs) if is_layer(node) else ()
    return sum(tensor.size for tensor in tensors if tensor is not None and len(tensor.shape) > 1)


def _form(match: Match) -> tuple[str, str]:
    twin = match.twin
    if not is_layer(match.node):
        if match.probe and match.probe.encoding:
            return "static", f"its result is rounded to {match.probe.encoding.dtype}"
        return "float", "it holds other layers"
    if twin is None:
        return "unknown", "it was not found in the quantized model"
    if twin.op_type.startswith(_STATIC_OPS):
        return "static", f"written as {twin.op_type}"
    if twin.op_type in ("MatMulNBits", "GatherBlockQuantized"):
        return "weights", f"written as {twin.op_type}"
    if is_integer(twin.op_type):
        return "dynamic", f"written as {twin.op_type}"
    kinds = [_origin(input_of(twin, index)) for index in (0, 1)]
    if "activation" in kinds and None not in kinds:
        return "static", "both operands are quantized with fixed parameters"
    if "weight" in kinds:
        return "weights", "only its weights are stored as integers"
    return "float", "one operand is not quantized" if "activation" in kinds else "its operands are not quantized"


def _origin(value: ir.Value | None) -> str | None:
    """Whether an operand comes from a stored integer "weight", from a quantized "activation", or from neither."""
    dequantized = scaled = False
    for _ in range(_REACH):
        if (tensor := stored(value)) is not None:
            return "weight" if dequantized or tensor.dtype.bitwidth <= 8 else None
        node = value.producer() if value else None
        if value and op_of(node) == "GatherElements" and is_weight(value):
            return "weight"  # few bits that are expanded at load
        if node is None or node.op_type not in _CARRIERS | {"DequantizeLinear", "QuantizeLinear"}:
            break
        dequantized |= node.op_type == "DequantizeLinear" and not scaled
        scaled |= node.op_type in ("Mul", "Sub")
        value = input_of(node, 0)
    return "activation" if dequantized else None


def _kernels(
    matches: Sequence[Match], runs: Sequence[KernelRun], written_names: Collection[str]
) -> list[KernelRun | None]:
    twins = {index: m.twin for index, m in enumerate(matches) if m.twin and m.twin.name in written_names}
    owners = {name: index for index, twin in twins.items() for name in _later_names(twin)}
    owners |= {name_of(twin): index for index, twin in twins.items()}
    found: list[KernelRun | None] = [None] * len(matches)
    unclaimed: list[str] = []
    for run in runs:
        index = next((owners[name] for name in _earlier_names(run.node) if name in owners), None)
        if index is not None and _could_run(matches[index].node.op_type, run.op_type):
            found[index] = run
        elif multiplies(run.op_type):
            unclaimed.append(run.op_type)
    # Kernels of unnamed nodes cannot be told apart, but where all of a kind are alike, their type is certain.
    for is_conv in (True, False):
        ops = [op for op in unclaimed if ("Conv" in op) == is_conv]
        kind = (i for i, match in enumerate(matches) if ("Conv" in match.node.op_type) == is_conv)
        missing = [i for i in kind if multiplies(matches[i].node.op_type) and found[i] is None]
        if len(set(ops)) == 1 and len(ops) == len(missing):
            for index in missing:
                found[index] = KernelRun("", ops[0], nan)
    return found


def _could_run(op_type: str, kernel: str) -> bool:
    return multiplies(kernel) if multiplies(op_type) else op_type in kernel


def _later_names(twin: ir.Node) -> Iterator[str]:
    """A fused kernel may be named for any node or tensor that it swallowed."""
    node: ir.Node | None = twin
    for _ in range(_REACH):
        if node is None or not node.outputs or (node is not twin and multiplies(node.op_type)):
            return
        yield from (name_of(node), name_of(node.outputs[0]))
        node = sole_reader(node.outputs[0])


def _earlier_names(name: str) -> Iterator[str]:
    yield name
    while (shorter := _APPENDED.sub("", name)) != name:
        yield (name := shorter)
