"""A report as it may be posted or committed: figures and the names of samples, and nothing that is in a sample."""

import re
from dataclasses import replace

from calib.report.report import Report

# A warning about a sample that was skipped quotes the value at fault.
_ABOUT_A_SAMPLE = "Skipped "
_QUOTED = re.compile(r"""(?<!column )(?<!\w)('([^'\\]|\\.)*'|"([^"\\]|\\.)*")(?!\w)""", re.DOTALL)


def without_data(report: Report) -> Report:
    tasks = tuple(replace(task, examples=()) for task in report.comparison.tasks)
    outputs = tuple(replace(output, points=()) for output in report.comparison.outputs)
    warnings = (_QUOTED.sub("'...'", text) if text.startswith(_ABOUT_A_SAMPLE) else text for text in report.warnings)
    return replace(report, comparison=replace(report.comparison, tasks=tasks, outputs=outputs), warnings=(*warnings,))


def holds_data(report: Report) -> bool:
    return without_data(report) != report
