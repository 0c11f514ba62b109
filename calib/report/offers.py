"""Offers that change only the gate or its samples, and the price that each offer ends with."""

from collections.abc import Iterable

from calib.objective.check import Check
from calib.record import CandidateRecord
from calib.report import forecast, wording
from calib.report.invocation import PLACEHOLDER, free_output
from calib.report.report import NextStep, Report

NOT_RUN = "Its size, speed and accuracy are not known until it has run, and it may be slower than float."
MAY_BE_SLOWER = "a speed that may be under float's"


def price(accuracy: str, size: float, speed: str) -> str:
    return f"Expect {accuracy}, about {wording.size(round(size))}, and {speed}."


def as_it_is(report: Report, text: str, *flags: str) -> NextStep:
    """An offer that changes only the gate. A limit also steers the search, so the plan is named if it was saved."""
    comparison, candidates = report.comparison, report.quantization.candidates if report.quantization else ()
    size, speed = wording.size(comparison.quantized_model.bytes), wording.speed(comparison.speedup)
    text += f" The model stays as accurate as it is, at {size} and {speed}."
    written = next((one for one in candidates if one.chosen and one.plan), None)
    return following(written, text, *flags) if written else NextStep(text, flags)


def following(candidate: CandidateRecord, text: str, *flags: str) -> NextStep:
    assert candidate.plan is not None
    # A name must not read as a flag.
    return NextStep(text, ("--plan", "./" * candidate.plan.startswith("-") + candidate.plan, *flags), ("--aim",))


def with_more_samples(report: Report, steps: Iterable[NextStep]) -> tuple[NextStep, ...]:
    """Where a figure is itself past its limit, more samples would only prove that, so they come last."""
    if not (needed := wording.samples_needed(report)):
        return tuple(steps)
    misses = any(check.misses for check in report.failures)
    text = f"Gate it on about {needed:,} samples, on which it is likely to {'fail' if misses else 'pass'}."
    flags = "--eval" if report.quantization else "--data", PLACEHOLDER
    more = NextStep(f"{text} Replace {PLACEHOLDER} with their path.", flags)
    return (*steps, more) if misses else (more, *steps)


def looser_limits(report: Report, checks: Iterable[Check]) -> NextStep | None:
    if (looser := forecast.limits_within_reach(report, checks)) is None:
        return None
    return as_it_is(report, f"If you can accept it, loosen {looser.words}.", *looser.flags)


def own_model(report: Report) -> NextStep:
    """For a model that `compare` failed."""
    text = f"Quantize the float model with calib. Replace {PLACEHOLDER} with samples that are not the gate's."
    model = report.invocation.float_model if report.invocation else report.comparison.float_model.path
    return NextStep(f"{text} {NOT_RUN}", ("-o", free_output(report.model_to_run(model))))
