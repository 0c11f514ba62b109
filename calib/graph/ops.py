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


class Kind(Enum):
    CONV = auto()
    CONV_TRANSPOSE = auto()
    LINEAR = auto()
    """Rows times a constant matrix."""
    PRODUCT = auto()
    """Any other matrix product: of two activations, or with a weight that is on the left or not 2-D."""
    TABLE = auto()
    RECURRENT = auto()
    STACK = auto()
    """Matrices in one tensor, such as a mixture's experts, from which a node picks or which an Einsum reads."""


@dataclass(frozen=True)
class OpSpec:
    role: Role
    data_inputs: int | None = 1
    """How many leading inputs carry data. None is all of them."""
    weights: tuple[int, ...] = ()
    """Where a layer's weights can be."""
    kind: Kind | None = None
    """Of a layer. A PRODUCT with one constant matrix on the right counts as LINEAR."""
    channel_axis: Callable[[ir.Node, int, int], int | None] = lambda node, index, rank: 1
    """The axis of output channels in the weight of this rank at this input."""
    is_safe: Callable[[ir.Node], bool] = lambda _: True
    """Whether the integer kernel is right for this node's attributes."""


def _average_pool_is_safe(node: ir.Node) -> bool:
    # ONNX Runtime's integer kernel miscounts an overhanging window, and refuses `dilations`.
    overhangs = attribute(node, "ceil_mode") and attribute(node, "count_include_pad")
    return not overhangs and "dilations" not in node.attributes


def _resize_is_safe(node: ir.Node) -> bool:
    extrapolates = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    return attribute(node, "mode", "nearest") == "nearest" and not extrapolates


def _gemm_axis(node: ir.Node, index: int, rank: int) -> int:
    return index ^ int(bool(attribute(node, "transB" if index else "transA")))


def _matmul_axis(node: ir.Node, index: int, rank: int) -> int | None:
    return rank - 2 + index if rank > 1 else None


def _gather_axis(node: ir.Node, index: int, rank: int) -> int:
    return int(attribute(node, "axis", 0)) % max(rank, 1)


_MOVES = OpSpec(Role.PASS_THROUGH)
_RECURRENT = OpSpec(Role.LAYER, 0, (1, 2), Kind.RECURRENT)

OPS = {
    "Conv": OpSpec(Role.LAYER, 1, (1,), Kind.CONV, lambda node, index, rank: 0),
    "ConvTranspose": OpSpec(Role.LAYER, 1, (1,), Kind.CONV_TRANSPOSE),
    "Gemm": OpSpec(Role.LAYER, 2, (1, 0), Kind.PRODUCT, _gemm_axis),
    "MatMul": OpSpec(Role.LAYER, 2, (1, 0), Kind.PRODUCT, _matmul_axis),
    "Gather": OpSpec(Role.LAYER, 0, (0,), Kind.TABLE, _gather_axis),
    "LSTM": _RECURRENT,
    "GRU": _RECURRENT,
    "RNN": _RECURRENT,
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
