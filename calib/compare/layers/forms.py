"""What a quantized graph does with a layer, and which kernel then ran."""

import re
from collections.abc import Collection, Iterator, Sequence

import onnx_ir as ir

from calib.compare.encodings import MOVERS
from calib.compare.layers.matching import Match, is_layer
from calib.compare.results import LayerComparison
from calib.compare.timing import KernelRun, is_integer
from calib.graph.flow import multiplies
from calib.graph.walk import input_of, name_of, sole_reader, stored

_CARRIERS = MOVERS | {"Cast", "Mul", "Sub"}
_REACH = 8
# What ONNX Runtime's optimizers append to the name of a node or tensor when they replace its node.
_APPENDED = re.compile(r"(_token_\d+|_nchwc|_quant|_matmul_nbits|/\w+Fusion/?|_[a-z]+(_[a-z]+)?)$")


def describe_layers(
    matches: Sequence[Match], runs: Sequence[KernelRun], written_names: Collection[str]
) -> list[LayerComparison]:
    """A row for each match, with all that is known without tracing values. The names are those of the file's nodes."""
    kernels = _kernels(matches, runs, written_names)
    rows = []
    for match, (kernel, time_ms) in zip(matches, kernels, strict=True):
        form, reason = _form(match)
        integer = kernel is not None and is_integer(kernel)
        rows.append(LayerComparison(name_of(match.node), match.node.op_type, form, reason, kernel, integer, time_ms))
    return rows


def _form(match: Match) -> tuple[str, str]:
    twin = match.twin
    if not is_layer(match.node):
        if match.probe and match.probe.encoding:
            return "static", f"its result is rounded to {match.probe.encoding.dtype}"
        return "float", "it holds other layers"
    if twin is None:
        return "unknown", "it was not found in the quantized model"
    if twin.op_type.startswith(("QLinear", "QGemm")):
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
        if node is None or node.op_type not in _CARRIERS | {"DequantizeLinear", "QuantizeLinear"}:
            break
        dequantized |= node.op_type == "DequantizeLinear" and not scaled
        scaled |= node.op_type in ("Mul", "Sub")
        value = input_of(node, 0)
    return "activation" if dequantized else None


def _kernels(
    matches: Sequence[Match], runs: Sequence[KernelRun], written_names: Collection[str]
) -> list[tuple[str | None, float | None]]:
    twins = {index: m.twin for index, m in enumerate(matches) if m.twin and m.twin.name in written_names}
    owners = {name: index for index, twin in twins.items() for name in _later_names(twin)}
    owners |= {name_of(twin): index for index, twin in twins.items()}
    found: list[tuple[str | None, float | None]] = [(None, None)] * len(matches)
    unclaimed: list[str] = []
    for run in runs:
        index = next((owners[name] for name in _earlier_names(run.node) if name in owners), None)
        if index is not None and _could_run(matches[index].node, run.op_type):
            found[index] = run.op_type, run.time_ms
        elif multiplies(run.op_type):
            unclaimed.append(run.op_type)
    # Kernels of unnamed nodes cannot be told apart, but where all of a kind are alike, their type is certain.
    for is_conv in (True, False):
        ops = [op for op in unclaimed if ("Conv" in op) == is_conv]
        kind = (i for i, match in enumerate(matches) if ("Conv" in match.node.op_type) == is_conv)
        missing = [i for i in kind if multiplies(matches[i].node.op_type) and found[i][0] is None]
        if len(set(ops)) == 1 and len(ops) == len(missing):
            for index in missing:
                found[index] = ops[0], None
    return found


def _could_run(node: ir.Node, kernel: str) -> bool:
    return multiplies(kernel) if multiplies(node.op_type) else node.op_type in kernel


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
