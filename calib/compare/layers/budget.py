"""How much tracing a model gets. Work is counted and never timed, so that a run can be repeated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import onnx_ir as ir

from calib.graph.walk import input_of, stored

# In runs of the float model.
_TRACING_RUNS, _USUAL_REPLAY_RUNS, _FREE = 5, 10, 0.002
_HELD_BYTES = 2**27
# What a stage and a value cost beside the arithmetic, in multiplications.
_STAGE_COST, _VALUE_COST = 2e6, 100
# A share is the difference of two losses, and needs more samples than a rank does.
_TRIED_FOR_EACH_TRACED = 3
# On fewer, hardly any share stands out from chance, so a model that passed is spared the time and the memory.
_LEAST_TRIED = 6
# Where advice rests on it, it gets this many, if they take no more multiplications than this: a few seconds.
_TRIED_FOR_ADVICE, _PRODUCTS_FOR_ADVICE = 24, 1e11


@dataclass(frozen=True)
class Depth:
    samples: int
    probes: int
    runs: float
    """In runs of the float model."""
    products: float
    """In multiplications. A small model gets this much if it is more."""
    excluded: int = 5
    """How many of the most harmful layers are tried in float."""


DEPTHS = {
    "quick": Depth(samples=1, probes=64, runs=7, products=0, excluded=2),
    "default": Depth(samples=8, probes=256, runs=11, products=1e10),
    "thorough": Depth(samples=16, probes=1024, runs=40, products=2e11),
}


class TracingBudget:
    """For the probed `layers`, whose results hold `sizes` values."""

    def __init__(self, depth: Depth, layers: Sequence[ir.Node], sizes: Sequence[int]) -> None:
        work = [_STAGE_COST + size * (_VALUE_COST + _products(node)) for node, size in zip(layers, sizes, strict=True)]
        total = sum(work)
        self._onward = [1 - done / total for done in accumulate(work)]
        self._runs = max(depth.runs, depth.products / total)
        each = _TRACING_RUNS + min(sum(self._onward), _USUAL_REPLAY_RUNS)
        self.samples = max(1, min(depth.samples, int(self._runs / each)))
        self._affordable = int(_PRODUCTS_FOR_ADVICE / total / (_TRACING_RUNS + depth.excluded))

    def samples_for_shares(self, *, steers_advice: bool) -> int:
        count = _TRIED_FOR_EACH_TRACED * self.samples
        if steers_advice:
            return max(count, min(_TRIED_FOR_ADVICE, self._affordable))
        return count if count >= _LEAST_TRIED else 0

    def covers_all(self, samples: int) -> bool:
        return sum(self._onward) <= self._replay_runs(samples)

    def suspects(self, probes: Mapping[int, tuple[float, int]], samples: int) -> list[int]:
        """From each probe's own SQNR and bytes: the worst, as many as can be kept and run on to the outputs."""
        order = sorted(probes, key=probes.__getitem__)
        runs, held = accumulate(self._onward[i] for i in order), accumulate(probes[i][1] for i in order)
        return [
            index
            for index, cost, size in zip(order, runs, held, strict=True)
            if (cost <= self._replay_runs(samples) and size <= _HELD_BYTES)
            or index == order[0]
            or self._onward[index] < _FREE
        ]

    def _replay_runs(self, samples: int) -> float:
        return self._runs / samples - _TRACING_RUNS


def _products(node: ir.Node) -> int:
    """Roughly how many multiplications go into each of a layer's values."""
    weight = stored(input_of(node, 1))
    if weight is None or not weight.size or not len(weight.shape):
        return 0
    return weight.size // weight.shape.numpy()[-1 if node.op_type == "MatMul" else 0]
