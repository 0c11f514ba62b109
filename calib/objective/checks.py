"""The checks that no task decides: of an output's plain values, of the labels' score, and of a metric."""

from collections.abc import Iterator, Mapping

from calib.objective.check import Check, Claim, Limit, bounded, count_limit, finding, uncomputable
from calib.objective.outputs import COSINE, SQNR
from calib.objective.results import (
    AGREEMENT,
    DEFAULT_DROP,
    POINTS_LOST,
    SKILL,
    MetricResult,
    OutputComparison,
    TaskFigure,
)
from calib.objective.thresholds import OutputThresholds, Thresholds

# An error with a tenth of the signal's energy. In probabilities, one changed answer in twenty makes as much.
_DEFAULT_SQNR, _PROBABILITY_SQNR = 10.0, 6.0
# A float model that gets less of the way from guessing to perfect has nothing to lose: the labels are not its own.
SKILL_LIMIT = Limit("float above chance", SKILL, 10.0)
# A metric's unit is unknown. For one that counts up to 100, this share is about a point.
_METRIC_LOSS = 0.01


def output_findings(output: OutputComparison, *, by_value: bool) -> Iterator[Check]:
    """What no mean shows. These can only fail a model."""
    faults = [
        f"{fault.samples:,} of {output.samples:,} samples, first {fault.first_sample}: {fault.detail}"
        for fault in output.faults
    ]
    detail = "; ".join(faults) or "same shapes as float, and no new NaN or infinity"
    yield finding("validity", output.name, not faults, detail)
    if by_value and output.values and not output.discrete:
        yield from (_slices(output), _samples(output))


def output_claims(
    output: OutputComparison, figures: Mapping[str, TaskFigure], limits: OutputThresholds, *, by_value: bool
) -> Iterator[Claim]:
    sqnr, invalid = limits.min_sqnr, "it holds NaN or infinity, or no numbers at all"
    if sqnr is None and by_value and output.values and not output.discrete:
        sqnr = _PROBABILITY_SQNR if output.scores == "probabilities" else _DEFAULT_SQNR
    if sqnr is not None:
        yield Claim(Limit("sqnr", SQNR, sqnr), output.name, figures.get(SQNR), invalid)
    if limits.min_cosine is not None:
        yield Claim(Limit("cosine", COSINE, limits.min_cosine), output.name, figures.get(COSINE), invalid)
    if limits.min_agreement is not None:
        no_choice = (
            f"its shape {list(output.shape)} offers no choice on --argmax-axis; use --min-agreement NAME=PERCENT"
        )
        limit = Limit("agreement", AGREEMENT, limits.min_agreement, is_count=True)
        yield Claim(limit, output.name, figures.get(AGREEMENT), no_choice)


def label_claims(
    kind: str, output: str | None, figures: Mapping[str, TaskFigure], max_drop: float | None, why_missing: str
) -> Iterator[Claim]:
    default = count_limit(kind, POINTS_LOST, DEFAULT_DROP)
    limit = default if max_drop is None else Limit(kind, POINTS_LOST, max_drop, is_count=True)
    yield Claim(limit, output, figures.get(POINTS_LOST), why_missing)
    if SKILL in figures:
        yield Claim(SKILL_LIMIT, output, figures[SKILL], why_missing)


def allowed_metric_loss(thresholds: Thresholds, float_value: float) -> float | None:
    if thresholds.max_metric_loss is None and thresholds.metric_bound is None:
        return _METRIC_LOSS * abs(float_value)
    return thresholds.max_metric_loss


def metric_room(thresholds: Thresholds, float_value: float) -> float:
    """How much worse than the float model's value the metric may be."""
    losses = [allowed_metric_loss(thresholds, float_value)]
    if (bound := thresholds.metric_bound) is not None:
        losses.append(bound - float_value if thresholds.metric_lower_is_better else float_value - bound)
    return min(loss for loss in losses if loss is not None)


def check_metric(metric: MetricResult, thresholds: Thresholds) -> Iterator[Check]:
    """A metric is one number for all samples, so it has no interval, and the other checks stay beside it."""
    before, after, lower = metric.float_value, metric.quantized_value, thresholds.metric_lower_is_better
    if before is None or after is None:
        yield uncomputable("metric", None, thresholds.metric_bound, f"{metric.name} gave NaN or infinity")
        return
    if thresholds.metric_bound is not None:
        yield bounded("metric", None, after, thresholds.metric_bound, "", digits=4, upper=lower)
    if (allowed := allowed_metric_loss(thresholds, before)) is not None:
        loss = after - before if lower else before - after
        yield bounded("metric loss", None, loss, allowed, "", digits=4, upper=True)


def _slices(output: OutputComparison) -> Check:
    lost = [part for part in output.slices if part.lost]
    detail = "; ".join(f"{output.name}{part.index} is lost, at {part.sqnr_db:z.1f} dB" for part in lost)
    weakest = output.slices[0].sqnr_db if output.slices else None
    return finding("slices", output.name, not lost, detail or "no slice is lost", weakest)


def _samples(output: OutputComparison) -> Check:
    worst = output.worst_samples[0]
    detail = f"none is lost; the worst is {worst.name}, at {worst.sqnr_db:z.1f} dB"
    if output.lost_samples:
        names = [f"{sample.name} ({sample.sqnr_db:z.1f} dB)" for sample in output.worst_samples if sample.lost]
        detail = f"{output.lost_samples:,} of {output.samples:,} lost: {', '.join(names)}"
        detail += f" and {output.lost_samples - len(names):,} more" if output.lost_samples > len(names) else ""
    return finding("worst samples", output.name, not output.lost_samples, detail, worst.sqnr_db)
