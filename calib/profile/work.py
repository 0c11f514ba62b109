"""Which kernel an op runs on, and how much it gives that kernel to do."""

import math
from collections.abc import Sequence

from calib.profile.rates import Kernel, Work

_BY_KERNEL = {
    Kernel.VIEW: "Reshape Flatten Squeeze Unsqueeze Identity Shape Size Constant If Loop Scan",
    Kernel.COPY: "Concat Split Slice Gather GatherElements GatherND Expand Tile Pad ConstantOfShape Range",
    Kernel.TRANSPOSE: "Transpose DepthToSpace SpaceToDepth",
    Kernel.REORDER: "ReorderInput ReorderOutput",
    Kernel.QUANTIZE: "QuantizeLinear",
    Kernel.DYNAMIC_QUANTIZE: "DynamicQuantizeLinear",
    Kernel.DEQUANTIZE: "DequantizeLinear",
    Kernel.INTEGER_ARITHMETIC: "QLinearAdd QLinearMul QLinearConcat QLinearSigmoid QLinearLeakyRelu",
    Kernel.DIVISION: "Div Sqrt Reciprocal",
    Kernel.SIGMOID: "Sigmoid Tanh Exp Log Elu Selu Softplus Mish QuickGelu",
    Kernel.GELU: "Erf Gelu BiasGelu FastGelu",
    Kernel.SOFTMAX: "Softmax LogSoftmax QLinearSoftmax",
    Kernel.NORM: (
        "LayerNormalization SkipLayerNormalization SimplifiedLayerNormalization SkipSimplifiedLayerNormalization "
        "RMSNormalization InstanceNormalization GroupNormalization EmbedLayerNormalization"
    ),
    Kernel.POOL: "MaxPool AveragePool",
    Kernel.INTEGER_POOL: "NhwcMaxPool QLinearAveragePool QLinearGlobalAveragePool",
    Kernel.REDUCTION: "GlobalAveragePool GlobalMaxPool ReduceMean ReduceSum ReduceMax ReduceMin ReduceL2 ArgMax",
    Kernel.RESIZE: "Resize Upsample",
}
_BY_OP = {op: kernel for kernel, ops in _BY_KERNEL.items() for op in ops.split()}
_ON_INTEGERS = {Kernel.TRANSPOSE: Kernel.INTEGER_TRANSPOSE, Kernel.POOL: Kernel.INTEGER_POOL}
_READS_ALL = {Kernel.POOL, Kernel.INTEGER_POOL, Kernel.REDUCTION, Kernel.ARITHMETIC, Kernel.INTEGER_ARITHMETIC}
# Channels come in fours for ONNX Runtime's direct convolutions. In float, fewer than a block of 8 will do too.
_CHANNEL_GROUP, _CHANNEL_BLOCK = 4, 8


def plain_work(op_type: str, inputs: float, outputs: float, *, integer: bool = False) -> Work:
    """For an op that multiplies no matrices. One that is not known is taken for a pass over its values."""
    kernel = _BY_OP.get(op_type, Kernel.ARITHMETIC)
    kernel = _ON_INTEGERS.get(kernel, kernel) if integer else kernel
    return Work(kernel, inputs * (kernel in _READS_ALL), outputs * (kernel is not Kernel.VIEW))


def conv_work(
    weight: Sequence[int], groups: int, inputs: float, outputs: float, *, integer: bool, dynamic: bool = False
) -> Work:
    """`weight` is the shape of the kernels."""
    is_depthwise = groups == weight[0] > 1 and weight[1] == 1
    if dynamic:
        kernel = Kernel.DYNAMIC_CONV
    elif integer and is_depthwise:
        kernel = Kernel.INTEGER_DEPTHWISE
    elif integer:
        kernel = Kernel.UNEVEN_CONV if weight[1] % _CHANNEL_GROUP or groups > 1 else Kernel.INTEGER_CONV
    elif _is_direct(weight, groups, is_depthwise):
        kernel = Kernel.FLOAT_DEPTHWISE if is_depthwise else Kernel.FLOAT_CONV
    else:
        kernel = Kernel.UNROLLED_DEPTHWISE if is_depthwise else Kernel.UNROLLED_CONV
    return Work(kernel, inputs, outputs, outputs * math.prod(weight[1:]), math.prod(weight))


def transposed_conv_work(weight: Sequence[int], inputs: float, outputs: float) -> Work:
    return Work(Kernel.TRANSPOSED_CONV, inputs, outputs, inputs * math.prod(weight[1:]), math.prod(weight))


def linear_work(rows: float, columns: int, outputs: int, *, integer: bool) -> Work:
    """Rows of `columns` values each, times a constant matrix that gives `outputs` values for each."""
    kernel = Kernel.INTEGER_LINEAR if integer else Kernel.FLOAT_LINEAR
    return Work(kernel, rows * columns, rows * outputs, rows * columns * outputs, columns * outputs)


def recurrent_work(rows: float, steps: float, weights: float, *, integer: bool) -> Work:
    """`rows` are those of all steps, and `weights` those of all gates and directions."""
    kernel = Kernel.INTEGER_STEP if integer else Kernel.FLOAT_STEP
    return Work(kernel, products=rows * weights, weights=steps * weights, calls=steps)


def _is_direct(weight: Sequence[int], groups: int, is_depthwise: bool) -> bool:
    if len(weight) != 4:
        return False
    if groups == 1:
        return weight[1] < _CHANNEL_BLOCK or not weight[1] % _CHANNEL_GROUP
    return not (groups % _CHANNEL_GROUP if is_depthwise else weight[1] % _CHANNEL_BLOCK)
