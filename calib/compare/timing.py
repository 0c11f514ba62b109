"""Latency, and which kernels ran."""

import json
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from calib.compare.results import KernelUse
from calib.compare.runner import Runner
from calib.data.dataset import Sample
from calib.graph.flow import multiplies
from calib.scratch import Scratch

_LEAST_TURNS, MOST_TURNS = 3, 200
# Enough for a step's weights to be in the processor's caches, as they are in a real loop.
_MOST_REPEATS = 5
# Some systems count processor time in steps of 10 ms, so a short wait shows nothing.
_BUSY_SHARE, _LEAST_WAIT_SECONDS = 0.15, 0.03


@dataclass(frozen=True)
class GraphCall:
    runner: Runner
    sample: Sample
    times: int = 1
    """How many calls it stands for, as one decoding step does for all."""

    def milliseconds(self) -> float:
        runs = [self.runner.timed(self.sample)[1] for _ in range(min(self.times, _MOST_REPEATS))]
        return 1000 * self.times * statistics.median(runs)


Calls = Sequence[GraphCall]
"""What one sample, token or text takes."""


@dataclass(frozen=True)
class KernelRun:
    node: str
    """Its name in the graph as ONNX Runtime optimized it."""
    op_type: str
    time_ms: float
    keeps_integers: bool = False
    """Whether it reads 8-bit integers and writes them, as a Relu or a Concat may under its usual name."""

    @property
    def integer(self) -> bool:
        return self.keeps_integers or is_integer(self.op_type)


def is_integer(op_type: str) -> bool:
    starts = ("QLinear", "QGemm", "QAttention", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM", "MatMulNBits")
    return op_type.startswith(starts) or "Integer" in op_type


def profile_kernels(runner: Runner, sample: Sample) -> list[KernelRun]:
    """Load the model and see what runs. The session stays loaded, with profiling off."""
    runner.close()
    with Scratch() as folder:
        session = runner.session(folder / "profile")
        try:
            for _ in range(2):
                runner.timed(sample)
        finally:
            profile = Path(session.native.end_profiling())
        return _last_run_kernels(profile)


def _last_run_kernels(profile: Path) -> list[KernelRun]:
    """From a file of ONNX Runtime's profiler."""
    events = json.loads(profile.read_text(encoding="utf-8"), strict=False)
    warm = max((event["ts"] for event in events if event["name"] == "model_run"), default=0)
    times: defaultdict[tuple[str, str], float] = defaultdict(float)
    narrow = set()
    for event in events:
        if event["cat"] == "Node" and event["ts"] >= warm and event["name"].endswith("_kernel_time"):
            kernel = event["name"].removesuffix("_kernel_time"), event["args"]["op_name"]
            times[kernel] += event["dur"] / 1000
            firsts = (event["args"].get(f"{side}_type_shape") or [{}] for side in ("input", "output"))
            if all(tensors[0].keys() & {"int8", "uint8"} for tensors in firsts) and kernel[1] != "Gather":
                narrow.add(kernel)
    return [KernelRun(*kernel, time_ms, kernel in narrow) for kernel, time_ms in times.items()]


def kernel_uses(runs: Sequence[KernelRun]) -> tuple[KernelUse, ...]:
    """Totals by op type, the slowest first."""
    times: defaultdict[str, list[float]] = defaultdict(list)
    for run in runs:
        times[run.op_type].append(run.time_ms)
    uses = (KernelUse(op, multiplies(op), is_integer(op), len(each), sum(each)) for op, each in times.items())
    return tuple(sorted(uses, key=lambda use: -use.time_ms))


def time_in_turns(models: Sequence[Sequence[Calls]], seconds: float, most: int = MOST_TURNS) -> list[list[float]]:
    """Each model's times in milliseconds. Taking turns lets a busy machine slow them all alike."""
    times: list[list[float]] = [[] for _ in models]
    deadline = time.perf_counter() + seconds
    for turn in range(most):
        if turn >= _LEAST_TURNS and time.perf_counter() > deadline:
            break
        for pieces, own_times in zip(models, times, strict=True):
            own_times.append(sum(call.milliseconds() for call in pieces[turn % len(pieces)]))
    return times


class BusyWatch:
    """Tells whether this process had to wait for a core since the watch was made."""

    def __init__(self) -> None:
        self._clock, self._processor = time.perf_counter(), time.process_time()

    def was_busy(self) -> bool:
        passed = time.perf_counter() - self._clock
        return passed - (time.process_time() - self._processor) > max(_BUSY_SHARE * passed, _LEAST_WAIT_SECONDS)
