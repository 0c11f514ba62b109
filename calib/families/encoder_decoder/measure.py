"""Two systems writing for the same samples: their tokens, their speed and their kernels."""

import time
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from calib.compare.results import ProfileUse
from calib.compare.runner import Runner
from calib.compare.serving import Runs, check_takes_batch, in_batch, on_threads, predict
from calib.compare.timing import BusyWatch, KernelRun, profile_kernels
from calib.data.dataset import Sample
from calib.families.encoder_decoder.system import System
from calib.objective.decisions import LOGITS, Choice
from calib.objective.units import unit_of
from calib.options import Serving


@dataclass(frozen=True)
class Written:
    """What both systems wrote for one sample."""

    sample: str
    label: object
    digest: bytes
    unit: Hashable
    float_tokens: list[int]
    tokens: list[int]
    is_valid: bool
    """Whether the quantized system's logits were free of NaN and infinity, and of the float one's shape."""
    divergence: float
    """The sum over the float system's whole text, which the other is made to read."""


@dataclass(frozen=True)
class SystemPair:
    reference: System
    candidate: System

    def __call__(self, sample: Sample) -> Written:
        wanted, free = list(self.reference.valid_steps(sample)), list(self.candidate.steps(sample))
        is_same = [step.read for step in wanted] == [step.read for step in free]
        followed = free if is_same else list(self.candidate.steps(sample, wanted))
        is_valid = all(
            step.token is not None and step.scores.shape == wanted[0].scores.shape for step in free + followed
        )
        scores = ([step.scores for step in steps] for steps in (wanted, followed))
        divergence = Choice(-1, scores=LOGITS).divergence(*map(np.array, scores))[0] if is_valid else np.nan
        before, after = ([step.token for step in steps if step.token is not None] for steps in (wanted, free))
        return Written(sample.name, sample.label, sample.sha256(), unit_of(sample), before, after, is_valid, divergence)

    def times(self, samples: Sequence[Sample], serving: Serving, watch: BusyWatch | None = None) -> list[list[float]]:
        """Each system's milliseconds for each sample. Taking turns lets a busy machine slow both alike."""
        systems, times = (self.reference, self.candidate), [list[float](), list[float]()]
        with on_threads([runner for system in systems for runner in system.runners], serving):
            for system in systems:
                _calls(system, samples[0], steps=2)
            if watch:
                watch.restart()  # loading waits for the disk
            for sample in samples:
                for system, own in zip(systems, times, strict=True):
                    own.append(1000 * _seconds(system, sample, serving.serve_batch))
        return times

    def predicted(self, sample: Sample, serving: Serving) -> ProfileUse | None:
        """For a text as long as the float system's. The middle step stands for all but the first."""
        if serving.profile is None:
            return None
        steps = sum(1 for _ in self.reference.steps(sample))

        def runs(system: System) -> Runs:
            calls = _calls(system, sample, steps=steps // 2 + 1)
            starts = 2 + system.generation.prompt.count(None)
            counted = [*((call, 1) for call in calls[:starts]), (calls[-1], steps - 1)]
            return [(runner, _in_batch(fed, serving.serve_batch), times) for (runner, fed), times in counted]

        return predict(serving, runs(self.reference), runs(self.candidate))


def profile(system: System, sample: Sample) -> list[list[KernelRun]]:
    """What the encoder, the first step and one later step run."""
    calls, asked_language = _calls(system, sample, steps=2), system.generation.prompt.count(None)
    each = (profile_kernels(*call) for call in (calls[0], *calls[1 + asked_language :]))
    return [[run for run in runs if run.op_type != "If"] for runs in each]  # its time is that of the kernels within it


def check_takes_batches(system: System, sample: Sample, size: int) -> None:
    for runner, fed in _calls(system, sample, steps=2):
        check_takes_batch(runner, _in_batch(fed, size))


def _calls(system: System, sample: Sample, steps: int | None = None) -> list[tuple[Runner, Sample]]:
    calls: list[tuple[Runner, Sample]] = []
    deque(islice(replace(system, calls=calls).steps(sample), steps), maxlen=0)
    return calls


def _seconds(system: System, sample: Sample, batch: int) -> float:
    if batch > 1:
        return sum(runner.timed(_in_batch(fed, batch))[1] for runner, fed in _calls(system, sample))
    start = time.perf_counter()
    deque(system.steps(sample), maxlen=0)
    return time.perf_counter() - start


def _in_batch(fed: Sample, size: int) -> Sample:
    """A switch or a list of positions has one axis, and is the same for all texts."""
    return in_batch(fed, [name for name, array in fed.feed.items() if array.ndim > 1], size)
