"""The report as strict JSON."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

from calib.formats import REPORT_FORMAT, REPORT_VERSION
from calib.report.report import Report
from calib.report.sharing import without_data
from calib.user_code import function_name


def to_json(report: Report) -> str:
    document: dict[str, Any] = {"format": REPORT_FORMAT, "version": REPORT_VERSION, "passed": report.passed}
    document["outcome"] = report.outcome
    document |= plain_data(without_data(report))
    document["command_line"] = report.invocation and report.invocation.line
    for step, entry in zip(report.next_steps, document["next_steps"], strict=True):
        entry["command_line"] = command.line if (command := report.command_for(step)) else None
    return json.dumps(document, allow_nan=False) + "\n"


def plain_data(value: Any) -> Any:
    """Only what JSON can hold. A number that is not finite becomes null."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, tuple | list):
        return [plain_data(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): plain_data(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return {field.name: plain_data(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if callable(value):
        return function_name(value)
    return plain_data(value.tolist()) if hasattr(value, "tolist") else str(value)
