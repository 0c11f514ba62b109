"""A report on one screen."""

import shlex
from collections.abc import Sequence
from pathlib import PurePath

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from calib.report import wording
from calib.report.report import Report
from calib_cli.terminal import plain

_LINES = 21
_WIDEST = 100
# The most table rows, remarks and next steps, and the lines between sections. The first that fits is used.
_LAYOUTS = ((5, 3, 3, 1), (3, 2, 2, 1), (3, 2, 2, 0), (3, 2, 1, 0), (3, 1, 1, 0), (2, 1, 1, 0), (1, 1, 1, 0))


def show_report(console: Console, report: Report) -> None:
    """Can it ship, where did it lose accuracy, and what to try next."""
    width = min(console.width, _WIDEST)
    for rows, remarks, steps, gaps in _LAYOUTS:
        sections = [
            _verdict(console, report, width, rows),
            [*_tasks(console, report, width, remarks), *_figures(report, width)],
            _table(wording.OUTPUT_COLUMNS, [*map(wording.output_row, wording.outputs_by_concern(report))], rows, width),
            _layers(report, min(rows, 3), width),
            [*_remarks(console, report, width, remarks), *_steps(console, report, width, steps)],
        ]
        gap = [Text()] * gaps
        lines = [line for section in sections if section for line in (*gap, *section)][len(gap) :]
        if len(lines) <= _LINES:
            break
    for line in lines:
        console.print(line, soft_wrap=True)


def _verdict(console: Console, report: Report, width: int, most: int) -> list[Text]:
    verdict = Text.assemble((wording.verdict(report), "bold green" if report.passed else "bold red"), " ")
    name = PurePath(report.comparison.quantized_model.path).name
    lines = _wrapped(console, verdict + plain(f"{wording.basis(report)}: {name}"), width, 1)
    for check in report.failures[:most]:
        lines += _wrapped(console, plain(f"x {check.name}: ", "red") + plain(check.detail), width, 2)
    return lines + _more(len(report.failures) - most)


def _tasks(console: Console, report: Report, width: int, most: int) -> list[Text]:
    return [line for text in wording.task_choices(report)[:most] for line in _wrapped(console, plain(text), width, 2)]


def _figures(report: Report, width: int) -> list[Text]:
    rows = [(figure.label, figure.value, figure.detail) for figure in wording.figures(report)]
    lines = [plain(f"{label:<16} ") + plain(f"{value:<15} ", "bold") + plain(detail) for label, value, detail in rows]
    for port in report.comparison.ports[:2]:
        lines.append(plain(f"{port.direction.title() + ' ' + port.name:<16} {wording.encoding(port.encoding)}"))
    for line in lines:
        line.truncate(width, overflow="crop")
    return lines


def _layers(report: Report, most: int, width: int) -> list[Text]:
    rows = [wording.layer_row(layer) for layer in report.comparison.ranked_layers[:most]]
    return _table(wording.LAYER_COLUMNS, rows, most, width)


def _remarks(console: Console, report: Report, width: int, most: int) -> list[Text]:
    remarks = wording.remarks(report)
    notes = (plain("Note: ", "yellow") + plain(remark) for remark in remarks[:most])
    return [line for note in notes for line in _wrapped(console, note, width, 2)] + _more(len(remarks) - most)


def _steps(console: Console, report: Report, width: int, most: int) -> list[Text]:
    lines = []
    for step in report.next_steps[:most]:
        lines += _wrapped(console, plain("Next: ", "cyan") + plain(step.text), width, 2)
        # Never cut, and broken only between flags with a backslash, so that they can be pasted.
        pieces: list[str] = []
        for start in range(0, len(step.flags), 2):
            piece = shlex.join(step.flags[start : start + 2])
            if pieces and cell_len(f"  {pieces[-1]} {piece} \\") <= width:
                pieces[-1] += f" {piece}"
            else:
                pieces.append(piece)
        lines += [plain(f"  {piece}" + " \\" * (i < len(pieces)), "bold") for i, piece in enumerate(pieces, 1)]
    return lines


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]], most: int, width: int) -> list[Text]:
    """Names are cut at their start, since layers in one block differ at the end."""
    if not rows:
        return []
    cells = [[wording.printable(cell) for cell in row] for row in (columns, *rows[:most])]
    first, *widths = (max(map(cell_len, column)) for column in zip(*cells, strict=True))
    first = max(8, min(first, width - sum(widths) - 2 * len(widths)))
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


def _wrapped(console: Console, text: Text, width: int, most: int) -> list[Text]:
    first, *rest = text.wrap(console, width - 2)
    lines = [first, *(Text("  ") + line for line in rest)]
    if len(lines) > most:
        lines[most - 1].truncate(width - 3, overflow="crop")
        lines[most - 1].append("...")
    for line in lines:
        line.rstrip()
    return lines[:most]


def _more(count: int) -> list[Text]:
    return [Text(f"  and {count} more; --report lists all", "dim")] if count > 0 else []
