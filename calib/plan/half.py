"""Which nodes cannot compute in float16.

The statistics give the range of each layer's inputs and result. What lies between is bounded op by op, and a node
stays in float32 unless all that it reads and writes is known to fit.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from calib.graph.topology import past_clamp
from calib.graph.types import tensor_type
from calib.graph.walk import constant, name_of, op_of, stored
from calib.plan.model import Plan
from calib.plan.observed import ObservedTensors
from calib.plan.settings import Settings

_HALF = np.finfo(np.float16)
# Inputs that the samples did not show may reach further.
_HEADROOM = 4
# float16 has 11 bits. A tensor that varies by less than an eighth of its size keeps fewer than 8 for what varies.
_LEAST_VARIATION = 1 / 8
_UNKNOWN = math.inf
# float16 may take a tenth of the error that is allowed, which leaves the rest to the integers.
_SPARE_DB = 10.0
# Where even float32 is not that accurate, this much more error is none.
_SAME_DB = 0.5
# Enough to single out two or three nodes among a few hundred.
_MOST_TRIALS = 40

Bound = Callable[[ir.Node, Sequence[float]], float]
"""The largest magnitude of a node's result, from those of its float inputs."""


def _product(node: ir.Node, peaks: Sequence[float]) -> float:
    """A square, as in a spelled-out norm, spans twice the octaves of its input. It fits at neither end."""
    return _UNKNOWN if node.inputs[0] is node.inputs[1] else math.prod(peaks)


def _quotient(node: ir.Node, peaks: Sequence[float]) -> float:
    divisor = constant(node.inputs[1])
    return (
        peaks[0] / float(np.abs(divisor).min()) if divisor is not None and divisor.size and divisor.all() else _UNKNOWN
    )


def _layer_norm(node: ir.Node, peaks: Sequence[float]) -> float:
    scale = stored(node.inputs[1])
    return _UNKNOWN if scale is None else math.sqrt(scale.size) * peaks[1] + sum(peaks[2:])


def _each(op_types: str, bound: Bound) -> dict[str, Bound]:
    return dict.fromkeys(op_types.split(), bound)


_BOUNDS: dict[str, Bound] = {
    **_each(
        "Concat DepthToSpace Expand Flatten Gather Identity Pad Reshape Slice SpaceToDepth Split Squeeze Tile "
        "Transpose Unsqueeze Where Abs Neg Max Min Relu Gelu HardSwish LeakyRelu AveragePool GlobalAveragePool "
        "GlobalMaxPool MaxPool ReduceMax ReduceMean ReduceMin",
        lambda node, peaks: max(peaks),
    ),
    **_each("Clip Resize", lambda node, peaks: peaks[0]),
    **_each("Elu Mish Softplus", lambda node, peaks: peaks[0] + 1),
    **_each("Erf HardSigmoid Sigmoid Softmax Tanh", lambda node, peaks: 1),
    **_each("Add Sub Sum", lambda node, peaks: sum(peaks)),
    **_each("Conv ConvTranspose Gemm MatMul", lambda node, peaks: _UNKNOWN),
    "PRelu": lambda node, peaks: peaks[0] * max(peaks[1], 1),
    "Mul": _product,
    "Div": _quotient,
    "LayerNormalization": _layer_norm,
}
"""The ops that are put in float16."""
_SQUASHING = ("Erf", "HardSigmoid", "Sigmoid", "Softmax", "Tanh", "LayerNormalization")


def fits_half(array: NDArray[np.floating]) -> bool:
    """For a constant, which needs no headroom. Infinity is the same in float16."""
    return _constant_peak(array) < _UNKNOWN


