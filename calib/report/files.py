"""Writing a report in the format that a file's extension names."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from calib.errors import InputError
from calib.files import write_text
from calib.report.html import to_html
from calib.report.json_file import to_json
from calib.report.junit import to_junit
from calib.report.markdown import to_markdown
from calib.report.report import Report
from calib.report.sharing import without_data

_FORMATS: dict[str, Callable[[Report], str]] = {
    ".html": to_html,
    ".json": to_json,
    ".md": to_markdown,
    ".xml": to_junit,
}


@dataclass(frozen=True)
class ReportFiles:
    """The reports that a job is to write."""

    paths: tuple[Path, ...] = ()
    examples: bool = True
    """Whether an HTML page shows some of the user's data. No other format ever does."""

    @classmethod
    def of(cls, paths: Iterable[str | Path], *, examples: bool = True) -> "ReportFiles":
        files = cls(tuple(map(Path, paths)), examples)
        for path in files.paths:
            _format_of(path)
        return files

    def write(self, report: Report, draft_of: Callable[[Path], Path]) -> None:
        for path in self.paths:
            write_report(report if self.examples else without_data(report), draft_of(path))


def write_report(report: Report, path: str | Path) -> None:
    write_text(Path(path), _format_of(Path(path))(report))


def _format_of(path: Path) -> Callable[[Report], str]:
    if path.suffix.lower() not in _FORMATS:
        raise InputError(path, "its extension names no report format", f"End it with one of {', '.join(_FORMATS)}.")
    return _FORMATS[path.suffix.lower()]
