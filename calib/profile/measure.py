"""Timing the probes, and fitting each kernel's rates to them."""

import statistics
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from calib.graph.flow import multiplies
from calib.profile.probes import FEED, SCAFFOLD, probe_models
from calib.profile.rates import Kernel, KernelRates, Rates, Work
from calib.profile.trace import Call, recorded_calls, trace, works_of
from calib.runtime.session import PackedModel, Session, session_options

Timing = tuple[Work, float]
_RUNS = 16
# No call is free, whatever is left when the cost of watching it is taken off.
_LEAST_NANOSECONDS = 300
# Shorter kernels are timed in whole microseconds, so a miss there counts as it would at this length.
_SHORT_NANOSECONDS = 5000
_DIGITS = 3


class Stopwatch:
    def __init__(self, *, signed: bool) -> None:
        self._models = probe_models(signed=signed)
        # A timed run hides the shapes of packed weights, and its nodes may have other names.
        layers = (call for model in self._models for call in trace(model, FEED) if multiplies(call.op_type))
        self._with_weights = {_outline(call): call for call in layers}

    def timings(self, threads: int) -> list[Timing]:
        """A fused op is timed for its last part. Those before it are small beside it."""
        small, large = (list(_timed(model, threads)) for model in self._models)
        # What watching adds to each kernel shows in the small model, which is little else.
        watched = sum(call.nanoseconds for call in small)
        overhead = (watched - _unwatched_nanoseconds(self._models[0], threads)) / len(small)
        return [
            (
                works_of(self._with_weights.get(_outline(call), call))[-1],
                max(call.nanoseconds - overhead, _LEAST_NANOSECONDS),
            )
            for call in (*small, *large)
            if not call.node.startswith(SCAFFOLD)
        ]


def fit_rates(timings: Sequence[Timing]) -> Rates:
    """A kernel that never ran costs nothing, for this machine's runtime does without it."""
    own = {kernel: [timing for timing in timings if timing[0].kernel is kernel] for kernel in Kernel}
    return Rates({kernel: _fit(found) if found else KernelRates() for kernel, found in own.items()})


def _fit(timings: Sequence[Timing]) -> KernelRates:
    """Least squares of the relative error, with no rate under zero. There are few enough terms to try each subset."""
    times = np.array([nanoseconds for _, nanoseconds in timings])
    spans = np.maximum(times, _SHORT_NANOSECONDS)
    amounts, wanted = np.array([work.amounts for work, _ in timings]) / spans[:, None], times / spans
    terms = np.flatnonzero(amounts.any(0)).tolist()
    best, least = np.zeros(amounts.shape[1]), np.inf
    for used in (list(subset) for count in range(len(terms)) for subset in combinations(terms, count + 1)):
        rates = np.zeros_like(best)
        rates[used] = np.linalg.lstsq(amounts[:, used], wanted)[0]
        if rates.min() >= 0 and (error := float(np.sum((amounts @ rates - wanted) ** 2))) < least - 1e-12:
            best, least = rates, error
    return KernelRates(*(float(f"{rate:.{_DIGITS}g}") for rate in best))


def _outline(call: Call) -> Hashable:
    return call.op_type, call.inputs[0], call.outputs[0]


def _timed(model: PackedModel, threads: int) -> Iterator[Call]:
    runs = defaultdict(list)
    for call in recorded_calls(model, session_options(threads), FEED, _RUNS):
        runs[call.node].append(call)
    for calls in runs.values():
        yield replace(calls[0], nanoseconds=_usual([call.nanoseconds for call in calls]))


def _unwatched_nanoseconds(model: PackedModel, threads: int) -> float:
    session, times = Session(model, session_options(threads)), []
    for _ in range(_RUNS):
        start = time.perf_counter_ns()
        session.run(FEED)
        times.append(time.perf_counter_ns() - start)
    return _usual(times)


def _usual(times: Sequence[float]) -> float:
    """The mean of the quicker half, since other work on the machine only ever adds time."""
    return statistics.mean(sorted(times)[: _RUNS // 2])
