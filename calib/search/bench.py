"""Running candidate plans on calibration samples."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import onnx_ir as ir

from calib.data.dataset import Dataset, Sample
from calib.graph.files import weight_bytes
from calib.graph.walk import name_of, op_of
from calib.plan.model import Plan
from calib.prepare.prepared import Prepared
from calib.rewrite.coder import Coder
from calib.rewrite.rewriter import Rewritten, rewrite, with_needed_opset
from calib.runtime.machine import Machine
from calib.runtime.memory import release_memory
from calib.runtime.session import Session
from calib.runtime.stages import run_stagewise
from calib.runtime.values import as_array
from calib.runtime.workers import map_threads
from calib.search.noise import NoiseMeter, Outputs

# The samples and the float model's outputs for them are the only data that the search holds.
_HELD_BYTES = 96 << 20
_LEAST_SAMPLES = 4
_HUGE_BYTES = 1 << 30


def shuffled(samples: Dataset) -> Dataset:
    """An order in which any first few are spread over the whole set."""
    return samples.subset(np.random.default_rng(0).permutation(len(samples)).tolist())


class Bench:
    def __init__(
        self, prepared: Prepared, samples: Dataset, count: int, machine: Machine, ignored: frozenset[str]
    ) -> None:
        self._prepared, self.machine = prepared, machine
        self._bytes = weight_bytes(prepared.model)
        self._is_huge = self._bytes > _HUGE_BYTES
        self.coder = Coder()
        first = list(islice(samples, _LEAST_SAMPLES))
        run_float = self._runner(prepared.model)
        self.expected = run_float(first)
        held = sum(sample.nbytes for sample in first)
        held += sum(as_array(value)[0].nbytes for outputs in self.expected for value in outputs.values())
        count = max(min(count, _HELD_BYTES * len(first) // max(held, 1)), len(first))
        self.samples = list(islice(samples, count))
        self.expected += run_float(self.samples[len(first) :]) if len(self.samples) > len(first) else []
        self.meter = NoiseMeter(self.expected, ignored)

    def build(self, plan: Plan, part: ir.Model | None = None) -> Rewritten:
        """The model, or a part of it, with float inputs and outputs whatever the plan says."""
        plan = replace(plan, quantized_io=False)
        return rewrite(with_needed_opset(self._prepared.path, part or self._prepared.model, plan), plan, self.coder)

    def run(self, plan: Plan) -> Sequence[Outputs]:
        self.release_memory()
        built = self.build(plan)
        self.coder.keep_only(set(built.codes.values()))
        return self._runner(built.model)(self.samples)

    def release_memory(self) -> None:
        release_memory(self._bytes)

    def _runner(self, model: ir.Model) -> Callable[[Sequence[Sample]], list[Outputs]]:
        if self._is_huge:
            cuts = [
                name_of(node.outputs[0])
                for node in model.graph
                if op_of(node) in ("Conv", "Gemm", "MatMul", "MatMulInteger")
            ]
            return lambda samples: [
                *map(_detached, run_stagewise(model, cuts, [s.feed for s in samples], self.machine))
            ]
        session = Session(model, provider=self.machine.provider)
        return lambda samples: list(
            map_threads(lambda s: _detached(session.run(s.feed)), samples, self.machine.threads)
        )


def _detached(outputs: Mapping[str, Any]) -> Outputs:
    """Copies, since an array from a session keeps that session's whole memory arena alive."""
    return {name: value.copy() if isinstance(value, np.ndarray) else value for name, value in outputs.items()}
