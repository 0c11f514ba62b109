"""Checks against an earlier report."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from calib.compare.results import Comparison
from calib.errors import InputError, unreadable
from calib.formats import REPORT_FORMAT, REPORT_VERSION
from calib.objective.check import Check, bounded, uncomputable
from calib.objective.thresholds import OutputThresholds, Thresholds

# Room for what another CPU or runtime release changes in an unchanged model.
_SQNR_SLACK, _POINTS_SLACK, _SIZE_SLACK, _METRIC_SLACK = 1.0, 1.0, 0.02, 0.01
# Above this the error is float rounding, which may differ by many decibels.
_LOSSLESS_DB = 80.0


@dataclass(frozen=True)
class Baseline:
    sqnr_db: dict[str, float | None]
    agreement: dict[str, float | None]
    top1: float | None
    metric: tuple[str, float | None] | None
    bytes: float
    samples_sha256: str


def read_baseline(path: Path) -> Baseline:
    fix = "Give a file that calib wrote with `--report FILE.json`."
    try:
        report = json.loads(path.read_text(encoding="utf-8-sig"))
        if report["format"] != REPORT_FORMAT:
            raise KeyError("format")
        if report["version"] <= REPORT_VERSION:
            return _baseline(report["comparison"])
    except OSError as error:
        raise unreadable(path, error, fix) from error
    except (ValueError, LookupError, TypeError, RecursionError, OverflowError) as error:
        raise InputError(path, "not a JSON report of calib's, or a damaged one", fix) from error
    raise InputError(
        path, f"its format is version {report['version']}, and this calib reads {REPORT_VERSION}", "Upgrade calib."
    )


def _baseline(comparison: Any) -> Baseline:
    outputs, accuracy, metric = (
        {o["name"]: o for o in comparison["outputs"]},
        comparison["accuracy"],
        comparison["metric"],
    )
    return Baseline(
        sqnr_db={name: None if o["discrete"] else _number(o["sqnr_db"]) for name, o in outputs.items()},
        agreement={name: _number(o["agreement"] and o["agreement"]["percent"]) for name, o in outputs.items()},
        top1=_number(accuracy and accuracy["quantized_top1"]["percent"]),
        metric=(metric["name"], _number(metric["quantized_value"])) if metric else None,
        bytes=int(comparison["quantized_model"]["bytes"]),
        samples_sha256=comparison["samples_sha256"],
    )


def _number(value: Any) -> float | None:
    if value is not None and not math.isfinite(value):
        raise ValueError(value)
    return None if value is None else float(value)


def check_baseline(comparison: Comparison, baseline: Baseline, thresholds: Thresholds) -> Iterator[Check]:
    """What the baseline measured must be measured again, and be no worse. Latency is too noisy to be held to it."""
    outputs = {output.name: output for output in comparison.outputs}
    for name, sqnr in baseline.sqnr_db.items():
        if thresholds.outputs.get(name, OutputThresholds()).ignore:
            continue
        output, agreement = outputs.get(name), baseline.agreement[name]
        if sqnr is not None:
            yield _held("sqnr", name, output.sqnr_db if output else None, min(sqnr, _LOSSLESS_DB) - _SQNR_SLACK, " dB")
        if agreement is not None:
            percent = output.agreement.percent if output and output.agreement else None
            yield _held("agreement", name, percent, agreement - _POINTS_SLACK, "%")
    if baseline.top1 is not None:
        top1 = comparison.accuracy.quantized_top1.percent if comparison.accuracy else None
        yield _held("top-1", None, top1, baseline.top1 - _POINTS_SLACK, "%")
    if baseline.metric and (old := baseline.metric[1]) is not None:
        same = comparison.metric if comparison.metric and comparison.metric.name == baseline.metric[0] else None
        lower = thresholds.metric_lower_is_better
        limit = old + abs(old) * (_METRIC_SLACK if lower else -_METRIC_SLACK)
        yield _held("metric", None, same.quantized_value if same else None, limit, "", digits=4, upper=lower)
    limit = int(baseline.bytes * (1 + _SIZE_SLACK))
    yield _held("size", None, comparison.quantized_model.bytes, limit, " bytes", digits=0, upper=True)


def _held(
    what: str, output: str | None, now: float | None, limit: float, unit: str, *, digits: int = 2, upper: bool = False
) -> Check:
    if now is None:
        return uncomputable(f"baseline {what}", output, limit, "the baseline has this figure, but this run does not")
    return bounded(f"baseline {what}", output, now, limit, unit, digits=digits, upper=upper)
