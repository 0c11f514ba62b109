"""What accuracy means for one model. The search and the gate both measure with this, and with nothing else."""

from array import array
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from calib.objective.check import LEAST_SAMPLES, Check, Claim, Limit, uncomputable, with_limits
from calib.objective.checks import SKILL_LIMIT, check_metric, label_claims, output_claims, output_findings
from calib.objective.decisions import Choice
from calib.objective.difference import Difference, find_difference
from calib.objective.expected import Expected, Outputs
from calib.objective.labels import Placing, accuracy, as_class, place_label
from calib.objective.outputs import OutputTally
from calib.objective.results import (
    ESTIMATED_DROP,
    KL,
    POINTS_LOST,
    Accuracy,
    MetricResult,
    OutputComparison,
    Rate,
    TaskFigure,
    TaskResult,
)
from calib.objective.tasks.task import Readings, SampleReading, Task
from calib.objective.thresholds import OutputThresholds, Thresholds
from calib.objective.units import Units, numbered, pooled, unit_of


@dataclass(frozen=True)
class Observation:
    """What one sample showed: small enough to send back from a worker."""

    sample: str
    unit: Hashable
    differences: dict[str, Difference]
    readings: list[SampleReading]
    """One for each task."""
    placing: Placing | str | None


@dataclass(frozen=True)
class Assessment:
    outputs: tuple[OutputComparison, ...]
    tasks: tuple[TaskResult, ...]
    accuracy: Accuracy | None
    label_problem: str | None
    figures: Mapping[str | None, Mapping[str, TaskFigure]]
    """Those of each output's values, and under None those of the class labels."""
    notes: tuple[Sequence[Any], ...]
    """Each task's."""
    metric: MetricResult | None = None


@dataclass(frozen=True)
class Objective:
    tasks: tuple[Task, ...]
    """Those of the gated outputs."""
    limits: Mapping[str, OutputThresholds]
    """For every output that is compared value by value, in order, with the limits for all outputs filled in."""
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
            readings = [task.observe(expected, got) for task in self.tasks]
        label, choices = as_class(expected.sample.label), self.label_choices
        placing = place_label(label, expected.outputs, got, choices) if label is not None and choices else None
        return Observation(expected.sample.name, unit_of(expected.sample), differences, readings, placing)

    def assess(self, observations: Iterable[Observation]) -> Assessment:
        tally = Tally(self)
        for seen in observations:
            tally.add(seen)
        return tally.assessment()

    def checks(self, found: Assessment) -> tuple[Check, ...]:
        faults = (check for task, notes in zip(self.tasks, found.notes, strict=True) for check in task.findings(notes))
        checks = [*faults, *(claim.check() for claim in self._claims(found)), *self._findings(found)]
        return (*checks, *(check_metric(found.metric, self.thresholds) if found.metric else ()))

    def unprovable(self, found: Assessment, samples: int) -> tuple[str | None, bool]:
        """For the search: the first check that so many samples are not sure to pass, and whether all are likely to."""
        seen, fresh = found.outputs[0].samples, max(samples, LEAST_SAMPLES)
        claims = (claim for claim in self._claims(found) if claim.limit.kind != SKILL_LIMIT.kind)
        unsure = [claim for claim in claims if not claim.is_provable(seen, fresh, surely=True)]
        failed = [check for check in self._findings(found) if not check.passed and check.kind != "outputs"]
        first = next((f"{check.name}: {check.detail}" for check in (*map(Claim.check, unsure), *failed)), None)
        return first, not failed and all(claim.is_provable(seen, fresh, surely=False) for claim in unsure)

    def _findings(self, found: Assessment) -> Iterator[Check]:
        outputs = {output.name: output for output in found.outputs}
        gated = [
            (outputs[name], name in task.by_value) for task in self.tasks for name in task.outputs if name in outputs
        ]
        for output, by_value in gated:
            yield from output_findings(output, by_value=by_value)
        if outputs and not any(output.values or (output.discrete and output.agreement) for output, _ in gated):
            yield uncomputable("outputs", None, None, "no gated output had a finite value in any sample")

    def _claims(self, found: Assessment) -> list[Claim]:
        """A user's limit takes the place of the default on the same figure, and of no other."""
        outputs, asked, claims = {output.name: output for output in found.outputs}, self.thresholds, list[Claim]()
        if found.accuracy or found.label_problem:
            claims += label_claims("top-1 drop", None, found.figures[None], asked.max_drop, found.label_problem or "")
        for task, result in zip(self.tasks, found.tasks, strict=True):
            figures = {**found.figures.get(task.output, {}), **{figure.name: figure for figure in result.figures}}
            shared, subject = task.shared_figures(result.figures), task.output if task.names_output else None
            if POINTS_LOST in figures:
                claims += label_claims("score drop", subject, figures, asked.max_drop, "the labels give no score")
            if asked.max_kl is not None and KL in figures:
                claims.append(Claim(Limit("kl", KL, asked.max_kl), subject, figures[KL], task.why_missing))
            for name in (name for name in task.outputs if name in outputs):
                own = {**found.figures[name], **shared}
                claims += output_claims(outputs[name], own, self.limits[name], by_value=name in task.by_value)
            named, figures = {claim.name for claim in claims}, shared | figures
            limits = (limit for limit in task.limits if limit.figure in figures)
            defaults = (Claim(limit, subject, figures[limit.figure], task.why_missing) for limit in limits)
            claims += (claim for claim in defaults if claim.name not in named)
        if asked.max_drop is not None and all(claim.limit.figure != POINTS_LOST for claim in claims):
            claims += label_claims("top-1 drop", None, {}, asked.max_drop, "no output is of a kind that the labels fit")
        if asked.max_kl is not None and all(claim.limit.figure != KL for claim in claims):
            no_classes = "no output was taken for classes or tokens; say so with --task"
            claims.append(Claim(Limit("kl", KL, asked.max_kl), None, None, no_classes))
        if not any(task.is_smooth for task in self.tasks):
            claims = [replace(claim, limit=replace(claim.limit, is_backed=False)) for claim in claims]
        return with_limits(claims, asked.limits)


