"""Models that run each kind of kernel at several sizes.

As in a real model, each kernel reads values that were just written. The large ones read weights that the others have
pushed out of the cache. The small ones have a model of their own, which stays in the cache as a small real one does.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from calib.graph.edit import Editor
from calib.runtime.session import PackedModel, pack

_VENDOR = "com.microsoft"
SCAFFOLD = "scaffold/"
"""Starts the names of the nodes that only feed a probe or take its result."""
_SCAFFOLD_OPS = ("Slice", "Reshape", "Neg", "Gather", "Cast")
FEED = {"values": np.random.default_rng(0).standard_normal(1 << 21, np.float32)}

Sizes = Sequence[tuple[int, ...]]
_SMALL = 2
"""The first entries of each list of sizes."""
# Input channels, output channels, side of the input, side of the kernel, stride.
_CONVS: Sizes = (
    *((64, 16, 1, 1, 1), (16, 16, 16, 1, 1), (16, 64, 96, 1, 1), (64, 16, 96, 1, 1), (48, 48, 40, 1, 1)),
    *((128, 256, 28, 1, 1), (384, 96, 20, 1, 1), (768, 768, 12, 1, 1), (1024, 1024, 6, 1, 1), (512, 512, 1, 1, 1)),
    *((32, 32, 64, 3, 1), (96, 192, 48, 3, 2), (128, 128, 24, 3, 1), (384, 384, 8, 3, 1)),
)
_UNEVEN_CONVS: Sizes = (
    *((6, 24, 1, 1, 1), (3, 8, 32, 3, 2), (3, 16, 192, 3, 2), (3, 48, 128, 7, 2), (3, 256, 128, 16, 16)),
    *((18, 32, 48, 3, 1), (58, 58, 28, 1, 1)),
)
# Channels, side of the input, side of the kernel, stride.
_DEPTHWISE: Sizes = (
    *((16, 4, 3, 1), (48, 12, 5, 1), (32, 96, 3, 1), (64, 64, 3, 2), (96, 16, 5, 1)),
    *((192, 32, 3, 1), (256, 24, 5, 1), (512, 12, 5, 2)),
)
# Input channels, output channels, length of the input, length of the kernel, stride.
_SIGNAL_CONVS: Sizes = (
    *((8, 8, 32, 3, 1), (32, 32, 100, 3, 1), (1, 128, 8000, 10, 5), (64, 64, 2000, 3, 1)),
    *((256, 256, 800, 3, 2), (512, 512, 50, 5, 1)),
)
# Rows, columns, outputs.
_LINEARS: Sizes = (
    *((1, 32, 8), (64, 128, 128), (1, 768, 1024), (8, 512, 2048), (16, 1024, 512), (32, 512, 1536)),
    *((64, 2048, 512), (48, 128, 4096), (256, 512, 1024), (256, 1024, 256), (1024, 64, 256)),
)
# Matrices, rows, columns, outputs.
_PRODUCTS: Sizes = (
    (2, 4, 16, 4),
    (8, 16, 64, 16),
    (8, 64, 32, 64),
    (8, 256, 64, 256),
    (8, 256, 256, 64),
    (8, 1, 64, 1024),
)
# Steps, rows in each, size of the input and of the state.
_RECURRENT: Sizes = (32, 1, 32), (64, 1, 64), (32, 1, 256), (16, 8, 128), (64, 1, 128)
_TENSORS: Sizes = (1, 16, 4, 4), (1, 64, 16, 16), (1, 192, 24, 24), (1, 48, 72, 72), (1, 96, 60, 60)


def probe_models(*, signed: bool) -> list[PackedModel]:
    """The small one, then the large. `signed` is for a CPU whose fast kernels take int8 activations."""
    return [_probe_model(part, np.int8 if signed else np.uint8) for part in (slice(_SMALL), slice(_SMALL, None))]


def _probe_model(part: slice, activations: type[np.integer[Any]]) -> PackedModel:
    probes = _Probes(activations)
    for inputs, outputs, side, size, stride in (*_CONVS[part], *_UNEVEN_CONVS[part]):
        probes.conv((1, inputs, side, side), (outputs, inputs, size, size), stride)
    for channels, side, size, stride in _DEPTHWISE[part]:
        probes.conv((1, channels, side, side), (channels, 1, size, size), stride)
    for inputs, outputs, length, size, stride in _SIGNAL_CONVS[part]:
        probes.signal_convs(inputs, outputs, length, size, stride)
    for sizes in _LINEARS[part]:
        probes.linear(*sizes)
    for stacked in _PRODUCTS[part]:
        probes.product(*stacked)
    for sizes in _RECURRENT[part]:
        probes.recurrent(*sizes)
    for shape in _TENSORS[part]:
        probes.plain_ops(shape)
    return pack(probes.model)


class _Probes:
    def __init__(self, activations: type[np.integer[Any]]) -> None:
        self._source = ir.val("values", ir.DataType.FLOAT, FEED["values"].shape)
        self._graph = ir.Graph([self._source], [], nodes=[], opset_imports={"": 17, _VENDOR: 1}, name="probes")
        self.model = ir.Model(self._graph, ir_version=8)
        self._editor, self._random, self._taken = Editor(self.model), np.random.default_rng(0), 0
        self._scale = np.float32(0.05)
        self._encoding = self._scale, activations(np.iinfo(activations).min + 128)

    def op(self, op_type: str, *inputs: Any, domain: str = "", outputs: int = 1, **attributes: Any) -> ir.Value:
        """An input that is no value is made a constant."""
        given = [v if v is None or isinstance(v, ir.Value) else self._editor.constant("c", np.array(v)) for v in inputs]
        node = self._editor.node(self._graph, op_type, given, outputs=outputs, **attributes)
        node.domain = domain
        node.name = f"{SCAFFOLD}{node.name}" if op_type in _SCAFFOLD_OPS else node.name
        return node.outputs[0]

    def values(self, shape: Sequence[int]) -> ir.Value:
        """Each starts at another place and passes an op, so that the runtime finds nothing to share or to move."""
        self._taken += 1
        flat = self.op("Slice", self._source, [self._taken], [self._taken + math.prod(shape)])
        return self.op("Neg", self.op("Reshape", flat, shape))

    def end(self, value: ir.Value) -> None:
        """A small output, so that the kernel's own is held in memory that is used again."""
        first = self.op("Gather", self.op("Reshape", value, [-1]), 0)
        result = self.op("Cast", first, to=ir.DataType.FLOAT)
        result.type = ir.TensorType(ir.DataType.FLOAT)
        self._graph.outputs.append(result)

    def conv(self, shape: Sequence[int], weight: Sequence[int], stride: int) -> None:
        layout: dict[str, Any] = {
            "group": shape[1] // weight[1],
            "strides": [stride] * 2,
            "pads": [weight[2] // 2 * (weight[2] % 2)] * 4,
        }
        bias = np.ones(weight[0], np.int32)
        self.end(self.op("Relu", self.op("Conv", self.values(shape), self._floats(weight), np.float32(bias), **layout)))
        inputs = self._quantized(shape), *self._encoding, *self._integers(weight, weight[0]), *self._encoding, bias
        self.end(self.op("DequantizeLinear", self.op("QLinearConv", *inputs, **layout), *self._encoding))

    def signal_convs(self, inputs: int, outputs: int, length: int, size: int, stride: int) -> None:
        shape, weight = (1, inputs, length), (outputs, inputs, size)
        self.end(self.op("Conv", self.values(shape), self._floats(weight), strides=[stride]))
        short = (1, outputs, length // stride)
        self.end(self.op("Conv", self.values(short), self._floats((outputs, 1, 3 * size)), group=outputs))
        self.end(self.op("ConvTranspose", self.values(short), self._floats(weight), strides=[stride]))
        unsigned = self.op("QuantizeLinear", self.values(shape), self._scale)
        self.end(self.op("ConvInteger", unsigned, self._random.integers(0, 256, weight, np.uint8), strides=[stride]))

    def linear(self, rows: int, columns: int, outputs: int) -> None:
        shape, weight = (1, rows, columns), (columns, outputs)
        self.end(self.op("MatMul", self.values(shape), self._floats(weight)))
        codes, scales, zeros = self._integers(weight, outputs)
        inputs = self._quantized(shape), codes, self._scale, scales, self._encoding[1], zeros
        self.end(self.op("MatMulIntegerToFloat", *inputs, domain=_VENDOR))
        blocks = self._random.integers(0, 256, (outputs, columns // 32, 16), np.uint8)
        layout: dict[str, Any] = {"K": columns, "N": outputs, "bits": 4, "block_size": 32, "accuracy_level": 4}
        scales = np.full(outputs * columns // 32, self._scale)
        self.end(self.op("MatMulNBits", self.values(shape), blocks, scales, domain=_VENDOR, **layout))

    def product(self, matrices: int, rows: int, columns: int, outputs: int) -> None:
        shapes = (matrices, rows, columns), (matrices, columns, outputs)
        self.end(self.op("MatMul", *map(self.values, shapes)))
        inputs = *map(self._quantized, shapes), self._scale, self._scale, self._encoding[1], self._encoding[1]
        self.end(self.op("MatMulIntegerToFloat", *inputs, domain=_VENDOR))

    def recurrent(self, steps: int, rows: int, size: int) -> None:
        shape = steps, rows, size
        self.end(
            self.op("LSTM", self.values(shape), *(self._floats((1, 4 * size, size)) for _ in "WR"), hidden_size=size)
        )
        weights = (self._integers((1, size, 4 * size), 1)[0] for _ in "WR")
        encoding = [np.float32(1e-3)], np.zeros(1, np.int8)
        inputs = self.values(shape), *weights, *[None] * 5, *encoding, *encoding
        self.end(self.op("DynamicQuantizeLSTM", *inputs, domain=_VENDOR, hidden_size=size))

    def plain_ops(self, shape: Sequence[int]) -> None:
        rows, one = (shape[2] * shape[3], shape[1]), np.float32(1.5)
        window: dict[str, Any] = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
        for op_type in ("Add", "Mul"):
            self.end(self.op(op_type, self.values(shape), self.values(shape)))
            self.end(self.op(op_type, self.values(shape), one))
        for op_type in ("Relu", "HardSigmoid", "Sigmoid", "Tanh", "GlobalAveragePool"):
            self.end(self.op(op_type, self.values(shape)))
        self.end(self.op("Abs", self.op("Flatten", self.values(shape))))
        self.end(self.op("Concat", self.values(shape), self.values(shape), axis=1))
        self.end(self.op("Div", self.values(shape), one))
        self.end(self.op("DynamicQuantizeLinear", self.values(shape), outputs=3))
        self.end(self.op("Resize", self.values(shape), None, np.array([1, 1, 2, 2], np.float32)))
        self.end(self.op("MaxPool", self.values(shape), **window))
        self.end(self.op("Transpose", self.values(shape), perm=[0, 2, 1, 3]))
        self.end(self.op("Transpose", self.values(shape), perm=[0, 2, 3, 1]))
        self.end(self.op("Softmax", self.values(rows)))
        self.end(self.op("BiasGelu", self.values(rows), self._floats(rows[1:]), domain=_VENDOR))
        self.end(self.op("LayerNormalization", self.values(rows), self._floats(rows[1:]), self._floats(rows[1:])))
        both = (part for _ in "AB" for part in (self._quantized(shape), *self._encoding))
        self.end(self.op("QLinearAdd", *both, *self._encoding, domain=_VENDOR))
        last = self._quantized((1, *shape[2:], shape[1]))
        self.end(self.op("NhwcMaxPool", last, domain=_VENDOR, **window))
        inputs = last, *self._encoding, *self._encoding
        self.end(self.op("QLinearGlobalAveragePool", *inputs, domain=_VENDOR, channels_last=1))

    def _quantized(self, shape: Sequence[int]) -> ir.Value:
        return self.op("QuantizeLinear", self.values(shape), *self._encoding)

    def _floats(self, shape: Sequence[int]) -> NDArray[np.float32]:
        return (self._random.random(shape, np.float32) - np.float32(0.5)) / np.float32(16)

    def _integers(self, shape: Sequence[int], channels: int) -> tuple[NDArray[Any], ...]:
        """With their scales and zero points."""
        codes = self._random.integers(-64, 64, shape, np.int8)
        return codes, np.full(channels, 1e-3, np.float32), np.zeros(channels, np.int8)
