"""The headline figures: the task's own first, then what was gained."""

from collections.abc import Iterator
from dataclasses import dataclass

from calib.compare.results import Comparison, ModelSummary
from calib.objective.results import TaskFigure
from calib.report.report import Report
from calib.report.wording import MISSING, check_name, decibels, off_kernel_rows, ratio, significant, size

# More tasks than this are left to the table of outputs.
_TASKS, _FIGURES_OF_A_TASK = 2, 6


@dataclass(frozen=True)
class Figure:
    label: str
    value: str
    detail: str
    float_value: str | None = None
    """For a figure that the float model has too. Any other compares the two models."""


def headline(report: Report) -> str:
    """What failed, with its limit. For a pass, the figure that says most, and whether the model is slower."""
    if failures := report.failures:
        name = check_name(failures[0])
        return f"{name[0].upper()}{name[1:]}: {failures[0].detail}"
    speedup = report.comparison.speedup
    parts = [_first_figure(report.comparison), f"{1 / speedup:.2f}x slower than float" * (round(speedup, 2) < 1)]
    return ", but ".join(filter(None, parts))


def _first_figure(comparison: Comparison) -> str:
    figure = next(iter(accuracy_figures(comparison)), None)
    if figure is None:
        return ""
    if figure.float_value is not None:
        return f"{figure.label}: {figure.float_value} in float, {figure.value} quantized"
    return f"{figure.label}: {figure.value}" + ("" if "float" in figure.label else ", quantized against float")


def all_figures(report: Report) -> list[Figure]:
    return [*accuracy_figures(report.comparison), *gains(report.comparison)]


def accuracy_figures(comparison: Comparison) -> list[Figure]:
    """A score that both models have comes first."""
    figures = [*_scores(comparison)]
    agreements = {output.name: output.agreement for output in comparison.outputs}
    for task in comparison.tasks[:_TASKS]:
        of = f" of {task.outputs[0]}" if len(comparison.tasks) > 1 else ""
        if task.task in ("classes", "tokens", "yes-no", "discrete") and (rate := agreements.get(task.outputs[0])):
            detail = f"95% interval {rate.low:.1f}% to {rate.high:.1f}%"
            figures.append(Figure(f"Agreement{of}", f"{rate.percent:.1f}%", detail))
        figures += [_task_figure(figure, of) for figure in task.figures[:_FIGURES_OF_A_TASK]]
    first = next((figure for figure in figures if figure.float_value is not None), None)
    return sorted(figures, key=lambda figure: figure is not first)


def gains(comparison: Comparison) -> list[Figure]:
    before, after = comparison.float_model, comparison.quantized_model
    times = f"{significant(before.latency_ms)} ms to {significant(after.latency_ms)} ms"
    times += " (unreliable: busy machine)" if comparison.machine_was_busy else f" {_timed_how(comparison)}"
    figures = [
        Figure("Size", ratio(comparison.shrink, "smaller", "larger"), f"{size(before.bytes)} to {size(after.bytes)}"),
        *_memory(before, after),
        Figure("Latency", ratio(comparison.speedup, "faster", "slower"), times),
        *([_kernels(comparison)] if comparison.knows_kernels else []),
    ]
    if (weights := comparison.weights) and weights.total:
        figures.append(Figure("Weights", f"{weights.quantized_share:.1%}", f"of {weights.total:,} are quantized"))
    if profile := comparison.profile:
        speedup = profile.speedup
        detail = "planned for" if speedup is None else f"predicts {ratio(speedup, 'faster', 'slower')} on"
        figures.append(Figure("Profile", profile.name, f"{detail} {profile.cpu}"))
    return figures


def _memory(before: ModelSummary, after: ModelSummary) -> Iterator[Figure]:
    if before.memory_bytes and after.memory_bytes:
        detail = f"{size(before.memory_bytes)} to {size(after.memory_bytes)}"
        if before.load_ms is not None and after.load_ms is not None:
            detail += f"; load {significant(before.load_ms, 2)} ms to {significant(after.load_ms, 2)} ms"
        yield Figure("Memory", ratio(before.memory_bytes / after.memory_bytes, "less", "more"), detail)


def _timed_how(comparison: Comparison) -> str:
    threads, batch = comparison.timed_threads, comparison.timed_batch
    work = f"for a {comparison.timed_work} " * (comparison.timed_work != "sample" and batch == 1)
    return (
        work + ("on one thread" if threads == 1 else f"on {threads} threads") + f", for {batch} samples" * (batch > 1)
    )


def _kernels(comparison: Comparison) -> Figure:
    integer, total = comparison.integer_layers
    detail, reasons = "layers", off_kernel_rows(comparison)
    if reasons and integer < total:
        _, count, reason = reasons[0]
        detail = f"layers. Why not, for {count}: {reason}"
    return Figure("Integer kernels", f"{integer} of {total}", detail)


def _scores(comparison: Comparison) -> Iterator[Figure]:
    if metric := comparison.metric:
        before = significant(metric.float_value, 5)
        yield Figure(metric.name, significant(metric.quantized_value, 5), f"against {before} in float", before)
    if accuracy := comparison.accuracy:
        pairs = (accuracy.float_top1, accuracy.quantized_top1), (accuracy.float_top5, accuracy.quantized_top5)
        for label, (old, new) in zip(("Top-1", "Top-5"), pairs, strict=True):
            if old and new:
                detail = f"against {old.percent:.1f}% in float, 95% interval {new.low:.1f}% to {new.high:.1f}%"
                yield Figure(label, f"{new.percent:.1f}%", detail, f"{old.percent:.1f}%")


def _task_figure(figure: TaskFigure, of: str) -> Figure:
    def shown(value: float | None) -> str:
        if figure.unit == " dB":
            return decibels(value)
        return MISSING if value is None else f"{significant(value, 4 if abs(value) >= 1 else 3)}{figure.unit}"

    before = None if figure.float_value is None else shown(figure.float_value)
    details = [] if before is None else [f"against {before} in float"]
    details += [] if figure.low == figure.high else [f"95% interval {shown(figure.low)} to {shown(figure.high)}"]
    return Figure(figure.name + of, shown(figure.value), ", ".join(details), before)
