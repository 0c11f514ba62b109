"""Writing a report in the format that a file's extension names."""

from collections.abc import Callable, Iterable
from pathlib import Path

from calib.errors import InputError
from calib.files import write_text
from calib.report.html import to_html
from calib.report.json_file import to_json
from calib.report.junit import to_junit
from calib.report.markdown import to_markdown
from calib.report.report import Report

_FORMATS: dict[str, Callable[[Report], str]] = {
    ".html": to_html,
    ".json": to_json,
    ".md": to_markdown,
    ".xml": to_junit,
}


def check_report_paths(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.suffix.lower() not in _FORMATS:
            raise InputError(path, "its extension names no report format", f"End it with one of {', '.join(_FORMATS)}.")


def write_report(report: Report, path: str | Path) -> None:
    path = Path(path)
    check_report_paths([path])
    write_text(path, _FORMATS[path.suffix.lower()](report))
