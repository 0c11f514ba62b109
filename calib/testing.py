"""The gate as an assertion, for pytest or any other test runner."""

from pathlib import Path
from typing import Any

from calib.data.open import DataSource
from calib.data.options import DataOptions
from calib.jobs.api import compare_files
from calib.objective.options import CompareOptions
from calib.objective.thresholds import Thresholds
from calib.report.report import Report
from calib.report.wording import basis, layer_rows, model_place, printable


def assert_faithful(
    float_model: str | Path,
    quantized: str | Path,
    data: DataSource,
    *,
    options: CompareOptions | None = None,
    data_options: DataOptions | None = None,
    **thresholds: Any,
) -> Report:
    """Compare the models and assert that the gate passes. Other keywords are fields of `Thresholds`."""
    __tracebackhide__ = True
    limits, options = Thresholds(**thresholds), options or CompareOptions(layers="default")
    report = compare_files(float_model, quantized, data, thresholds=limits, options=options, data_options=data_options)
    assert_passed(report)
    return report


def assert_passed(report: Report) -> None:
    """Raise an AssertionError that lists the failed checks, the most harmful layers and what to try."""
    __tracebackhide__ = True
    if report.passed:
        return
    lines = [f"{model_place(report.comparison)} {basis(report)}:"]
    lines += [f"  {check.name}: {check.detail}. {check.caveat or ''}".rstrip() for check in report.failures]
    lines += [f"  harm: {row[0]}, {row[-1]} of the error" for row in layer_rows(report.comparison, 3)]
    lines += [f"  next: {step.text} {step.command}".rstrip() for step in report.next_steps]
    raise AssertionError("\n".join(map(printable, lines)))
