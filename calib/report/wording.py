"""Figures as words, the same in every format."""

from collections.abc import Sequence
from dataclasses import dataclass

from calib.compare.results import Encoding, LayerComparison
from calib.objective.check import Check
from calib.objective.results import EXACT_DB, OutputComparison, Rate, TaskFigure
from calib.record import QuantizationRecord
from calib.report.report import Report

_OUTLIERS = 10
# Past this share, the weights that stay in float are listed in the reports only.
_WELL_COVERED = 0.95
# More tasks than this are left to the table of outputs.
_HEADLINE_TASKS, _HEADLINE_FIGURES = 2, 6
MISSING = "-"
OUTPUT_COLUMNS = ("Output", "SQNR", "Cosine", "Max error", "Agreement (95% CI)")
LAYER_COLUMNS = ("Most harmful layers", "Form", "Kernel", "Own error", "Harm")
FLOAT_WEIGHT_COLUMNS = ("Left in float", "Op", "Share of weights", "Why")
EXAMPLE_COLUMNS = ("Example", "Float", "Quantized")


@dataclass(frozen=True)
class Figure:
    label: str
    value: str
    detail: str


def printable(text: object) -> str:
    """Control characters as escapes: no format may pass them on, and XML cannot hold them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def verdict(report: Report) -> str:
    return "PASSED" if report.passed else "FAILED"


def basis(report: Report) -> str:
    """How many checks, and on which samples."""
    count, total = report.comparison.samples, len(report.checks)
    checks = f"all {total} checks" if report.passed else f"{len(report.failures)} of {total} checks"
    checks = "its one check" if total == 1 else checks
    return f"{checks}, on {count:,} {report.measured_on} sample{'s' * (count != 1)}"


def check_name(check: Check) -> str:
    kind = check.kind.replace("sqnr", "SQNR").replace("kl", "KL divergence")
    return kind if check.output is None else f"{kind} of {check.output}"


def figures(report: Report) -> list[Figure]:
    """The headline figures, float first."""
    comparison = report.comparison
    before, after = comparison.float_model, comparison.quantized_model
    integer, total = comparison.integer_layers
    times = f"{significant(before.latency_ms)} ms to {significant(after.latency_ms)} ms on one thread"
    found = [
        *(
            task_figure(figure)
            for task in comparison.tasks[:_HEADLINE_TASKS]
            for figure in task.figures[:_HEADLINE_FIGURES]
        ),
        Figure("Size", ratio(comparison.shrink, "smaller", "larger"), f"{size(before.bytes)} to {size(after.bytes)}"),
        Figure("Latency", ratio(comparison.speedup, "faster", "slower"), times),
        Figure("Integer kernels", f"{integer} of {total}", "convolutions and matrix products"),
    ]
    if (weights := comparison.weights) and weights.total:
        found.append(Figure("Weights", f"{weights.quantized_share:.1%} quantized", f"of {weights.total:,}"))
    if accuracy := comparison.accuracy:
        detail = f"{accuracy.float_top1.percent:.1f}% to {rate(accuracy.quantized_top1)}"
        found.append(Figure("Top-1", f"{-accuracy.drop:+z.2f} points", detail))
        if (top5 := accuracy.float_top5) and (new := accuracy.quantized_top5):
            change = f"{new.percent - top5.percent:+.2f} points"
            found.append(Figure("Top-5", change, f"{top5.percent:.1f}% to {rate(new)}"))
    if metric := comparison.metric:
        detail = f"against {significant(metric.float_value, 5)} in float"
        found.append(Figure(metric.name, significant(metric.quantized_value, 5), detail))
    return found


def task_figure(figure: TaskFigure) -> Figure:
    def shown(value: float | None) -> str:
        if figure.unit == " dB":
            return decibels(value)
        return MISSING if value is None else f"{significant(value, 4)}{figure.unit}"

    details = [] if figure.float_value is None else [f"against {shown(figure.float_value)} in float"]
    details += [] if figure.low is None else [f"95% interval {shown(figure.low)} to {shown(figure.high)}"]
    return Figure(figure.name, shown(figure.value), ", ".join(details))


def task_choices(report: Report) -> list[str]:
    """What each output was taken for, and why."""
    outputs: dict[tuple[str, str], list[str]] = {}
    for task in report.comparison.tasks:
        outputs.setdefault((task.task, task.reason), []).extend(task.outputs)
    return [f"Task of {some_of(names)}: {task}, because {reason}." for (task, reason), names in outputs.items()]


def some_of(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def float_weight_rows(report: Report) -> list[tuple[str, ...]]:
    weights = report.comparison.weights
    if weights is None or not weights.total:
        return []
    return [(held.node, held.op_type, share(held.count / weights.total), held.reason) for held in weights.in_float]


def example_rows(report: Report) -> list[tuple[str, ...]]:
    examples = (example for task in report.comparison.tasks for example in task.examples)
    return [(example.title, example.float_text, example.quantized_text) for example in examples]


def output_row(output: OutputComparison) -> tuple[str, ...]:
    cosine = MISSING if output.cosine is None else f"{output.cosine:.5f}"
    return output.name, decibels(output.sqnr_db), cosine, significant(output.max_error), rate(output.agreement)


def layer_row(layer: LayerComparison) -> tuple[str, ...]:
    return layer.name, layer.form, layer.kernel or MISSING, decibels(layer.own_sqnr_db), decibels(layer.harm_sqnr_db)


def outputs_by_concern(report: Report) -> list[OutputComparison]:
    failed = {check.output for check in report.failures}
    return sorted(report.comparison.outputs, key=lambda output: output.name not in failed)


def remarks(report: Report) -> list[str]:
    """Warnings, then doubts about checks, then what the quantizer noted."""
    doubts = [f"Few samples for {check.name}: {check.caveat}" for check in report.checks if check.caveat]
    return [
        *report.warnings,
        *float_weights_note(report),
        *doubts,
        *(quantizer_notes(report.quantization) if report.quantization else []),
    ]


def float_weights_note(report: Report) -> list[str]:
    weights = report.comparison.weights
    if weights is None or not weights.in_float or weights.quantized_share > _WELL_COVERED:
        return []
    if not weights.quantized_share:
        return ["No weight of this model is quantized."]
    reason = weights.in_float[0].reason
    nodes = some_of([held.node for held in weights.in_float if held.reason == reason])
    return [f"{1 - weights.quantized_share:.0%} of the weights stay in float, above all in {nodes}: {reason}."]


def quantizer_notes(record: QuantizationRecord) -> list[str]:
    outliers = f"Outliers, kept from setting the ranges: {some_of(record.outliers, _OUTLIERS)}."
    return [*filter(None, [record.failure, outliers if record.outliers else None]), *record.notes]


def encoding(found: Encoding) -> str:
    if len(found.scale) > 1:
        return f"{found.dtype}, {len(found.scale)} scales along axis {found.axis}"
    return f"{found.dtype}, scale {found.scale[0]:.9g}, zero point {found.zero_point[0]}"


def decibels(value: float | None) -> str:
    if value is None:
        return MISSING
    return "exact" if value >= EXACT_DB else "no signal" if value <= -EXACT_DB else f"{value:z.1f} dB"


def rate(found: Rate | None) -> str:
    return MISSING if found is None else f"{found.percent:.1f}% ({found.low:.1f}-{found.high:.1f})"


def share(fraction: float | None) -> str:
    if fraction is None:
        return MISSING
    return "<0.01%" if 0 < fraction < 1e-4 else f"{fraction:.2%}"


def percent(fraction: float | None) -> str:
    if fraction is None:
        return MISSING
    return "<1%" if fraction < 0.005 else f"{fraction:.0%}"


def significant(value: float | None, digits: int = 3) -> str:
    if value is None:
        return MISSING
    return f"{value:,.0f}" if 10**digits - 0.5 <= abs(value) < 1e7 else f"{value:.{digits}g}"


def ratio(value: float, more: str, less: str) -> str:
    return f"{value:.2f}x {more}" if value >= 1 else f"{1 / value:.2f}x {less}"


def size(count: int) -> str:
    for unit, name in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if count >= unit:
            return f"{significant(count / unit)} {name}"
    return f"{count} bytes"
