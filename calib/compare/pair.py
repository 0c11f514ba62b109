"""Both models on each sample, with only the differences kept."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from calib.compare.runner import Runner
from calib.data.dataset import Sample
from calib.objective.difference import Difference, find_difference
from calib.objective.labels import Placing, place_label
from calib.objective.options import CompareOptions
from calib.runtime.values import as_array

_HELD_BYTES = 2**28


@dataclass(frozen=True)
class SampleResult:
    name: str
    digest: bytes
    differences: dict[str, Difference]
    placing: Placing | str | None


@dataclass(frozen=True)
class ModelPair:
    """A job for `map_job`."""

    reference: Runner
    candidate: Runner
    options: CompareOptions

    def __call__(self, sample: Sample) -> SampleResult:
        return self._result(sample, self.reference(sample), self.candidate(sample))

    def in_turns(self, samples: Iterable[Sample]) -> Iterator[SampleResult]:
        """The same results with one model in memory at a time, for models too large to hold together."""
        remaining = iter(samples)
        while held := self._run_reference(remaining):
            self.reference.close()
            yield from (self._result(sample, wanted, self.candidate(sample)) for sample, wanted in held)
            self.candidate.close()
            held.clear()

    def _run_reference(self, samples: Iterator[Sample]) -> list[tuple[Sample, dict[str, Any]]]:
        held, size = [], 0
        for sample in samples:
            wanted = self.reference(sample)
            held.append((sample, wanted))
            size += sample.nbytes + sum(as_array(value)[0].nbytes for value in wanted.values())
            if size > _HELD_BYTES:
                break
        return held

    def _result(self, sample: Sample, wanted: Mapping[str, Any], got: Mapping[str, Any]) -> SampleResult:
        differences = {name: find_difference(value, got[name], self.options) for name, value in wanted.items()}
        placing = None if sample.label is None else place_label(sample.label, wanted, got, self.options)
        return SampleResult(sample.name, sample.sha256(), differences, placing)
