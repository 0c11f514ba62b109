"""What a candidate must reach on the search's samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from calib.objective.checks import check_outputs
from calib.objective.intervals import decibels
from calib.objective.options import CompareOptions
from calib.objective.outputs import measure_outputs
from calib.objective.thresholds import OutputThresholds, Thresholds
from calib.search.bench import Bench
from calib.search.noise import Outputs

DEFAULT_DB = 20.0
"""The default budget, in the measure of `NoiseMeter`."""
# The gate's samples are not the search's, so a plan must do a little better than asked.
_MARGIN_DB = 1.0
# A few dozen answers cannot show 99% agreement, but flips grow in step with the noise's amplitude.
_FLIPS_AT_DEFAULT_DB, _STRICTEST_DB_FOR_AGREEMENT = 4.0, 32.0

Limits = TypeVar("Limits", Thresholds, OutputThresholds)


@dataclass(frozen=True)
class Verdict:
    noise: float
    missed: str | None
    """The first thing that was not reached."""

    @property
    def db(self) -> float:
        return decibels(1, self.noise)


class Budget:
    def __init__(self, thresholds: Thresholds, options: CompareOptions) -> None:
        self._options = options
        outputs = {name: _tightened(limits) for name, limits in thresholds.outputs.items()}
        self._thresholds = replace(_tightened(thresholds), outputs=outputs)
        self.ignored = frozenset(name for name, limits in outputs.items() if limits.ignore)
        given: list[Thresholds | OutputThresholds] = [thresholds, *outputs.values()]
        self.is_default = all(one.min_sqnr is one.min_cosine is one.min_agreement is None for one in given)
        self._least_db: float | None = DEFAULT_DB
        if thresholds.min_agreement is not None:
            flips = max(100 - thresholds.min_agreement, 1e-3)
            self._least_db = min(
                DEFAULT_DB + 20 * math.log10(_FLIPS_AT_DEFAULT_DB / flips), _STRICTEST_DB_FOR_AGREEMENT
            )
        elif thresholds.min_sqnr is not None or thresholds.min_cosine is not None:
            self._least_db = None

    def judge(self, bench: Bench, actual: Sequence[Outputs]) -> Verdict:
        noise = bench.meter.worst(actual)
        if self._least_db is not None and decibels(1, noise) < self._least_db:
            return Verdict(
                noise, f"{decibels(1, noise):.1f} dB at the outputs, where the budget is {self._least_db:.0f} dB"
            )
        measured = measure_outputs(zip(bench.samples, bench.expected, actual, strict=True), self._options)
        # What cannot be computed is the gate's to refuse: no plan would change it.
        failed = (c for c in check_outputs(measured, self._thresholds) if not c.passed and not c.is_uncomputable)
        return Verdict(noise, next((f"{check.name}: {check.detail}" for check in failed), None))


def _tightened(limits: Limits) -> Limits:
    sqnr, cosine = limits.min_sqnr, limits.min_cosine
    return replace(
        limits,
        min_sqnr=None if sqnr is None else sqnr + _MARGIN_DB,
        min_cosine=None if cosine is None else 1 - (1 - cosine) * 10 ** (-_MARGIN_DB / 10),
    )
