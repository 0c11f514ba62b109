"""Timing and predicting two models as they will be served."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from calib.compare.results import ProfileUse
from calib.compare.runner import Runner
from calib.data.dataset import Sample
from calib.errors import InputError
from calib.options import Serving
from calib.profile.file import load_profile
from calib.profile.trace import trace, works_of
from calib.runtime.machine import usable_cores
from calib.runtime.session import RuntimeRefusal

Runs = Iterable[tuple[Runner, Sample, float]]
"""What one sample takes: each model that is run, on what, and how many times."""


def timed_threads(serving: Serving) -> int:
    """More threads than cores would only wait for each other."""
    return min(serving.serve_threads, usable_cores())


def serving_notes(serving: Serving) -> list[str]:
    notes = load_profile(serving.profile).notes_for(serving.serve_threads) if serving.profile else []
    if (cores := timed_threads(serving)) < serving.serve_threads:
        notes.append(f"Latency was timed on this machine's {cores} cores, not on {serving.serve_threads} threads.")
    return notes


@contextmanager
def on_threads(runners: Collection[Runner], serving: Serving) -> Iterator[None]:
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


def check_takes_batch(runner: Runner, batch: Sample) -> None:
    try:
        runner(batch)
    except InputError as error:
        raise InputError("--serve-batch", f"in a batch, {error.cause}", "Leave it out.") from error


def predict(serving: Serving, before: Runs, after: Runs) -> ProfileUse | None:
    """From the kernels that each model runs here, at the rates of the profile. No clock is read."""
    if serving.profile is None:
        return None
    profile = load_profile(serving.profile)
    rates = profile.rates(serving.serve_threads)

    def milliseconds(runner: Runner, sample: Sample, times: float) -> float:
        calls = trace(runner.source, runner.feed(sample))
        return times * rates.time(work for call in calls for work in works_of(call)) / 1e6

    try:
        float_ms, quantized_ms = (sum(milliseconds(*run) for run in runs) for runs in (before, after))
    except RuntimeRefusal:  # it runs only on another provider
        return ProfileUse(profile.name, profile.description)
    return ProfileUse(profile.name, profile.description, float_ms, quantized_ms)
