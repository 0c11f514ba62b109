"""Checks of a task's own figures, and of the scores that labels or a metric give."""

import math
from collections.abc import Iterator
from dataclasses import replace

from calib.objective.check import Check, bounded, doubted, excused, uncomputable
from calib.objective.intervals import paired_trials_needed
from calib.objective.results import Accuracy, MetricResult, TaskFigure
from calib.objective.tasks.task import Standard
from calib.objective.thresholds import Thresholds

# A metric's unit is unknown. For one that counts up to 100, this share is about a point.
_METRIC_LOSS = 0.01


def check_figure(kind: str, output: str, figure: TaskFigure, limit: float, *, upper: bool) -> Check:
    if figure.value is None:
        return uncomputable(kind, output, limit, "the output changed its shape, or holds NaN, infinity or nothing")
    return bounded(kind, output, figure.value, limit, figure.unit, digits=1 if figure.unit else 4, upper=upper)


def check_points_lost(output: str, figure: TaskFigure, limit: float) -> Check:
    if figure.value is None:
        return uncomputable("score drop", output, limit, "the labels give no score")
    check = bounded("score drop", output, figure.value, limit, " points", digits=2, upper=True)
    if figure.low is None or figure.high is None or not figure.low <= limit < figure.high:
        return check
    interval = f"{figure.low:.1f} to {figure.high:.1f} points"
    return replace(check, caveat=f"the 95% interval is {interval}; more samples would settle it.")


def check_standard(standard: Standard, output: str, figure: TaskFigure, limit: float) -> Check:
    upper = standard.healthy < standard.limit
    check = check_figure(standard.kind, output, figure, limit, upper=upper)
    if check.passed or figure.low is None or figure.high is None or limit == standard.healthy:
        return check
    if figure.low <= standard.healthy if upper else figure.high >= standard.healthy:
        interval = f"{figure.low:.3g} to {figure.high:.3g}{figure.unit}"
        return excused(replace(check, caveat=f"the 95% interval is {interval}; more samples would settle it."))
    return check


def allowed_metric_loss(thresholds: Thresholds, float_value: float) -> float | None:
    if thresholds.max_metric_loss is None and thresholds.metric_bound is None:
        return _METRIC_LOSS * abs(float_value)
    return thresholds.max_metric_loss


def metric_points(thresholds: Thresholds, float_value: float) -> float:
    """How much of its float value the metric may lose, in per cent."""
    losses = [allowed_metric_loss(thresholds, float_value)]
    if (bound := thresholds.metric_bound) is not None:
        losses.append(bound - float_value if thresholds.metric_lower_is_better else float_value - bound)
    allowed = min(loss for loss in losses if loss is not None)
    return 100 * allowed / max(abs(float_value), 1e-30)


def check_drop(accuracy: Accuracy | None, limit: float) -> Check:
    if accuracy is None:
        return uncomputable("top-1 drop", None, limit, "the labels could not be matched with an output")
    check = bounded("top-1 drop", None, accuracy.drop, limit, " points", digits=2, upper=True)
    if not accuracy.drop_low <= limit < accuracy.drop_high:
        return check
    return doubted(check, accuracy.drop_low, accuracy.drop_high, " points", _samples_needed(accuracy, limit))


def _samples_needed(accuracy: Accuracy, limit: float) -> int | None:
    samples, gap = accuracy.float_top1.count, abs(limit - accuracy.drop) / 100
    if math.isclose(accuracy.drop, limit):
        return None
    variance = accuracy.changed / samples - (accuracy.drop / 100) ** 2
    return max(samples + 1, paired_trials_needed(variance, gap))


def check_metric(metric: MetricResult, thresholds: Thresholds) -> Iterator[Check]:
    before, after, lower = metric.float_value, metric.quantized_value, thresholds.metric_lower_is_better
    if before is None or after is None:
        yield uncomputable("metric", None, thresholds.metric_bound, f"{metric.name} gave NaN or infinity")
        return
    if thresholds.metric_bound is not None:
        yield bounded("metric", None, after, thresholds.metric_bound, "", digits=4, upper=lower)
    if (allowed := allowed_metric_loss(thresholds, before)) is not None:
        yield bounded(
            "metric loss", None, after - before if lower else before - after, allowed, "", digits=4, upper=True
        )
