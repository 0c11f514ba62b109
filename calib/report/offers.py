"""Advice that reads the same for every kind of model, and the price that each offer ends with."""

from collections.abc import Iterable

from calib.objective.check import Check
from calib.report import forecast, wording
from calib.report.invocation import PLACEHOLDER, free_output
from calib.report.report import NextStep, Report

NOT_RUN = "Its size, speed and accuracy are not known until it has run, and it may be slower than float."
MAY_BE_SLOWER = "a speed that may be under float's"


def price(accuracy: str, size: float, speed: str) -> str:
    return f"Expect {accuracy}, about {wording.size(round(size))}, and {speed}."


def as_it_is(report: Report) -> str:
    """The price of an offer that changes only the gate."""
    comparison = report.comparison
    size, speed = wording.size(comparison.quantized_model.bytes), wording.speed(comparison.speedup)
    return f"The model stays as accurate as it is, at {size} and {speed}."


def with_more_samples(report: Report, steps: Iterable[NextStep], samples: str = "samples") -> tuple[NextStep, ...]:
    """Where a figure is itself past its limit, more samples would only prove that, so they come last."""
    if not (needed := wording.samples_needed(report)):
        return tuple(steps)
    misses = any(check.misses for check in report.failures)
    text = f"Gate it on about {needed:,} {samples}, on which it is likely to {'fail' if misses else 'pass'}."
    flags = "--eval" if report.quantization else "--data", PLACEHOLDER
    more = NextStep(f"{text} Put their path for {PLACEHOLDER}.", flags)
    return (*steps, more) if misses else (more, *steps)


def looser_limits(report: Report, checks: Iterable[Check]) -> NextStep | None:
    if (looser := forecast.limits_within_reach(report, checks)) is None:
        return None
    return NextStep(f"This loosens {looser.words}, so run it only if you accept that. {as_it_is(report)}", looser.flags)


def own_model(report: Report) -> NextStep:
    """For a model that `compare` failed."""
    text = f"Quantize the float model with calib. For {PLACEHOLDER}, put samples that are not the gate's."
    model = report.invocation.float_model if report.invocation else report.comparison.float_model.path
    return NextStep(f"{text} {NOT_RUN}", ("-o", free_output(report.model_to_run(model))))
