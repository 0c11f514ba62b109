"""Both models on each sample, with only what the objective observes kept."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from calib.compare.reference import Reference
from calib.compare.runner import Runner
from calib.data.dataset import Sample
from calib.objective.expected import Expected, Outputs
from calib.objective.objective import Objective, Observation
from calib.prepare.noise import unpinned

_HELD_BYTES = 2**28


@dataclass(frozen=True)
class SampleResult:
    position: int
    digest: bytes
    observation: Observation


@dataclass(frozen=True)
class ModelPair:
    """A job for `map_job`, on samples with their positions."""

    reference: Reference
    candidate: Runner
    objective: Objective

    def __call__(self, item: tuple[int, Sample]) -> SampleResult:
        position, sample = item
        expected = self.reference(sample)
        return self.result(position, expected, self.candidate(expected.sample.as_used))

    def result(self, position: int, expected: Expected, got: Outputs) -> SampleResult:
        return SampleResult(position, unpinned(expected.sample).sha256(), self.objective.observe(expected, got))

    def in_turns(self, items: Iterable[tuple[int, Sample]]) -> Iterator[SampleResult]:
        """The same results with one model in memory at a time, for models too large to hold together."""
        remaining = iter(items)
        self.candidate.close()
        while held := self._run_reference(remaining):
            self.reference.close()
            yield from (self.result(position, one, self.candidate(one.sample.as_used)) for position, one in held)
            self.candidate.close()
            held.clear()

    def _run_reference(self, items: Iterator[tuple[int, Sample]]) -> list[tuple[int, Expected]]:
        held, size = [], 0
        for position, sample in items:
            held.append((position, self.reference(sample)))
            size += held[-1][1].nbytes
            if size > _HELD_BYTES:
                break
        return held
