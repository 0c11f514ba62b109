"""How fast two decoders read a prompt and decode, and which kernels they run."""

import json
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from calib.compare.timing import KernelRun, speedup
from calib.decoding.driver import Decoder, Sequence
from calib.folders.tokenizer import Tokens
from calib.scratch import Scratch

_PROMPT_TOKENS, _PROMPTS, _STEPS = 128, 3, 48


@dataclass(frozen=True)
class Speed:
    float_rate: float
    """Tokens a second."""
    speedup: float

    @property
    def rate(self) -> float:
        return self.float_rate * self.speedup


@contextmanager
def on_threads(decoders: Collection[Decoder], threads: int) -> Iterator[None]:
    """Afterwards they are on one thread again, as results that repeat need."""

    def reload(count: int) -> None:
        for decoder in (decoder for decoder in decoders if decoder.threads != count):
            decoder.session.close()
            decoder.threads = count

    reload(threads)
    try:
        for decoder in decoders:
            decoder.load()
        yield
    finally:
        reload(1)


def measure_speeds(reference: Decoder, candidate: Decoder, tokens: Tokens) -> tuple[Speed, Speed]:
    """Of the prompt, then of decoding. Taking turns lets a busy machine slow both alike."""
    decoders, prompt = (reference, candidate), tokens[:_PROMPT_TOKENS]
    half = len(prompt) // 2
    sequences = [Sequence(decoder) for decoder in decoders]
    for sequence in sequences:
        sequence.step(prompt[:half])
    steps = [[partial(sequence.step, np.array([token])) for sequence in sequences] for token in prompt[half:][:_STEPS]]
    prompts = [[partial(Sequence(decoder).step, prompt) for decoder in decoders] for _ in range(_PROMPTS)]
    return _in_turns(prompts, len(prompt)), _in_turns(steps, 1)


def profile_step(decoder: Decoder, tokens: Tokens) -> list[KernelRun]:
    """Load the model, and see what a decoding step runs. It stays loaded, with profiling off."""
    with Scratch() as folder:
        session, sequence = decoder.load(folder / "profile"), Sequence(decoder)
        try:
            for part in np.split(tokens[:6], [4, 5]):
                sequence.step(part)
        finally:
            profile = Path(session.native.end_profiling())
        events = json.loads(profile.read_text(encoding="utf-8"), strict=False)
    last = max((event["ts"] for event in events if event["name"] == "model_run"), default=0)
    times: defaultdict[tuple[str, str], float] = defaultdict(float)
    for event in events:
        if event["cat"] == "Node" and event["ts"] >= last and event["name"].endswith("_kernel_time"):
            times[event["name"].removesuffix("_kernel_time"), event["args"]["op_name"]] += event["dur"] / 1000
    return [KernelRun(node, op_type, time_ms) for (node, op_type), time_ms in times.items()]


def _in_turns(rounds: Iterable[Iterable[Callable[[], object]]], tokens: int) -> Speed:
    before, after = zip(*([_seconds(work) for work in turns] for turns in rounds), strict=True)
    return Speed(tokens / statistics.median(before), speedup(before, after))


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
