"""Running candidate plans on calibration samples."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from calib.data.dataset import Dataset, Sample
from calib.plan.model import Plan
from calib.prepare.prepared import Prepared
from calib.rewrite.coder import Coder
from calib.rewrite.rewriter import Rewritten, rewrite, with_needed_opset
from calib.runtime.machine import Machine
from calib.runtime.session import Session
from calib.runtime.workers import map_threads
from calib.search.noise import NoiseMeter, Outputs

# The samples and the float model's outputs for them are the only data that the search holds.
_HELD_BYTES = 96 << 20
_LEAST_SAMPLES = 4


def shuffled(samples: Dataset) -> Dataset:
    """An order in which any first few are spread over the whole set."""
    return samples.subset(np.random.default_rng(0).permutation(len(samples)).tolist())


class Bench:
    def __init__(self, prepared: Prepared, samples: Dataset, count: int, machine: Machine, ignored: frozenset[str]) -> None:
        self._prepared, self.machine = prepared, machine
        self.coder = Coder()
        self.samples: list[Sample] = []
        self.expected: list[Outputs] = []
        session, held = Session(prepared.model, provider=machine.provider), 0
        chosen = samples.subset(range(min(count, len(samples))))
        for sample, outputs in map_threads(lambda s: (s, _detached(session.run(s.feed))), chosen, machine.threads):
            held += sum(getattr(value, "nbytes", 0) for value in (*sample.feed.values(), *outputs.values()))
            if held > _HELD_BYTES and len(self.samples) >= _LEAST_SAMPLES:
                break
            self.samples.append(sample)
            self.expected.append(outputs)
        self.meter = NoiseMeter(self.expected, ignored)

    def build(self, plan: Plan, part: ir.Model | None = None) -> Rewritten:
        """The model, or a part of it, with float inputs and outputs whatever the plan says."""
        plan = replace(plan, quantized_io=False)
        return rewrite(with_needed_opset(self._prepared.path, part or self._prepared.model, plan), plan, self.coder)

    def run(self, plan: Plan, count: int | None = None) -> Sequence[Outputs]:
        built = self.build(plan)
        self.coder.keep_only(set(built.codes.values()))
        session = Session(built.model, provider=self.machine.provider)
        feeds = (sample.feed for sample in self.samples[:count])
        return list(map_threads(lambda feed: _detached(session.run(feed)), feeds, self.machine.threads))


def _detached(outputs: Mapping[str, Any]) -> Outputs:
    """Copies, since an array from a session keeps that session's whole memory arena alive."""
    return {name: value.copy() if isinstance(value, np.ndarray) else value for name, value in outputs.items()}
