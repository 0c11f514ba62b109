"""The report for a pull request comment or a job summary."""

import re
from collections.abc import Sequence

from calib.objective.check import Outcome
from calib.report import wording
from calib.report.figures import all_figures, headline
from calib.report.report import Report
from calib.report.sharing import without_data

_ROWS, _FIGURES, _LAYERS, _REMARKS, _LONGEST = 10, 20, 5, 6, 1000
_MARKS = {Outcome.PASSED: "✅", Outcome.UNDECIDED: "❓", Outcome.FAILED: "❌"}


def to_markdown(report: Report) -> str:
    report = without_data(report)
    comparison = report.comparison
    models = f"{_text(wording.model_place(comparison))} against {_text(comparison.float_model.path)}"
    checks = [*report.failures, *(check for check in report.checks if check.passed)]
    blocks = [
        f"## {_MARKS[report.outcome]} calib: {wording.verdict(report)}",
        _text(headline(report)),
        _text(f"It {wording.basis(report)}. {wording.doubt(report)}".strip()),
        models,
        " ".join(map(_text, [*wording.task_choices(report)[:_ROWS], wording.runtime_needed(comparison)])).strip(),
        _table(("Figure", "Result", "Detail"), [(f.label, f.value, f.detail) for f in all_figures(report)], _FIGURES),
        _table(wording.OUTPUT_COLUMNS, [wording.output_row(output) for output in wording.outputs_by_concern(report)]),
        _table(
            ("Check", "Result", "Detail"),
            [(c.name, c.outcome if c.passed else c.outcome.upper(), c.detail) for c in checks],
        ),
        _table(wording.OFF_KERNEL_COLUMNS, wording.off_kernel_rows(comparison)),
        _table(wording.FLOAT_WEIGHT_COLUMNS, wording.float_weight_rows(report)),
        _table(("Integer port", "Parameters"), [(p.name, wording.encoding(p.encoding)) for p in comparison.ports]),
        _table(wording.LAYER_COLUMNS, wording.layer_rows(comparison, _LAYERS)),
        _text(comparison.layers_note),
    ]
    if remarks := wording.remarks(report):
        blocks += ["### Notes", "\n".join(f"- {_text(remark)}" for remark in remarks[:_REMARKS])]
        blocks += [f"And {len(remarks) - _REMARKS} more."] * (len(remarks) > _REMARKS)
    if report.next_steps:
        steps = (f"- {_text(step.text)} {_code(wording.command(report, step))}".rstrip() for step in report.next_steps)
        blocks += ["### Next steps", "\n".join(steps)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]], most: int = _ROWS) -> str:
    if not rows:
        return ""
    columns, shown = wording.filled(columns, rows[:most])
    lines = [columns, ["---"] * len(columns), *([_text(cell) for cell in row] for row in shown)]
    more = f"\n\nAnd {len(rows) - most} more." if len(rows) > most else ""
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + more


def _text(text: str) -> str:
    text = wording.printable(text if len(text) <= _LONGEST else text[:_LONGEST] + "...")
    # An underscore inside a word is no emphasis. A hyphen, plus or number starts a list only at the start.
    escaped = re.sub(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=[\w+-]+:|//)|^[-+](?=\s)", r"\\\g<0>", text)
    return re.sub(r"^(\d+)([.)]\s)", r"\1\\\2", escaped)


def _code(text: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " * ("`" in text)
    return text and f"{fence}{padding}{wording.printable(text)}{padding}{fence}"