class FloatTypes:
    """Puts all that is not integer in the type that was asked for, as far as the ranges and the error allow."""

    def __init__(self, settings: Settings, observed: ObservedTensors) -> None:
        self._type, self._integer_only = settings.float_type, settings.options.integer_only
        self._kept: dict[str, str] = {}
        self._halved: list[str] = []
        if self._type != Plan.float_type:
            excluded = [*settings.excluded, *(layer.name for layer, asked in settings.layers.items() if asked.exclude)]
            self._kept = _float32_nodes(observed) | dict.fromkeys(sorted(excluded), "it is excluded")
            nodes = filter(can_be_half, observed.topology.model.graph.all_nodes())
            self._halved = [name for name in map(name_of, nodes) if name not in self._kept]

    def apply(self, plan: Plan) -> Plan:
        return replace(plan, float_type=self._type, float32_nodes=dict(self._kept), integer_only=self._integer_only)

    @property
    def notes(self) -> list[str]:
        if not self._kept:
            return []
        name, reason = next(iter(self._kept.items()))
        counts = f"{len(self._kept)} of {len({*self._kept, *self._halved})} nodes"
        return [f"{counts} stay in float32, such as {name}: {reason}. A saved plan lists them all."]

    def keep_sensitive(self, plan: Plan, decibels: Callable[[Plan], float], aim_db: float) -> None:
        """Keep in float32 the nodes whose rounding would use up the error that `aim_db` allows.

        `decibels` measures a plan with float16 simulated. Runs of nodes are tried in turn, and a harmful one is split.
        """

        def with_only(halved: list[str]) -> Plan:
            others = dict.fromkeys(set(self._halved).difference(halved), "")
            return replace(plan, float_type=self._type, float32_nodes=self._kept | others)

        if not self._halved or decibels(with_only(self._halved)) >= aim_db + _SPARE_DB:
            return
        least_db = min(aim_db + _SPARE_DB, decibels(with_only([])) - _SAME_DB)
        accepted: list[str] = []
        runs = deque([self._halved])
        for _ in range(_MOST_TRIALS):
            if not runs:
                break
            run = runs.popleft()
            if decibels(with_only(accepted + run)) >= least_db:
                accepted += run
            elif len(run) > 1:
                runs += run[: len(run) // 2], run[len(run) // 2 :]
        harmful = sorted(set(self._halved).difference(accepted))
        self._kept |= dict.fromkeys(harmful, "rounding to float16 here or close by harms the outputs")


def _float32_nodes(observed: ObservedTensors) -> dict[str, str]:
    """By name, each node that would leave float32 if it could, and why it cannot."""
    peaks, kept = _Peaks(observed), {}
    for node in observed.topology.model.graph.all_nodes():
        inputs = [value for value in node.inputs if value is not None and tensor_type(value) == ir.DataType.FLOAT]
        if can_be_half(node):
            peaks.derive(node, inputs)
            values = (*inputs, *(value for value in node.outputs if tensor_type(value) == ir.DataType.FLOAT))
            if reason := next(filter(None, map(peaks.obstacle, values)), None) or _steep_reader(node):
                kept[name_of(node)] = reason
        elif op_of(node) in _BOUNDS and any(v and not tensor_type(v) for v in (*node.inputs, node.outputs[0])):
            kept[name_of(node)] = "its types are not known"
    return kept


def can_be_half(node: ir.Node) -> bool:
    """Whether it is an op that float16 is used for, on float32 tensors."""
    types = [tensor_type(value) for value in node.inputs if value is not None]
    is_float = (
        tensor_type(node.outputs[0]) == ir.DataType.FLOAT and ir.DataType.FLOAT in types if node.outputs else False
    )
    return op_of(node) in _BOUNDS and is_float and None not in types


def _steep_reader(node: ir.Node) -> str | None:
    for reader, index in node.outputs[0].uses():
        if (op_of(reader), index) in (("Div", 1), ("Reciprocal", 0), ("Log", 0)):
            return f"a {reader.op_type} would turn a result that is rounded to zero into infinity"
    return None


def _constant_peak(array: NDArray[np.floating]) -> float:
    peak = max(float(array.max(initial=0)), -float(array.min(initial=0)))
    if not math.isfinite(peak):
        peak = float(np.abs(array[np.isfinite(array)]).max(initial=0))
    return peak if peak == 0 or float(_HALF.smallest_normal) <= peak <= float(_HALF.max) else _UNKNOWN


class _Peaks:
    def __init__(self, observed: ObservedTensors) -> None:
        self._observed = observed
        self._known: dict[ir.Value, float] = {}
        for layer in observed.topology.multiplying:
            # What a clamp cuts off may overflow, since infinity is cut off as well.
            peak, bias = self._measured(past_clamp(layer.result)), layer.bias
            self._known[layer.result] = _UNKNOWN if peak is None else peak
            if layer.bias_add and bias:
                self._known[layer.node.outputs[0]] = self._known[layer.result] + self.of(bias)

    def of(self, value: ir.Value) -> float:
        if value not in self._known:
            array, measured = constant(value), self._measured(value)
            self._known[value] = (
                _constant_peak(array) if array is not None else _UNKNOWN if measured is None else measured
            )
        return self._known[value]

    def derive(self, node: ir.Node, inputs: Sequence[ir.Value]) -> None:
        peaks = [self.of(value) for value in inputs]
        bound = _BOUNDS[op_of(node)](node, peaks)
        # What is made from a tensor that does not fit may not fit either, even if it is smaller.
        if op_of(node) not in _SQUASHING and any(map(self.obstacle, inputs)):
            bound = _UNKNOWN
        for value in node.outputs:
            if value not in self._known and self._measured(value) is None:
                self._known[value] = bound

    def obstacle(self, value: ir.Value) -> str | None:
        peak, seen, name = self.of(value), self._observed.seen(value), name_of(value)
        if stored(value) is not None:
            return f"the constant {name} is too large or too small for float16" if peak == _UNKNOWN else None
        if not peak < _UNKNOWN:
            return f"{name} is not known to fit float16"
        if peak * _HEADROOM > float(_HALF.max):
            return f"{name} can reach {peak:.3g}, and float16 ends at 65,504"
        if 0 < peak < float(_HALF.smallest_normal) * _HEADROOM:
            return f"{name} stays under {peak:.3g}, where float16 loses its precision"
        if seen and 0 < seen.high - seen.low < peak * _LEAST_VARIATION:
            return f"{name} varies too little for its size, from {seen.low:.6g} to {seen.high:.6g}"
        return None

    def _measured(self, value: ir.Value) -> float | None:
        seen = self._observed.seen(value)
        return max(-seen.low, seen.high) if seen else None
