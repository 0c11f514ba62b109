"""Two systems writing for the same samples: their tokens, their speed and their kernels."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

from calib.compare.runner import Runner
from calib.compare.timing import KernelRun, profile_kernels
from calib.data.dataset import Sample
from calib.objective.decisions import LOGITS, Choice
from calib.seq2seq.system import System


@dataclass(frozen=True)
class Written:
    """What both systems wrote for one sample."""

    sample: str
    label: object
    digest: bytes
    float_tokens: list[int]
    tokens: list[int]
    is_valid: bool
    """Whether the quantized system's logits were free of NaN and infinity, and of the float one's shape."""
    divergence: float
    compared: int
    """The steps that `divergence` is the sum over: all until the two texts part."""


@dataclass(frozen=True)
class SystemPair:
    reference: System
    candidate: System

    def __call__(self, sample: Sample) -> Written:
        wanted, tokens = list(self.reference.valid_steps(sample)), list[int]()
        divergence, compared, is_valid = 0.0, 0, True
        for count, step in enumerate(self.candidate.steps(sample)):
            if step.token is None or step.scores.shape != wanted[0].scores.shape:
                is_valid = False
                break
            tokens.append(step.token)
            if count < len(wanted) and wanted[count].read == step.read:
                divergence += Choice(-1, scores=LOGITS).divergence(wanted[count].scores, step.scores)[0]
                compared += 1
        float_tokens = [step.token for step in wanted if step.token is not None]
        return Written(sample.name, sample.label, sample.sha256(), float_tokens, tokens, is_valid, divergence, compared)

    def times(self, samples: Sequence[Sample]) -> list[list[float]]:
        """Each system's milliseconds for each sample. Taking turns lets a busy machine slow both alike."""
        systems, times = (self.reference, self.candidate), [list[float](), list[float]()]
        for system in systems:
            list(islice(system.steps(samples[0]), 2))
        for sample in samples:
            for system, own in zip(systems, times, strict=True):
                start = time.perf_counter()
                for _ in system.steps(sample):
                    pass
                own.append(1000 * (time.perf_counter() - start))
        return times


def profile(system: System, sample: Sample) -> list[KernelRun]:
    """What the encoder, the first step and one later step run."""
    calls: list[tuple[Runner, Sample]] = []
    list(islice(replace(system, calls=calls).steps(sample), 2))
    asked_language = system.generation.prompt.count(None)
    runs = (run for call in (calls[0], *calls[1 + asked_language :]) for run in profile_kernels(*call))
    return [run for run in runs if run.op_type != "If"]  # its time is that of the kernels within it
