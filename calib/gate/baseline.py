"""Checks against an earlier report."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec

from calib.compare.results import Comparison
from calib.errors import InputError
from calib.formats import REPORT_FORMAT, REPORT_VERSION
from calib.objective.check import Check, bounded, uncomputable
from calib.objective.results import SKILL, Direction
from calib.objective.thresholds import OutputThresholds, Thresholds
from calib.stored import StoredFile

# Room for what another CPU or runtime release changes in an unchanged model.
_SQNR_SLACK, _POINTS_SLACK, _SIZE_SLACK, _METRIC_SLACK = 1.0, 1.0, 0.02, 0.01
# Above this the error is float rounding, which may differ by many decibels.
_LOSSLESS_DB, _LEAST_SLACK = 80.0, 1e-8


@dataclass(frozen=True)
class Baseline:
    sqnr_db: dict[str, float | None]
    agreement: dict[str, float | None]
    top1: float | None
    metric: tuple[str, float | None] | None
    bytes: float
    samples_sha256: str
    figures: dict[tuple[str, str], "_TaskFigure"]
    """Each task's, by its first output and their names."""


# What is read of a report. It may hold more, since a new field keeps the format's version.
_Figure = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]


@dataclass(frozen=True)
class _Rate:
    percent: Annotated[float, msgspec.Meta(ge=0, le=100)]


@dataclass(frozen=True)
class _Output:
    name: str
    discrete: bool
    sqnr_db: _Figure | None
    agreement: _Rate | None


@dataclass(frozen=True)
class _Accuracy:
    quantized_top1: _Rate


@dataclass(frozen=True)
class _Metric:
    name: str
    quantized_value: _Figure | None


@dataclass(frozen=True)
class _TaskFigure:
    name: str
    value: _Figure | None
    unit: str = ""
    float_value: _Figure | None = None
    worse: Direction | None = None


@dataclass(frozen=True)
class _Task:
    outputs: list[str]
    figures: list[_TaskFigure]


@dataclass(frozen=True)
class _Model:
    bytes: Annotated[int, msgspec.Meta(gt=0, lt=2**53)]


@dataclass(frozen=True)
class _Comparison:
    outputs: list[_Output]
    accuracy: _Accuracy | None
    metric: _Metric | None
    quantized_model: _Model
    samples_sha256: str
    tasks: tuple[_Task, ...] = ()


def read_baseline(path: Path) -> Baseline:
    file = StoredFile(path, "a JSON report of calib's", "Give a file that calib wrote with `--report FILE.json`.")
    report = file.document(REPORT_FORMAT, REPORT_VERSION)
    try:
        stored = file.check(report.get("comparison"), _Comparison, "comparison")
    except InputError as error:
        raise InputError(path, f"not {file.kind}, or a damaged one: {error.cause}", file.fix) from error
    baseline = Baseline(
        sqnr_db={output.name: None if output.discrete else output.sqnr_db for output in stored.outputs},
        agreement={output.name: output.agreement.percent if output.agreement else None for output in stored.outputs},
        top1=stored.accuracy.quantized_top1.percent if stored.accuracy else None,
        metric=(stored.metric.name, stored.metric.quantized_value) if stored.metric else None,
        bytes=stored.quantized_model.bytes,
        samples_sha256=stored.samples_sha256,
        figures={
            (output, one.name): one for task in stored.tasks for output in task.outputs[:1] for one in task.figures
        },
    )
    figures = [*baseline.sqnr_db.values(), *baseline.agreement.values(), baseline.top1]
    figures.append(baseline.metric[1] if baseline.metric else None)
    figures += [figure.value for figure in baseline.figures.values()]
    if all(figure is None for figure in figures):
        raise file.invalid("comparison.outputs", "no accuracy is recorded, so any model would pass")
    return baseline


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
    yield from _check_tasks(comparison, baseline, thresholds)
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


def _check_tasks(comparison: Comparison, baseline: Baseline, thresholds: Thresholds) -> Iterator[Check]:
    found = {(task.outputs[0], figure.name): figure for task in comparison.tasks for figure in task.figures}
    for (output, name), old in baseline.figures.items():
        now = found.get((output, name))
        # A report of the first releases does not say which way is worse, and has figures that are no longer measured.
        is_score = old.float_value is not None and not old.unit.endswith("/s")
        worse = now.worse if now else old.worse or ("lower" if is_score else None)
        is_ignored = thresholds.outputs.get(output, OutputThresholds()).ignore
        if worse and old.value is not None and name != SKILL and not is_ignored:
            limit, digits = _allowed(old.value, old, worse), 2 if old.unit or is_score else 4
            yield _held(
                name, output, now.value if now else None, limit, old.unit, digits=digits, upper=worse == "higher"
            )


def _allowed(value: float, figure: _TaskFigure, worse: Direction) -> float:
    sign, share = 1 if worse == "higher" else -1, 10 ** (_SQNR_SLACK / 10) - 1
    if figure.unit == " dB" and worse == "lower":
        return min(value, _LOSSLESS_DB) - _SQNR_SLACK
    if figure.unit in ("", " dB") and worse == "higher":
        return value + abs(value) * (share if figure.float_value is None else _METRIC_SLACK) + _LEAST_SLACK
    # A count against the float model varies more, the larger it is. A score against labels is held to a point.
    distance = 0 if figure.float_value is not None else value if worse == "higher" else 100 - value
    return value + sign * max(_POINTS_SLACK, share * distance * (figure.unit == "%"))


def _held(
    what: str, output: str | None, now: float | None, limit: float, unit: str, *, digits: int = 2, upper: bool = False
) -> Check:
    if now is None:
        return uncomputable(f"baseline {what}", output, limit, "the baseline has this figure, but this run does not")
    return bounded(f"baseline {what}", output, now, limit, unit, digits=digits, upper=upper)
