"""The part of a verdict that one field or one graph gives, and how such parts join."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from calib.objective.check import Check
from calib.objective.resolve import by_name
from calib.objective.results import OutputComparison, TaskResult
from calib.objective.thresholds import Thresholds

Setting = TypeVar("Setting")


@dataclass(frozen=True)
class Findings:
    checks: tuple[Check, ...] = ()
    tasks: tuple[TaskResult, ...] = ()
    outputs: tuple[OutputComparison, ...] = ()
    notes: tuple[str, ...] = ()

    def __add__(self, other: "Findings") -> "Findings":
        return Findings(
            *(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True))
        )


def qualified(graph: str, name: str) -> str:
    """What reports and flags call an output or a layer of one of a program's graphs."""
    return f"{graph}:{name}"


def settings_for(settings: Mapping[str, Setting], names: Iterable[str], graph: str | None = None) -> dict[str, Setting]:
    """Of settings for names and patterns, those for these fields, or for these outputs of a graph."""
    shown = {name if graph is None else qualified(graph, name): name for name in names}
    return {shown[name]: setting for name, setting in by_name(settings, shown, strict=False).items()}


def own_limits(asked: Thresholds, graph: str) -> dict[str, float]:
    return {name.replace(f" of {graph}:", " of "): limit for name, limit in asked.limits.items()}


def without_foreign_limits(checks: Iterable[Check], asked: Collection[str]) -> tuple[Check, ...]:
    """Drop the checks that say "no such figure" of an `asked` limit, which may be meant for another part."""
    return tuple(check for check in checks if not (check.is_uncomputable and not check.output and check.kind in asked))


def of_graph(part: Findings, graph: str) -> Findings:
    def check(one: Check) -> Check:
        output = graph if one.output is None else qualified(graph, one.output)
        return replace(one, name=f"{one.kind} of {output}", output=output)

    tasks = (replace(task, outputs=tuple(qualified(graph, name) for name in task.outputs)) for task in part.tasks)
    outputs = (replace(output, name=qualified(graph, output.name)) for output in part.outputs)
    return Findings(tuple(map(check, part.checks)), tuple(tasks), tuple(outputs), part.notes)
