"""Checks of how close an output's values are to the float model's."""

import math
from collections.abc import Iterator

from calib.objective.check import Check, bounded, doubted, excused, named, uncomputable
from calib.objective.intervals import surprise, trials_needed
from calib.objective.results import OutputComparison, Rate
from calib.objective.tasks.task import DEFAULT_DROP, HEALTHY_DROP
from calib.objective.thresholds import OutputThresholds

# An error with a tenth of the signal's energy. In probabilities, one changed answer in twenty makes as much.
_DEFAULT_SQNR, _PROBABILITY_SQNR = 10.0, 6.0
# Of changed answers, some were wrong before, so one in twenty costs about two points.
_DEFAULT_AGREEMENT = 95.0
# In points of accuracy: what no team accepts.
_BROKEN_DROP = 3.0
# Bad luck is ruled out at the usual 5%.
_ENOUGH_EVIDENCE = -math.log(0.05)
_DEFAULT_COSINE = math.sqrt(1 - 10 ** (-_DEFAULT_SQNR / 10))
# Integers this close are amounts, such as pixels, that were rounded the other way.
_ROUNDING_DB = 30.0


def check_output(output: OutputComparison, limits: OutputThresholds, *, by_default: bool) -> Iterator[Check]:
    yield _valid(output)
    yield from _asked_for(output, limits)
    if by_default:
        yield from _defaults(output)
    # Asking for more than the default must not let a lost slice or sample through.
    if not output.discrete and output.values and (by_default or is_strict(limits)):
        yield from (_slices(output), _samples(output))


def is_strict(limits: OutputThresholds) -> bool:
    return (limits.min_sqnr or 0) >= _DEFAULT_SQNR or (limits.min_cosine or 0) >= _DEFAULT_COSINE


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
            yield uncomputable(kind, output.name, limit, "it holds NaN or infinity, or no numbers at all")
        elif limit is not None and measured is not None:
            yield bounded(kind, output.name, measured, limit, unit, digits=digits)
    if limits.min_agreement is None:
        return
    if output.agreement is None:
        reason = f"its shape {list(output.shape)} offers no choice on --argmax-axis; use --min-agreement NAME=PERCENT"
        yield uncomputable("agreement", output.name, limits.min_agreement, reason)
    else:
        yield _agreement(output, output.agreement, limits.min_agreement)


def _defaults(output: OutputComparison) -> Iterator[Check]:
    """Nobody chose these limits, so a rate fails only when the samples rule out bad luck."""
    if output.discrete and output.max_error and output.sqnr_db is not None and output.sqnr_db >= _ROUNDING_DB:
        yield bounded("sqnr", output.name, output.sqnr_db, _ROUNDING_DB, " dB")
    elif output.discrete and (rate := output.agreement):
        check = _agreement(output, rate, _DEFAULT_AGREEMENT)
        yield excused(check) if rate.high >= _DEFAULT_AGREEMENT else check
    elif output.sqnr_db is not None:
        limit = _PROBABILITY_SQNR if output.scores == "probabilities" else _DEFAULT_SQNR
        yield bounded("sqnr", output.name, output.sqnr_db, limit, " dB")
    if drop := output.estimated_drop:
        check = bounded("estimated drop", output.name, drop.percent, DEFAULT_DROP, " points", upper=True)
        evidence = float(surprise(drop.percent / 100, HEALTHY_DROP / 100))
        if check.passed:
            yield _doubted(check, output, drop, " points") if drop.high > _BROKEN_DROP else check
        elif drop.independent * evidence < _ENOUGH_EVIDENCE:
            needed = math.ceil(_ENOUGH_EVIDENCE / evidence * output.samples / drop.independent)
            yield excused(doubted(check, drop.low, drop.high, " points", needed))
        else:
            yield check


def _agreement(output: OutputComparison, rate: Rate, limit: float) -> Check:
    check = bounded("agreement", output.name, rate.percent, limit, "%")
    return _doubted(check, output, rate, "%") if rate.low < limit <= rate.high else check


def _doubted(check: Check, output: OutputComparison, rate: Rate, unit: str) -> Check:
    assert check.limit is not None
    trials = trials_needed(rate.percent / 100, check.limit / 100)
    needed = trials and max(output.samples + 1, math.ceil(trials * output.samples / rate.independent))
    return doubted(check, rate.low, rate.high, unit, needed)


def _slices(output: OutputComparison) -> Check:
    lost = [part for part in output.slices if part.lost]
    detail = "; ".join(f"{output.name}{part.index} is lost, at {part.sqnr_db:z.1f} dB" for part in lost)
    weakest = output.slices[0].sqnr_db if output.slices else None
    return Check(*named("slices", output.name), not lost, detail or "no slice is lost", weakest)


def _samples(output: OutputComparison) -> Check:
    worst = output.worst_samples[0]
    detail = f"none is lost; the worst is {worst.name}, at {worst.sqnr_db:z.1f} dB"
    if output.lost_samples:
        names = [f"{sample.name} ({sample.sqnr_db:z.1f} dB)" for sample in output.worst_samples if sample.lost]
        detail = f"{output.lost_samples:,} of {output.samples:,} lost: {', '.join(names)}"
        detail += f" and {output.lost_samples - len(names):,} more" if output.lost_samples > len(names) else ""
    return Check(*named("worst samples", output.name), not output.lost_samples, detail, worst.sqnr_db)
