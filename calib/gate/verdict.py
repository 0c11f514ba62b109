"""The whole gate."""

import math
from collections.abc import Iterator

from calib.compare.results import Comparison
from calib.gate.baseline import Baseline, check_baseline
from calib.objective.check import Check, bounded, doubted, named, uncomputable
from calib.objective.checks import check_outputs
from calib.objective.intervals import paired_trials_needed
from calib.objective.results import Accuracy, MetricResult
from calib.objective.thresholds import Thresholds

_METRIC_LOSS = 0.01


def run_gate(
    comparison: Comparison, thresholds: Thresholds, baseline: Baseline | None = None, failure: str | None = None
) -> tuple[Check, ...]:
    """Every check. `failure` is the quantizer's own reason why its result is of no use."""
    judged = [output.name for output in comparison.outputs] if comparison.metric else []
    if thresholds.max_drop is not None and comparison.accuracy:
        judged.append(comparison.accuracy.output)
    checks = [Check(*named("quantization"), False, failure)] if failure else []
    checks += check_outputs(comparison.outputs, thresholds, judged_otherwise=judged)
    if thresholds.max_drop is not None:
        checks.append(_drop(comparison.accuracy, thresholds.max_drop))
    if comparison.metric:
        checks += _metric(comparison.metric, thresholds)
    if thresholds.min_speedup is not None:
        checks.append(bounded("speed-up", None, comparison.speedup, thresholds.min_speedup, "x", digits=2))
    if thresholds.max_size is not None:
        size = comparison.quantized_model.bytes
        checks.append(bounded("size", None, size, thresholds.max_size, " bytes", digits=0, upper=True))
    if baseline:
        checks += check_baseline(comparison, baseline, thresholds)
    return tuple(checks)


def _drop(accuracy: Accuracy | None, limit: float) -> Check:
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


def _metric(metric: MetricResult, thresholds: Thresholds) -> Iterator[Check]:
    before, after, lower = metric.float_value, metric.quantized_value, thresholds.metric_lower_is_better
    if before is None or after is None:
        yield uncomputable("metric", None, thresholds.metric_bound, f"{metric.name} gave NaN or infinity")
        return
    if thresholds.metric_bound is not None:
        yield bounded("metric", None, after, thresholds.metric_bound, "", digits=4, upper=lower)
    allowed = thresholds.max_metric_loss
    if allowed is None and thresholds.metric_bound is None:
        allowed = _METRIC_LOSS * abs(before)
    if allowed is not None:
        yield bounded(
            "metric loss", None, after - before if lower else before - after, allowed, "", digits=4, upper=True
        )
