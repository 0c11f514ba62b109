"""What is known of each op. One that has no row here passes through untouched."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

import onnx_ir as ir

from calib.graph.walk import attribute, op_of


class Role(Enum):
    LAYER = auto()
    """Holds weights or multiplies matrices. Quantization starts from these."""
    REQUANTIZING = auto()
    """Has an integer kernel whose output has parameters of its own."""
    PASS_THROUGH = auto()
    """Moves or selects integers, so its output keeps its input's parameters."""
    CLAMP = auto()
    """Vanishes into the range of the quantizer behind it."""


@dataclass(frozen=True)
class OpSpec:
    role: Role
    data_inputs: int | None = 1
    """How many leading inputs carry data. None is all of them."""
    weights: tuple[int, ...] = ()
    """Where a layer's weights can be."""
    is_safe: Callable[[ir.Node], bool] = lambda _: True
    """Whether the integer kernel is right for this node's attributes."""


def _average_pool_is_safe(node: ir.Node) -> bool:
    # ONNX Runtime's integer kernel miscounts an overhanging window, and refuses `dilations`.
    overhangs = attribute(node, "ceil_mode") and attribute(node, "count_include_pad")
    return not overhangs and "dilations" not in node.attributes


def _resize_is_safe(node: ir.Node) -> bool:
    extrapolates = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    return attribute(node, "mode", "nearest") == "nearest" and not extrapolates


_MOVES = OpSpec(Role.PASS_THROUGH)

OPS = {
    "Conv": OpSpec(Role.LAYER, weights=(1,)),
    "ConvTranspose": OpSpec(Role.LAYER, weights=(1,)),
    "Gemm": OpSpec(Role.LAYER, 2, weights=(1, 0)),
    "MatMul": OpSpec(Role.LAYER, 2, weights=(1, 0)),
    "Gather": OpSpec(Role.LAYER, 0, weights=(0,)),
    "LSTM": OpSpec(Role.LAYER, 0, weights=(1, 2)),
    "GRU": OpSpec(Role.LAYER, 0, weights=(1, 2)),
    "RNN": OpSpec(Role.LAYER, 0, weights=(1, 2)),
    "Add": OpSpec(Role.REQUANTIZING, 2),
    "Mul": OpSpec(Role.REQUANTIZING, 2),
    "Concat": OpSpec(Role.REQUANTIZING, None),
    "AveragePool": OpSpec(Role.REQUANTIZING, is_safe=_average_pool_is_safe),
    "GlobalAveragePool": OpSpec(Role.REQUANTIZING),
    "Sigmoid": OpSpec(Role.REQUANTIZING),
    "LeakyRelu": OpSpec(Role.REQUANTIZING),
    "MaxPool": OpSpec(Role.PASS_THROUGH, is_safe=lambda node: len(node.outputs) == 1),
    "Resize": OpSpec(Role.PASS_THROUGH, is_safe=_resize_is_safe),
    "DepthToSpace": _MOVES,
    "Flatten": _MOVES,
    "Reshape": _MOVES,
    "Slice": _MOVES,
    "Split": _MOVES,
    "Squeeze": _MOVES,
    "Transpose": _MOVES,
    "Unsqueeze": _MOVES,
    "Relu": OpSpec(Role.CLAMP),
    "Clip": OpSpec(Role.CLAMP),
}

ANY_LAYOUT = frozenset(
    {"Add", "Sub", "Mul", "Div", "Relu", "Clip", "LeakyRelu", "PRelu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish"}
    | {"Erf", "Gelu", "Elu", "Mish", "Softplus", "Concat", "Resize", "MaxPool", "AveragePool", "GlobalAveragePool"}
)
"""Ops that run in whichever memory layout the convolutions around them use."""


def role_of(node: ir.Node | None) -> Role | None:
    spec = OPS.get(op_of(node))
    return spec.role if spec else None


def data_inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs[: OPS[op_of(node)].data_inputs] if value is not None]
