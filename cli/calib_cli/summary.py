"""A report on one screen. What does not fit is left out whole, and no sentence is cut."""

import shlex
from collections.abc import Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from calib.objective.check import Outcome
from calib.report import wording
from calib.report.figures import Figure, accuracy_figures, gains, headline
from calib.report.invocation import in_pairs
from calib.report.report import NextStep, Report
from calib_cli.terminal import plain

_LINES, _WIDEST = 23, 100
_LABEL_WIDTH, _WIDEST_LABEL, _VALUE_WIDTH = 16, 20, 14
_COLOURS = {Outcome.PASSED: "green", Outcome.UNDECIDED: "yellow", Outcome.FAILED: "red"}


class _Layout(NamedTuple):
    """The most of each part to show."""

    failures: int
    figures: int
    rows: int
    remarks: int
    steps: int
    gaps: int


# The first that fits is used.
_LAYOUTS = (
    _Layout(5, 8, 3, 3, 3, 1),
    _Layout(3, 6, 2, 2, 2, 1),
    _Layout(3, 6, 1, 2, 2, 0),
    _Layout(3, 4, 0, 2, 2, 0),
    _Layout(2, 2, 0, 1, 2, 0),
    _Layout(2, 2, 0, 1, 1, 0),
    _Layout(1, 0, 0, 1, 1, 0),
)


def show_report(console: Console, report: Report) -> None:
    """Can it ship, where did it lose accuracy, and what to do next."""
    screen = _Screen(console, report)
    for layout in _LAYOUTS:
        if len(lines := screen.lines(layout)) <= _LINES:
            break
    for line in lines:
        console.print(line, soft_wrap=True)


class _Screen:
    def __init__(self, console: Console, report: Report) -> None:
        self._console, self._report, self._width = console, report, min(console.width, _WIDEST)

    def lines(self, most: _Layout) -> list[Text]:
        report, gap = self._report, [Text()] * most.gaps
        outputs = [wording.output_row(output) for output in wording.outputs_by_concern(report)]
        sections = [
            self._verdict(most.failures),
            [*self._figures(most.figures), *self._tasks(most.remarks)],
            self._table(wording.OUTPUT_COLUMNS, outputs, most.rows),
            self._table(wording.LAYER_COLUMNS, wording.layer_rows(report.comparison, most.rows), most.rows),
            [*self._remarks(most.remarks), *self._steps(most.steps)],
        ]
        return [line for section in sections if section for line in (*gap, *section)][len(gap) :]

    def _verdict(self, most: int) -> list[Text]:
        report = self._report
        word, name = wording.verdict(report), wording.model_place(report.comparison)
        figure = headline(report) + ", on calibration data" * (report.measured_on == "calibration")
        lines = self._wrapped(Text(f"{word}  ", f"bold {_COLOURS[report.outcome]}") + plain(figure))
        lines += self._wrapped(plain(f"{name} {wording.basis(report)}."))
        for check in report.failures[1:most]:
            mark = "x" if check.outcome is Outcome.FAILED else "?"
            lines += self._wrapped(plain(f"{mark} {check.name}: ", _COLOURS[check.outcome]) + plain(check.detail))
        lines += _more(len(report.failures) - most)
        return lines + (self._wrapped(plain(doubt, "yellow")) if (doubt := wording.doubt(report)) else [])

    def _figures(self, most: int) -> list[Text]:
        """In a pass, the first one is the headline."""
        comparison, start = self._report.comparison, int(self._report.passed)
        figures = [*accuracy_figures(comparison)[start : most + 1], *gains(comparison)]
        figures += [
            Figure(f"{port.direction.title()} {port.name}", "integer", wording.encoding(port.encoding))
            for port in comparison.ports[:2]
        ]
        lines, widths = [], [len(figure.label) for figure in figures if len(figure.label) <= _WIDEST_LABEL]
        label_width = max([_LABEL_WIDTH, *widths])
        for figure in figures:
            named = plain(f"{figure.label:<{label_width}} ") + plain(f"{figure.value:<{_VALUE_WIDTH}} ", "bold")
            indent = label_width + _VALUE_WIDTH + 2
            if named.cell_len > indent or self._width < 2 * indent:
                lines += self._wrapped(named + plain(figure.detail))
                continue
            first, *rest = plain(figure.detail).wrap(self._console, self._width - indent)
            lines += [named + first, *(Text(" " * indent) + line for line in rest)]
        for line in lines:
            line.rstrip()
        return lines

    def _tasks(self, most: int) -> list[Text]:
        texts = [*wording.task_choices(self._report)[:most], wording.runtime_needed(self._report.comparison)]
        return self._wrapped(plain(" ".join(texts))) if any(texts) else []

    def _remarks(self, most: int) -> list[Text]:
        remarks = wording.remarks(self._report)
        notes = (plain("Note: ", "yellow") + plain(remark) for remark in remarks[:most])
        return [line for note in notes for line in self._wrapped(note)] + _more(len(remarks) - most)

    def _steps(self, most: int) -> list[Text]:
        lines = []
        for number, step in enumerate(self._report.next_steps[:most]):
            lines += self._wrapped(plain("Or: " if number else "Next: ", "cyan") + plain(step.text))
            lines += self._command(step)
        return lines + _more(len(self._report.next_steps) - most)

    def _command(self, step: NextStep) -> list[Text]:
        """Broken only between flags, with a backslash, so that it can be pasted."""
        whole, lines = self._report.template_for(step), list[str]()
        for piece in whole.pieces if whole else map(shlex.join, in_pairs(step.flags)):
            if lines and cell_len(f"  {lines[-1]} {piece} \\") <= self._width:
                lines[-1] += f" {piece}"
            else:
                lines.append(piece)
        return [plain(f"  {line}" + " \\" * (i < len(lines)), "bold") for i, line in enumerate(lines, 1)]

    def _table(self, columns: Sequence[str], rows: Sequence[Sequence[str]], most: int) -> list[Text]:
        """Names are cut at their start, since layers in one block differ at the end."""
        if not rows or not most:
            return []
        columns, shown = wording.filled(columns, rows[:most])
        cells = [[wording.printable(cell) for cell in row] for row in (columns, *shown)]
        first, *widths = (max(map(cell_len, column)) for column in zip(*cells, strict=True))
        first = max(8, min(first, self._width - sum(widths) - 2 * len(widths)))
        lines: list[Text] = []
        for name, *others in cells:
            if cell_len(name) > first:
                name = name[-first:]
                while cell_len(name) > first - 3:
                    name = name[1:]
                name = f"...{name}"
            padded = [cell.rjust(size) for cell, size in zip(others, widths, strict=True)]
            lines.append(Text("  ".join([name + " " * (first - cell_len(name)), *padded]), "" if lines else "dim"))
        return lines + _more(len(rows) - most)

    def _wrapped(self, text: Text) -> list[Text]:
        text.rstrip()
        first, *rest = text.wrap(self._console, self._width - 2)
        lines = [first, *(Text("  ") + line for line in rest)]
        for line in lines:
            line.rstrip()
        return lines


def _more(count: int) -> list[Text]:
    return [Text(f"  and {count} more; --report lists all", "dim")] if count > 0 else []
