"""Checks of how faithful each output is to the float model's."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from calib.compare.intervals import trials_needed
from calib.compare.results import OutputComparison, Rate
from calib.gate.check import Check, bounded, named, uncomputable
from calib.gate.thresholds import OutputThresholds, Thresholds

DEFAULT_SQNR = 10.0
"""An error with a tenth of the signal's energy."""
DEFAULT_AGREEMENT = 95.0
_DEFAULT_COSINE = math.sqrt(1 - 10 ** (-DEFAULT_SQNR / 10))
# Integers this close are amounts, such as pixels, that were rounded the other way.
_ROUNDING_DB = 30.0


def check_outputs(
    outputs: Sequence[OutputComparison], thresholds: Thresholds, *, judged_otherwise: Collection[str] = ()
) -> tuple[Check, ...]:
    """`judged_otherwise` names outputs that labels or a metric gate, which then need no default checks."""
    gated = [output for output in outputs if not thresholds.outputs.get(output.name, OutputThresholds()).ignore]
    any_real = any(not output.discrete for output in gated)
    checks: list[Check] = []
    for output in gated:
        limits = _limits(output, thresholds, any_real)
        checks += [_valid(output), *_asked_for(output, limits)]
        by_default = limits == OutputThresholds() and output.name not in judged_otherwise
        if by_default:
            checks += _defaults(output)
        # Asking for more than the default must not let a lost slice or sample through.
        if not output.discrete and output.values and (by_default or _is_strict(limits)):
            checks += [_slices(output), _samples(output)]
    if not any(output.values or output.agreement for output in gated):
        checks.append(uncomputable("outputs", None, None, "no gated output had a finite value in any sample"))
    return tuple(checks)


def _limits(output: OutputComparison, thresholds: Thresholds, any_real: bool) -> OutputThresholds:
    own = thresholds.outputs.get(output.name, OutputThresholds())
    # The distance between two class numbers means nothing, so limits meant for all outputs pass them by.
    shared = ["min_agreement"] if output.discrete and any_real else ["min_sqnr", "min_cosine", "min_agreement"]
    return replace(own, **{name: getattr(thresholds, name) for name in shared if getattr(own, name) is None})


def _is_strict(limits: OutputThresholds) -> bool:
    return (limits.min_sqnr or 0) >= DEFAULT_SQNR or (limits.min_cosine or 0) >= _DEFAULT_COSINE


def _valid(output: OutputComparison) -> Check:
    faults = [
        f"{fault.samples:,} of {output.samples:,} samples, first {fault.first_sample}: {fault.detail}"
        for fault in output.faults
    ]
    detail = "; ".join(faults) or "same shapes as float, and no new NaN or infinity"
    return Check(*named("validity", output.name), not faults, detail)


def _asked_for(output: OutputComparison, limits: OutputThresholds) -> Iterator[Check]:
    for kind, measured, limit, unit, digits in (
        ("sqnr", output.sqnr_db, limits.min_sqnr, " dB", 1),
        ("cosine", output.cosine, limits.min_cosine, "", 4),
    ):
        if limit is not None and measured is None:
            yield uncomputable(kind, output.name, limit, "there are no finite numbers to compare")
        elif limit is not None and measured is not None:
            yield bounded(kind, output.name, measured, limit, unit, digits=digits)
    if limits.min_agreement is None:
        return
    if output.agreement is None:
        reason = f"its shape {list(output.shape)} offers no choice on --argmax-axis; use --min-agreement NAME=PERCENT"
        yield uncomputable("agreement", output.name, limits.min_agreement, reason)
    else:
        yield _rate("agreement", output, output.agreement, limits.min_agreement)


def _defaults(output: OutputComparison) -> Iterator[Check]:
    if output.discrete and output.max_error and output.sqnr_db is not None and output.sqnr_db >= _ROUNDING_DB:
        yield bounded("sqnr", output.name, output.sqnr_db, _ROUNDING_DB, " dB")
        return
    if not output.discrete and output.sqnr_db is not None:
        yield bounded("sqnr", output.name, output.sqnr_db, DEFAULT_SQNR, " dB")
    kind, rate = ("agreement", output.agreement) if output.discrete else ("clear agreement", output.clear_agreement)
    if rate is not None:
        # Nobody chose this limit, so it fails only on evidence.
        check = _rate(kind, output, rate, DEFAULT_AGREEMENT)
        if not check.passed and rate.high >= DEFAULT_AGREEMENT:
            detail = f"{rate.percent:.1f}%, but {DEFAULT_AGREEMENT:g}% is within its confidence interval"
            check = replace(check, passed=True, detail=detail)
        yield check


def _rate(kind: str, output: OutputComparison, rate: Rate, limit: float) -> Check:
    check = bounded(kind, output.name, rate.percent, limit, "%")
    if not rate.low < limit <= rate.high:
        return check
    caveat = f"The 95% interval is {rate.low:.1f}% to {rate.high:.1f}%"
    trials = trials_needed(rate.percent / 100, limit / 100)
    if trials is None:
        return replace(check, caveat=f"{caveat}, and at this rate no number of samples would settle it.")
    needed = max(output.samples + 1, math.ceil(trials * output.samples / rate.independent))
    return replace(check, caveat=f"{caveat}: about {needed:,} samples would settle it.", samples_needed=needed)


def _slices(output: OutputComparison) -> Check:
    lost = [part for part in output.slices if part.lost]
    detail = "; ".join(f"{output.name}{part.index} is lost, at {part.sqnr_db:.1f} dB" for part in lost)
    weakest = output.slices[0].sqnr_db if output.slices else None
    return Check(*named("slices", output.name), not lost, detail or "no slice is lost", weakest)


def _samples(output: OutputComparison) -> Check:
    worst = output.worst_samples[0]
    detail = f"none is lost; the worst is {worst.name}, at {worst.sqnr_db:.1f} dB"
    if output.lost_samples:
        names = [f"{sample.name} ({sample.sqnr_db:.1f} dB)" for sample in output.worst_samples if sample.lost]
        detail = f"{output.lost_samples:,} of {output.samples:,} lost: {', '.join(names)}"
        detail += ", ..." if output.lost_samples > len(names) else ""
    return Check(*named("worst samples", output.name), not output.lost_samples, detail, worst.sqnr_db)
