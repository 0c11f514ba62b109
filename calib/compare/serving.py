"""Timing and predicting two models as they will be served."""

import statistics
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from calib.compare.results import ProfileUse
from calib.compare.runner import Runner
from calib.compare.timing import MOST_TURNS, BusyWatch, Calls, GraphCall, time_in_turns
from calib.data.dataset import Sample
from calib.errors import InputError
from calib.options import Serving
from calib.profile.file import load_profile
from calib.profile.trace import trace, works_of
from calib.runtime.machine import CPU_PROVIDER, usable_cores
from calib.runtime.providers import resolve_provider
from calib.runtime.session import RuntimeRefusal


@dataclass(frozen=True)
class Latency:
    float_ms: float
    speedup: float
    was_busy: bool
    load_ms: tuple[float, float]
    """Of the float model's graphs, and of the other's."""


def time_models(
    before: Sequence[Calls], after: Sequence[Calls], serving: Serving, seconds: float, most_turns: int = MOST_TURNS
) -> Latency:
    """Each model has the calls for a few pieces of work. Models too large to hold together go one after the other."""
    floats, others = ([*{id(call.runner): call.runner for call in side[0]}.values()] for side in (before, after))
    with _on_threads([*floats, *others], serving):
        times: list[list[float]] = []
        for models in ([after], [before]) if floats[0].frugal else ([before, after],):
            for runner in others if times else ():
                runner.close()
            for call in (call for pieces in models for call in pieces[0]):
                call.runner.timed(call.sample)
            watch = BusyWatch()
            times = time_in_turns(models, seconds, most_turns) + times
        # On an accelerator, the processor waits anyway.
        was_busy = watch.was_busy() and resolve_provider(floats[0].provider) == CPU_PROVIDER
    speedup = statistics.median(slow / fast for slow, fast in zip(*times, strict=False))
    float_load, load = (1000 * sum(runner.load_seconds for runner in side) for side in (floats, others))
    return Latency(statistics.median(times[0]), speedup, was_busy, (float_load, load))


def timed_threads(serving: Serving) -> int:
    """More threads than cores would only wait for each other."""
    return min(serving.serve_threads, usable_cores())


def serving_notes(serving: Serving) -> list[str]:
    notes = load_profile(serving.profile).notes_for(serving.serve_threads) if serving.profile else []
    if (cores := timed_threads(serving)) < serving.serve_threads:
        notes.append(f"Latency was timed on this machine's {cores} cores, not on {serving.serve_threads} threads.")
    return notes


@contextmanager
def _on_threads(runners: Collection[Runner], serving: Serving) -> Iterator[None]:
    """Afterwards they are on one thread again, as results that repeat need."""

    def reload(threads: int) -> None:
        for runner in (runner for runner in runners if runner.threads != threads):
            runner.close()
            runner.threads = threads

    reload(timed_threads(serving))
    try:
        yield
    finally:
        reload(1)


def in_batch(sample: Sample, inputs: Collection[str], size: int) -> Sample:
    """Copies of one sample, which need no padding. `inputs` are those whose first axis is open."""
    if size == 1:
        return sample
    rows = {
        name: np.concatenate([array] * size) for name, array in sample.feed.items() if name in inputs and array.ndim
    }
    if not rows:
        raise InputError("--serve-batch", "no input of the model has an open first axis", "Leave it out.")
    return Sample(sample.name, {**sample.feed, **rows})


def stacked(pieces: Sequence[Calls], size: int) -> list[Calls]:
    """For a model with a cache. A switch or a list of positions has one axis, and is the same for all texts."""

    def batch(sample: Sample) -> Sample:
        return in_batch(sample, [name for name, array in sample.feed.items() if array.ndim > 1], size)

    return [[replace(call, sample=batch(call.sample)) for call in calls] for calls in pieces]


def check_takes_batch(calls: Calls) -> None:
    try:
        for call in calls:
            call.runner(call.sample)
    except InputError as error:
        raise InputError("--serve-batch", f"in a batch, {error.cause}", "Leave it out.") from error


def predict(serving: Serving, before: Calls, after: Calls) -> ProfileUse | None:
    """From the kernels that each model runs here, at the rates of the profile. No clock is read."""
    if serving.profile is None:
        return None
    profile = load_profile(serving.profile)
    rates = profile.rates(serving.serve_threads)

    def milliseconds(call: GraphCall) -> float:
        kernels = trace(call.runner.source, call.runner.feed(call.sample))
        return call.times * rates.time(work for kernel in kernels for work in works_of(kernel)) / 1e6

    try:
        float_ms, quantized_ms = (sum(map(milliseconds, calls)) for calls in (before, after))
    except RuntimeRefusal:  # it runs only on another provider
        return ProfileUse(profile.name, profile.description)
    return ProfileUse(profile.name, profile.description, float_ms, quantized_ms)
