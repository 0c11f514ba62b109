"""What the statistics say about each tensor, once outliers are left out."""

from functools import cached_property

import numpy as np
import onnx_ir as ir

from calib.collect.outliers import outlier_batches
from calib.collect.statistics import Statistics, TensorStatistics
from calib.graph.layers import Layer
from calib.graph.topology import Topology, clamp_bounds, past_clamp
from calib.graph.walk import attribute, name_of, op_of, other_operand, sole_reader
from calib.numerics.histogram import Bins
from calib.numerics.schemes import Range

_EVERYTHING = Range(-np.inf, np.inf)
# Up to this, an outlier loses only its peaks, as any sample may.
_CLIPPED = 1.5
# A channel that fires for one row in ten has then fired, 99 times in 100.
_LEAST_ROWS = 48


class ObservedTensors:
    def __init__(self, topology: Topology, statistics: Statistics, with_outliers: Statistics | None = None) -> None:
        """`with_outliers` is given if `statistics` were gathered without them."""
        self.may_grow: set[ir.Value] = set()
        """Those that follow from an output that is fed back. Whoever feeds it back says so."""
        self.topology, self.statistics = topology, statistics
        self.outliers = outlier_batches(statistics)
        self._ranges = statistics.ranges(~self.outliers)
        self._whole_ranges = (with_outliers or statistics).ranges()
        self._bins: dict[str, Bins] = {}

    @cached_property
    def tensors(self) -> list[ir.Value]:
        """Those that could be quantized, and that the samples reached."""
        return [
            value
            for value in dict.fromkeys([*self.topology.hooks.values(), *self.topology.readers])
            if self.seen(value)
        ]

    def key(self, value: ir.Value) -> str:
        return name_of(self.topology.measured_at(value))

    def seen(self, value: ir.Value) -> Range | None:
        return self._ranges.get(self.key(value))

    def would_clip(self, value: ir.Value) -> bool:
        """Whether an outlier goes far past the range that the other samples need."""
        usual, whole = self.seen(value), self._whole_ranges.get(self.key(value))
        return bool(usual and whole and whole.high - whole.low > _CLIPPED * (usual.high - usual.low))

    def reached(self, layer: Layer) -> bool:
        return all(self.seen(value) for value in (*layer.inputs, past_clamp(layer.result)))

    def ran(self, graph: ir.Graph) -> bool:
        """Whether the samples are known to enter a branch or a loop's body."""
        return graph is self.topology.model.graph or any(value.graph is graph for value in self.tensors)

    def bins(self, value: ir.Value) -> Bins:
        key = self.key(value)
        if key not in self._bins:
            # The kernel counts what is too small for a normal float32 as zero.
            low, high = (0.0 if abs(edge) < 1e-37 else edge for edge in self._ranges[key])
            self._bins[key] = self.statistics.tensors[key].histogram.finite.within(Range(low, high))
        return self._bins[key]

    def channels(self, value: ir.Value) -> TensorStatistics | None:
        """An outlier cannot be taken out of the channels' totals, so it leaves them unusable."""
        found = self.statistics.tensors.get(name_of(value))
        return found if found and found.channels and not self.outliers.any() else None

    def has_rows(self, value: ir.Value) -> bool:
        """Whether each of its channels was seen often enough to say something of its range and its mean."""
        found = self.statistics.tensors.get(name_of(value))
        return bool(
            found and found.channels and self.bins(value).counts.sum() >= _LEAST_ROWS * found.channels.lows.shape[1]
        )

    def silent_share(self, value: ir.Value) -> float:
        """Of its channels, those that no sample woke. A fixed range knows nothing of them."""
        found = self.statistics.tensors.get(name_of(value))
        if found is None or not self.has_rows(value):
            return 0.0
        assert found.channels is not None
        return float(np.mean(~(np.nan_to_num(found.channels.lows).any(0) | np.nan_to_num(found.channels.highs).any(0))))

    def is_always_finite(self, value: ir.Value) -> bool:
        return not self.statistics.tensors[self.key(value)].histogram.non_finite

    def elements(self, value: ir.Value) -> float | None:
        """How many values the tensor has, for an average sample."""
        found = self.statistics.tensors.get(self.key(value))
        return float(found.histogram.counts.sum()) / self._sample_count if found else None

    @cached_property
    def _sample_count(self) -> int:
        return max(1, self.statistics.sample_count)

    def useful_range(self, value: ir.Value) -> Range:
        """The values that the tensor's readers can tell apart. Beyond it, clipping costs nothing."""
        reader = sole_reader(value)
        if reader is not None and op_of(reader) == "Add":
            # Whatever is so low that the other operand cannot lift it over the clamp behind them.
            bounds, other = clamp_bounds(sole_reader(reader.outputs[0])), self.seen(other_operand(reader, value))
            return Range(min(bounds.low - other.high, 0), np.inf) if bounds and other else _EVERYTHING
        return clamp_bounds(reader) or _before_hard_gate(value)


def _before_hard_gate(value: ir.Value) -> Range:
    """For the input of a hard-sigmoid or a hard-swish."""
    readers = value.consumers()
    gates = [node for node in readers if op_of(node) in ("HardSigmoid", "HardSwish")]
    if value.is_graph_output() or len(gates) != 1:
        return _EVERYTHING
    gate = gates[0]
    is_swish = op_of(gate) == "HardSwish"
    alpha, beta = (1 / 6, 0.5) if is_swish else (attribute(gate, "alpha", 0.2), attribute(gate, "beta", 0.5))
    others = [node for node in readers if node is not gate]
    gated = all(op_of(node) == "Mul" and other_operand(node, value) is gate.outputs[0] for node in others)
    if not gated or alpha <= 0 or not 0 <= beta <= 1:
        return _EVERYTHING
    # The margin keeps the lowest integer under the knee after the zero point is rounded.
    return Range(-1.05 * beta / alpha, np.inf if others or is_swish else 1.05 * (1 - beta) / alpha)
