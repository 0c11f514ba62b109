"""Finding the layers of a prepared graph, and how each holds its weights."""

import math
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from calib.graph.ops import OPS, OpSpec, Role, role_of
from calib.graph.ops import Kind as Kind
from calib.graph.walk import attribute, constant, input_of, name_of, op_of, operand, other_operand, sole_reader, stored

# Smaller tables are look-ups, such as anchors or class weights, that are read for their exact values.
_LEAST_TABLE_COLUMNS, _LEAST_TABLE_ELEMENTS = 8, 1024
_PICKING = ("Gather", "GatherND", "Slice")


@dataclass(frozen=True)
class Weight:
    index: int
    """Which input of the node it is."""
    source: ir.Value
    transposed: bool
    """Whether the node reads `source` through a Transpose."""
    axis: int | None
    """The axis of `source` that can have a scale for each index."""
    is_stack: bool = False
    """If so, each index of the axes before `axis` has scales of its own."""

    @property
    def array(self) -> NDArray[Any]:
        array = constant(self.source)
        assert array is not None
        return array

    @property
    def shape(self) -> tuple[int, ...]:
        assert self.source.const_value is not None
        return tuple(self.source.const_value.shape.numpy())

    @property
    def dtype(self) -> ir.DataType:
        assert self.source.const_value is not None
        return self.source.const_value.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def scale_shape(self) -> tuple[int, ...]:
        """In which the scales broadcast against `source`."""
        if self.axis is None:
            return ()
        return *self.shape[0 if self.is_stack else self.axis : self.axis + 1], *[1] * (len(self.shape) - 1 - self.axis)


@dataclass(frozen=True, eq=False)
class Layer:
    node: ir.Node
    kind: Kind
    weights: tuple[Weight, ...]
    activations: tuple[int, ...]
    """The inputs of the node that an integer kernel would take as integers."""
    bias: ir.Value | None
    """A constant with one number for each output channel."""
    bias_add: ir.Node | None
    """The node that adds it, where that is not the layer's own."""
    obstacle: str | None
    """Why the layer can only stay as it is."""

    @property
    def name(self) -> str:
        return name_of(self.node)

    @property
    def inputs(self) -> list[ir.Value]:
        return [operand(self.node, index) for index in self.activations]

    @property
    def result(self) -> ir.Value:
        return (self.bias_add or self.node).outputs[0]

    @property
    def groups(self) -> int:
        return int(attribute(self.node, "group", 1))

    @property
    def is_depthwise(self) -> bool:
        is_grouped = self.kind is Kind.CONV and bool(self.weights) and self.groups > 1
        return is_grouped and self.input_channels == self.output_channels == self.groups

    @property
    def takes_bias(self) -> bool:
        """Whether it has a constant bias, or could be given one at no cost."""
        if self.kind not in (Kind.CONV, Kind.LINEAR):
            return False
        return self.bias is not None or (op_of(self.node) != "MatMul" and input_of(self.node, 2) is None)

    @property
    def input_channels(self) -> int:
        """For a CONV or LINEAR layer, as is `output_channels`."""
        weight = self.weights[0]
        return weight.shape[1 - (weight.axis or 0)] * self.groups

    @property
    def output_channels(self) -> int:
        return self.weights[0].shape[self.weights[0].axis or 0]


def find_layers(model: ir.Model) -> list[Layer]:
    found = (_as_stack(node) or (role_of(node) is Role.LAYER and _as_layer(node)) for node in model.graph.all_nodes())
    return [layer for layer in found if layer]


def _as_stack(node: ir.Node) -> Layer | None:
    for index in range(len(node.inputs) if op_of(node) == "Einsum" else op_of(node) in _PICKING):
        tensor = stored(node.inputs[index])
        least_rank = 2 if op_of(node) == "Slice" else 3  # which can also cut matrices that stand end to end
        if tensor is None or len(tensor.shape) < least_rank or tensor.dtype != ir.DataType.FLOAT:
            continue
        weight = Weight(index, operand(node, index), False, len(tensor.shape) - 2, is_stack=True)
        if _is_large(weight) and _is_multiplied(node):
            return Layer(node, Kind.STACK, (weight,), (), None, None, None)
    return None


