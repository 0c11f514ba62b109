"""The kernels that ONNX Runtime runs for a model, as work to be priced."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from calib.profile.rates import Kernel, Work
from calib.profile.work import conv_work, linear_work, plain_work, recurrent_work, transposed_conv_work
from calib.runtime.session import PackedModel, Session, session_options
from calib.scratch import Scratch

Shape = tuple[int, ...]
_SUFFIX = "_kernel_time"
_FLOAT_PRODUCTS = {"MatMul", "FusedMatMul", "Gemm", "FusedGemm"}
_INTEGER_PRODUCTS = {"MatMulInteger", "MatMulIntegerToFloat", "QLinearMatMul", "QGemm", "DynamicQuantizeMatMul"}
# A trace does not show attributes. Nearly all transformers have heads of this size.
_HEAD_SIZE = 64


@dataclass(frozen=True)
class Call:
    node: str
    op_type: str
    inputs: Sequence[Shape]
    outputs: Sequence[Shape]
    is_integer: bool
    """Whether its first input has 8 bits."""
    nanoseconds: float


def trace(model: Path | PackedModel, feed: Mapping[str, Any]) -> list[Call]:
    """One run, with all shapes. Its times are of no use, for only weights that are not packed show their shapes."""
    options = session_options()
    options.add_session_config_entry("session.disable_prepacking", "1")
    return recorded_calls(model, options, feed, 1)


def recorded_calls(model: Path | PackedModel, options: Any, feed: Mapping[str, Any], runs: int) -> list[Call]:
    with Scratch() as folder:
        options.enable_profiling, options.profile_file_prefix = True, str(folder / "trace")
        session = Session(model, options)
        try:
            for _ in range(runs):
                session.run(feed)
        finally:
            path = Path(session.native.end_profiling())
        events = json.loads(path.read_text(encoding="utf-8"), strict=False)
    return [_call(event) for event in events if event["cat"] == "Node" and event["name"].endswith(_SUFFIX)]


def works_of(call: Call) -> list[Work]:
    """A fused op gives the work of each of its parts."""
    try:
        return list(_works(call))
    except (IndexError, StopIteration, ValueError, ZeroDivisionError, RuntimeError):
        return [plain_work("", _total(call.inputs), _total(call.outputs))]  # empty tensors, or another op of that name


def _call(event: Mapping[str, Any]) -> Call:
    details = event["args"]
    typed = [
        [pair for one in details.get(f"{side}_type_shape", ()) for pair in one.items()] for side in ("input", "output")
    ]
    inputs, outputs = ([tuple(shape) for _, shape in side] for side in typed)
    is_integer = any(dtype.endswith("int8") for dtype, _ in typed[0][:1])
    return Call(
        event["name"].removesuffix(_SUFFIX), details["op_name"], inputs, outputs, is_integer, 1e3 * event["dur"]
    )


def _works(call: Call) -> Iterator[Work]:
    op, values, result = call.op_type, call.inputs[0], call.outputs[0]
    inputs, outputs = math.prod(values), math.prod(result)
    matrices = [shape for shape in call.inputs[1:] if len(shape) > 1]
    if op in ("DynamicQuantizeMatMul", "MatMulNBits"):
        yield plain_work("DynamicQuantizeLinear", inputs, inputs)
    if op in ("Conv", "FusedConv", "QLinearConv", "ConvInteger"):
        channels = values[-1 if op == "QLinearConv" else 1]
        groups = max(1, channels // matrices[0][1])
        yield conv_work(matrices[0], groups, inputs, outputs, integer=call.is_integer, dynamic=op == "ConvInteger")
    elif op == "ConvTranspose":
        yield transposed_conv_work(matrices[0], inputs, outputs)
    elif op == "MatMulNBits":
        yield linear_work(inputs / values[-1], values[-1], result[-1], integer=True)._replace(
            kernel=Kernel.BLOCKED_LINEAR
        )
    elif op in _FLOAT_PRODUCTS | _INTEGER_PRODUCTS:
        yield _product(values, matrices[0], result, integer=op in _INTEGER_PRODUCTS)
    elif op in ("LSTM", "GRU", "RNN", "DynamicQuantizeLSTM"):
        yield recurrent_work(inputs / values[-1], values[0], _total(matrices[:2]), integer=op.startswith("Dynamic"))
    elif op in ("Attention", "QAttention") and len(matrices[0]) == 2:
        yield linear_work(inputs / values[-1], *matrices[0], integer=op == "QAttention")
        yield from _attention(outputs, result[1])
    elif op in ("Attention", "MultiHeadAttention", "GroupQueryAttention"):
        yield from _attention(outputs, matrices[0][-2] if matrices else result[1])
    else:
        yield plain_work(op, _total(call.inputs), _total(call.outputs), integer=call.is_integer)


def _product(left: Shape, right: Shape, result: Shape, *, integer: bool) -> Work:
    outputs = math.prod(result)
    if len(right) == 2:
        return linear_work(outputs / result[-1], math.prod(right) // result[-1], result[-1], integer=integer)
    kernel = Kernel.INTEGER_PRODUCT if integer else Kernel.FLOAT_PRODUCT
    return Work(kernel, _total([left, right]), outputs, outputs * left[-1])


def _attention(outputs: float, keys: int) -> Iterator[Work]:
    scores = outputs * keys / _HEAD_SIZE
    yield Work(Kernel.COPY, outputs=4 * outputs)
    yield Work(Kernel.FLOAT_PRODUCT, 3 * outputs + scores, outputs + scores, 2 * outputs * keys)
    yield Work(Kernel.SOFTMAX, outputs=scores)


def _total(shapes: Sequence[Shape]) -> int:
    return sum(map(math.prod, shapes))