class Tally:
    """What the samples so far have shown. It keeps a few numbers for each."""

    def __init__(self, objective: Objective) -> None:
        self._tasks = [_TaskTally(task) for task in objective.tasks]
        self._outputs = {name: OutputTally() for name in objective.limits}
        self._names, self._units = list[str](), list[Hashable]()
        self._placings: dict[int, Placing] = {}
        self._label_problem: str | None = None

    def add(self, seen: Observation) -> None:
        for name, difference in seen.differences.items():
            self._outputs[name].add(seen.sample, difference)
        for tally, reading in zip(self._tasks, seen.readings, strict=True):
            tally.add(reading)
        if isinstance(seen.placing, str):
            self._label_problem = self._label_problem or f"the labels do not fit. For {seen.sample}, {seen.placing}"
        elif seen.placing:
            self._placings[len(self._names)] = seen.placing
        self._names.append(seen.sample)
        self._units.append(seen.unit)

    def assessment(self) -> Assessment:
        units, figures, outputs = numbered(self._units), dict[str | None, Mapping[str, TaskFigure]](), []
        tasks = {tally.task.output: (tally.task, tally.result(units)) for tally in self._tasks}
        for name, tally in self._outputs.items():
            task, result = tasks.get(name, (None, None))
            output, figures[name] = tally.result(name, self._names, units, task.quantities if task else ())
            drop = next((one for one in result.figures if one.name == ESTIMATED_DROP), None) if result else None
            rate = Rate.of(drop, output.agreement.count) if drop and output.agreement else None
            outputs.append(replace(output, estimated_drop=rate))
        scored, figures[None] = None, {}
        if (placings := list(self._placings.values())) and not self._label_problem:
            scored, figures[None] = accuracy(
                placings, units[[*self._placings]], self._outputs[placings[-1].output].risk
            )
        results = tuple(result for _, result in tasks.values())
        return Assessment(
            tuple(outputs), results, scored, self._label_problem, figures, tuple(one.notes for one in self._tasks)
        )


class _TaskTally:
    def __init__(self, task: Task) -> None:
        self.task, self._columns, self.notes = task, [array("d") for _ in range(3)], list[Any]()

    def add(self, reading: SampleReading) -> None:
        *numbers, note = reading
        for column, values in zip(self._columns, numbers, strict=True):
            column.extend(values)
        if note is not None and len(self.notes) < self.task.most_notes:
            self.notes.append(note)

    def result(self, units: Units) -> TaskResult:
        task = self.task
        with np.errstate(all="ignore"):
            signals, errors, tallies = (pooled(units, np.reshape(one, (len(units), -1))) for one in self._columns)
            readings = Readings(signals, errors, tallies, self.notes, units)
            figures, examples = task.figures(readings), task.examples(readings)
        return TaskResult(task.name, task.outputs, task.reason, tuple(figures), tuple(examples))