def _is_multiplied(node: ir.Node) -> bool:
    """Whether it is a product, or only moves values on their way into one."""
    if op_of(node) in ("MatMul", "Gemm", "Einsum"):
        return True
    moves = op_of(node) in _PICKING or role_of(node) is Role.PASS_THROUGH
    return moves and any(_is_multiplied(reader) for value in node.outputs for reader in value.consumers())


def _as_layer(node: ir.Node) -> Layer | None:
    spec = OPS[op_of(node)]
    weights = tuple(weight for index in spec.weights if (weight := weight_at(node, index)))
    kind = _kind(spec, weights)
    if kind is Kind.TABLE and not (weights and _is_table(weights[0])):
        return None
    positions = {weight.index for weight in weights}
    activations = tuple(index for index in range(spec.data_inputs or 0) if index not in positions)
    obstacle = _obstacle(node, kind, weights, activations)
    bias, bias_add = (None, None) if obstacle else _bias(node, kind, weights)
    return Layer(node, kind, weights, activations, bias, bias_add, obstacle)


def weight_at(node: ir.Node, index: int) -> Weight | None:
    source = operand(node, index)
    turn = source.producer()
    transposed = turn is not None and op_of(turn) == "Transpose" and tuple(attribute(turn, "perm", (1, 0))) == (1, 0)
    if turn is not None and transposed:
        source = operand(turn, 0)
    tensor = stored(source)
    if tensor is None or (transposed and len(tensor.shape) != 2):
        return None
    axis = OPS[op_of(node)].channel_axis(node, index, len(tensor.shape))
    return Weight(index, source, transposed, 1 - axis if transposed and axis is not None else axis)


def _kind(spec: OpSpec, weights: tuple[Weight, ...]) -> Kind:
    assert spec.kind is not None
    is_linear = len(weights) == 1 and weights[0].index == 1 and len(weights[0].shape) == 2
    return Kind.LINEAR if spec.kind is Kind.PRODUCT and is_linear else spec.kind


def _is_table(weight: Weight) -> bool:
    if len(weight.shape) != 2 or weight.transposed or weight.dtype != ir.DataType.FLOAT:
        return False
    return weight.axis == 0 and _is_large(weight)


def _is_large(weight: Weight) -> bool:
    return weight.shape[-1] >= _LEAST_TABLE_COLUMNS and weight.size >= _LEAST_TABLE_ELEMENTS


def _obstacle(node: ir.Node, kind: Kind, weights: tuple[Weight, ...], activations: tuple[int, ...]) -> str | None:
    if any(_is_stored_narrow(operand(node, index)) for index in OPS[op_of(node)].weights):
        return "it is already quantized"
    if not weights and kind is not Kind.PRODUCT:
        return "its weights are computed at run time"
    if kind is Kind.PRODUCT and not activations:
        return "both of its operands are constants"
    if any(not weight.size for weight in weights):
        return "its weights are empty"
    dtypes: set[ir.DataType | None] = {weight.dtype for weight in weights} or {
        value.dtype for value in (*node.inputs, *node.outputs) if value
    }
    if ir.DataType.FLOAT not in dtypes:
        known = next((dtype for dtype in dtypes if dtype is not None), None)
        return "its type is not known" if known is None else f"it computes in {known.name.lower()}, not float32"
    return None


def _is_stored_narrow(value: ir.Value) -> bool:
    """Whether a value is integers turned back into floats, as by this or another quantizer."""
    while (node := value.producer()) is not None and op_of(node) in ("Mul", "Sub", "Transpose", "Reshape"):
        value = operand(node, 0)
    if node is not None and op_of(node) == "Cast":
        tensor = stored(node.inputs[0])
        return tensor is not None and tensor.dtype.is_integer()
    return node is not None and node.op_type == "DequantizeLinear"


def _bias(node: ir.Node, kind: Kind, weights: tuple[Weight, ...]) -> tuple[ir.Value | None, ir.Node | None]:
    if kind not in (Kind.CONV, Kind.LINEAR):
        return None, None
    add = sole_reader(node.outputs[0]) if node.op_type == "MatMul" else None
    bias = other_operand(add, node.outputs[0]) if add is not None and op_of(add) == "Add" else input_of(node, 2)
    tensor = stored(bias)
    if tensor is None or tensor.shape.numpy() != (weights[0].shape[weights[0].axis or 0],):
        return None, None
    return bias, add
