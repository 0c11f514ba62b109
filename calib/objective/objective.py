"""What accuracy means for one model. The search and the gate both measure with this, and with nothing else."""

from array import array
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from calib.objective.check import Check, excused, uncomputable
from calib.objective.checks import check_output, is_strict
from calib.objective.decisions import Choice
from calib.objective.difference import Difference, find_difference
from calib.objective.expected import Expected, Outputs
from calib.objective.labels import LabelTally, Placing, as_class, place_label
from calib.objective.outputs import OutputTally
from calib.objective.results import KL, POINTS_LOST, Accuracy, MetricResult, OutputComparison, TaskFigure, TaskResult
from calib.objective.score_checks import check_drop, check_figure, check_metric, check_points_lost, check_standard
from calib.objective.tasks.task import Readings, Task
from calib.objective.thresholds import OutputThresholds, Thresholds

MARGIN_DB = 1.0
"""The gate's samples are not the search's, so a plan must do a little better than asked."""
# A drop in a score varies more between sets of samples than a noise level does.
_MARGIN_SHARE = 0.5


@dataclass(frozen=True)
class Observation:
    """What one sample showed: small enough to send back from a worker."""

    sample: str
    differences: dict[str, Difference]
    readings: list[tuple[list[float], list[float], Any]]
    """For each task: its signals, its errors and its note."""
    placing: Placing | str | None


@dataclass(frozen=True)
class Assessment:
    outputs: tuple[OutputComparison, ...]
    tasks: tuple[TaskResult, ...]
    accuracy: Accuracy | None
    label_problem: str | None
    metric: MetricResult | None = None


@dataclass(frozen=True)
class Objective:
    tasks: tuple[Task, ...]
    """Those of the gated outputs."""
    limits: Mapping[str, OutputThresholds]
    """For every output, in the model's order, with the limits for all outputs filled in."""
    choices: Mapping[str, Choice | None]
    """How each output decides, where its task or a limit on agreement says that it does."""
    label_choices: Mapping[str, Choice | None]
    """The outputs that a class label may be for."""
    thresholds: Thresholds

    def observe(self, expected: Expected, got: Outputs) -> Observation:
        wanted, actual = expected.outputs, got
        for task in self.tasks:
            wanted, actual = task.aligned(wanted, actual)
        differences = {name: find_difference(wanted[name], actual[name], self.choices[name]) for name in self.limits}
        with np.errstate(all="ignore"):
            readings = [([*t.signals(expected)], [*t.errors(expected, got)], t.note(expected, got)) for t in self.tasks]
        label, choices = as_class(expected.sample.label), self.label_choices
        placing = place_label(label, expected.outputs, got, choices) if label is not None and choices else None
        return Observation(expected.sample.name, differences, readings, placing)

    def assess(self, observations: Iterable[Observation]) -> Assessment:
        outputs, labels = {name: OutputTally() for name in self.limits}, LabelTally()
        tallies = [_TaskTally(task) for task in self.tasks]
        for seen in observations:
            for name, difference in seen.differences.items():
                outputs[name].add(seen.sample, difference)
            for tally, reading in zip(tallies, seen.readings, strict=True):
                tally.add(*reading)
            if seen.placing is not None:
                labels.add(seen.sample, seen.placing)
        quantities = {task.output: task.quantities for task in self.tasks}
        results = tuple(tally.result(name, quantities.get(name, ())) for name, tally in outputs.items())
        return Assessment(results, tuple(tally.result() for tally in tallies), labels.result(), labels.problem)

    def checks(self, found: Assessment, *, with_margin: bool = False) -> tuple[Check, ...]:
        """The gate applies these as they are. The search asks for a margin, and excuses less."""
        thresholds = _with_margin(self.thresholds, found.metric) if with_margin else self.thresholds
        outputs, scored = {output.name: output for output in found.outputs}, _scored_output(found)
        checks: list[Check] = []
        for task, result in zip(self.tasks, found.tasks, strict=True):
            is_scored = found.metric is not None or (thresholds.max_drop is not None and scored in task.outputs)
            has_kl = thresholds.max_kl is not None and any(figure.name == KL for figure in result.figures)
            for name in task.outputs:
                limits = _tightened(self.limits[name]) if with_margin else self.limits[name]
                by_default = limits == OutputThresholds() and not is_scored and not has_kl and task.by_value
                checks += check_output(outputs[name], limits, by_default=by_default)
            checks += self._standards(task, result, is_scored, has_kl, with_margin)
        gated = [outputs[name] for task in self.tasks for name in task.outputs]
        if not any(output.values or (output.discrete and output.agreement) for output in gated):
            checks.append(uncomputable("outputs", None, None, "no gated output had a finite value in any sample"))
        if thresholds.max_kl is not None:
            checks += _divergences(found, thresholds.max_kl)
        if thresholds.max_drop is not None:
            checks.append(_drop(found, thresholds.max_drop, with_margin))
        if found.metric:
            checks += check_metric(found.metric, thresholds)
        return tuple(checks)

    def _standards(
        self, task: Task, result: TaskResult, is_scored: bool, has_kl: bool, with_margin: bool
    ) -> Iterator[Check]:
        figures, limits = {figure.name: figure for figure in result.figures}, self.limits[task.output]
        by_default = limits == OutputThresholds() and not is_scored and not has_kl
        # Limits on matched values say nothing of those that found no match.
        is_guarded = is_strict(limits) or (not task.by_value and not is_scored)
        for standard in task.standards:
            if standard.figure not in figures:
                continue
            if by_default or (with_margin and is_guarded and standard.broken == standard.limit):
                limit = standard.healthy if with_margin else standard.limit
                yield check_standard(standard, task.output, figures[standard.figure], limit)
            elif is_guarded and standard.broken is not None:
                yield check_standard(standard, task.output, figures[standard.figure], standard.broken)


class _TaskTally:
    def __init__(self, task: Task) -> None:
        self._task, self._samples = task, 0
        self._signals, self._errors = array("d"), array("d")
        self._notes: list[Any] = []

    def add(self, signals: list[float], errors: list[float], note: Any) -> None:
        self._samples += 1
        self._signals.extend(signals)
        self._errors.extend(errors)
        if note is not None and len(self._notes) < self._task.most_notes:
            self._notes.append(note)

    def result(self) -> TaskResult:
        task = self._task
        signals, errors = (np.array(values).reshape(self._samples, -1) for values in (self._signals, self._errors))
        with np.errstate(all="ignore"):
            readings = Readings(signals, errors, self._notes)
            figures, examples = task.figures(readings), task.examples(readings)
        return TaskResult(task.name, task.outputs, task.reason, tuple(figures), tuple(examples))


def _named(found: Assessment, name: str) -> list[tuple[str, TaskFigure]]:
    return [(task.outputs[0], figure) for task in found.tasks for figure in task.figures if figure.name == name]


def _scored_output(found: Assessment) -> str | None:
    """The output that labels gave a score to."""
    return found.accuracy.output if found.accuracy else next((name for name, _ in _named(found, POINTS_LOST)), None)


def _drop(found: Assessment, limit: float, with_margin: bool) -> Check:
    for output, figure in () if found.accuracy else _named(found, POINTS_LOST):
        check = check_points_lost(output, figure, limit)
        # On the search's few samples such a score is mostly chance, and the loss is the better guide.
        return excused(check) if with_margin and check.caveat else check
    return check_drop(found.accuracy, limit)


def _divergences(found: Assessment, limit: float) -> list[Check]:
    checks = [check_figure("kl", output, figure, limit, upper=True) for output, figure in _named(found, KL)]
    return checks or [uncomputable("kl", None, limit, "no output was taken for classes or tokens; say so with --task")]


def _tightened(limits: OutputThresholds) -> OutputThresholds:
    sqnr, cosine = limits.min_sqnr, limits.min_cosine
    return replace(
        limits,
        min_sqnr=None if sqnr is None else sqnr + MARGIN_DB,
        min_cosine=None if cosine is None else 1 - (1 - cosine) * 10 ** (-MARGIN_DB / 10),
    )


def _with_margin(thresholds: Thresholds, metric: MetricResult | None) -> Thresholds:
    def part(limit: float | None) -> float | None:
        return None if limit is None else min(limit, limit * _MARGIN_SHARE)

    bound, before = thresholds.metric_bound, metric.float_value if metric else None
    if bound is not None and before is not None:
        # Where the float model itself misses the bound on these samples, all that can be asked is to lose nothing.
        has_room = before <= bound if thresholds.metric_lower_is_better else before >= bound
        bound = before + (bound - before) * _MARGIN_SHARE * has_room
    return replace(
        thresholds,
        max_drop=part(thresholds.max_drop),
        max_kl=None if thresholds.max_kl is None else thresholds.max_kl * 10 ** (-MARGIN_DB / 10),
        max_metric_loss=part(thresholds.max_metric_loss),
        metric_bound=bound,
    )
