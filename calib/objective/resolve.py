"""From what the user asked for, and what the float model is and does, to an objective."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from calib.errors import InputError, suggest
from calib.graph.flow import row_choosers
from calib.graph.walk import name_of
from calib.objective.checks import SKILL_LIMIT
from calib.objective.decisions import Choice
from calib.objective.expected import Expected
from calib.objective.objective import Objective
from calib.objective.options import CompareOptions
from calib.objective.output_info import OutputInfo, config_folder, last_op, read_config
from calib.objective.tasks import TASKS
from calib.objective.tasks.boxes import Boxes
from calib.objective.tasks.classes import KL_LIMIT
from calib.objective.tasks.discrete import AGREEMENT_LIMIT
from calib.objective.tasks.task import Task
from calib.objective.tasks.words import FRAME_LIMITS
from calib.objective.thresholds import OutputThresholds, Thresholds
from calib.prepare.durations import DURATIONS_OUTPUT

logger = logging.getLogger(__name__)
Setting = TypeVar("Setting")
_SHARED = ("min_sqnr", "min_cosine", "min_agreement")


@dataclass(frozen=True)
class Request:
    """All that an objective is made from, apart from samples. Making it refuses what no samples could mend."""

    thresholds: Thresholds
    options: CompareOptions
    last_ops: Mapping[str, str]
    """For each output, in the model's order."""
    selected: Mapping[str, frozenset[str]]
    config: Mapping[str, Any]
    folder: Path | None = None
    """Where the model's configs and vocabulary are."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    gate_samples: int = 0
    """For the search: how many samples will have to prove its plan."""
    needs_detections: bool = False
    """Whether --confidence was given for these very outputs."""

    @classmethod
    def of(
        cls, path: Path, model: ir.Model, thresholds: Thresholds, options: CompareOptions, states: Iterable[str] = ()
    ) -> "Request":
        """`states` are the outputs that are fed back. They are judged by what they do to the others."""
        last_ops = {name_of(value): last_op(value) for value in model.graph.outputs}
        by_name({**options.tasks, **dict.fromkeys(filter(None, [options.label_output]), "")}, last_ops)
        hidden = {*states, *_caches(model)}
        ignored = dict.fromkeys(sorted(hidden) if hidden < last_ops.keys() else (), OutputThresholds(ignore=True))
        thresholds = replace(thresholds, outputs=ignored | by_name(thresholds.outputs, last_ops))
        if all(thresholds.outputs.get(name, OutputThresholds()).ignore for name in last_ops):
            raise InputError("--ignore-output", "it names every output", "Leave at least one in the gate.")
        folder = config_folder(path)
        found = last_ops, row_choosers(model), read_config(folder), folder, {**model.metadata_props}
        return cls(thresholds, options, *found, needs_detections=options.confidence != CompareOptions.confidence)

    def objective(self, expected: Sequence[Expected]) -> Objective:
        """`expected` are a few samples, spread over those that the objective will measure."""
        measured = {name for one in expected[:1] for name in one.outputs if name == DURATIONS_OUTPUT}
        last_ops = {**self.last_ops, **dict.fromkeys(measured, "")}
        own = {name: self.thresholds.outputs.get(name, OutputThresholds()) for name in last_ops}
        selected = {name: ops for name, ops in self.selected.items() if not own[name].ignore}
        info = {
            name: OutputInfo(name, expected, self.options, op, self.config, selected, self.folder, self.metadata)
            for name, op in last_ops.items()
        }
        with np.errstate(all="ignore"):
            tasks = self._tasks({name: found for name, found in info.items() if not own[name].ignore})
        if self.needs_detections and not any(isinstance(task, Boxes) for task in tasks):
            raise InputError("--confidence", "no output was taken for detections", "Leave it out, or see --task.")
        any_real = any(info[name].kind == "f" for task in tasks for name in task.outputs)
        limits = {name: self._limits(own[name], info[name].kind == "f" or not any_real) for name in own}
        limits |= {name: own[name] for name in measured}  # the user's limits are for real outputs
        decided = {task.output: task.choice for task in tasks}
        argmax = Choice(self.options.argmax_axis, self.options.argmin)
        # An earlier report may hold any output's agreement.
        is_asked = self.thresholds.baseline is not None or argmax != Choice(-1)
        choices = {
            name: decided.get(name) or (argmax if is_asked or limits[name].min_agreement is not None else None)
            for name in limits
        }
        scored = {name for task in tasks for name in task.outputs if task.has_score}
        # Class labels say nothing of an embedding or a picture, unless the user says that they are for this model.
        is_asked = self.thresholds.max_drop is not None
        names = [name for task in tasks for name in task.outputs if task.takes_classes or is_asked]
        names = [name for name in names if name in self.last_ops]
        names = [self.options.label_output] if self.options.label_output else names
        label_choices = {} if scored.issuperset(names) else {name: decided.get(name) or argmax for name in names}
        return Objective(tuple(tasks), limits, choices, label_choices, self.thresholds)

    def _limits(self, own: OutputThresholds, is_measurable: bool) -> OutputThresholds:
        # The distance between two class numbers means nothing, so limits meant for all outputs pass them by.
        shared = _SHARED if is_measurable else ("min_agreement",)
        return replace(own, **{key: getattr(self.thresholds, key) for key in shared if getattr(own, key) is None})

    def _tasks(self, info: Mapping[str, OutputInfo]) -> list[Task]:
        declared = self._declared({name: found for name, found in info.items() if name in self.last_ops})
        tasks: list[Task] = []
        for name in sorted(info, key=lambda name: name not in declared):
            if any(name in task.outputs for task in tasks):
                continue
            task = declared[name](info[name], "--task says so") if name in declared else _inferred(info[name])
            # A task may span outputs that came before it.
            tasks = [other for other in tasks if other.output not in task.outputs or other.output in declared]
            free = (one for one in task.outputs if all(one not in other.outputs for other in tasks))
            task.outputs = tuple(one for one in free if one in info)
            tasks.append(task)
        for task in tasks:
            logger.info("The task of %s is %s, because %s", ", ".join(task.outputs), task.name, task.reason)
        return sorted(tasks, key=lambda task: list(info).index(task.output))

    def _declared(self, info: Mapping[str, OutputInfo]) -> dict[str, type[Task]]:
        """A pattern covers those of its outputs that can have the task."""
        declared: dict[str, type[Task]] = {}
        for pattern in sorted(self.options.tasks, key=info.__contains__):
            kind, names = TASKS[self.options.tasks[pattern]], _matching(pattern, info)
            fitting = [name for name in names if kind.fits(info[name])]
            if names and not fitting:
                shape = list(np.shape(info[names[0]].expected[0].outputs[names[0]]))
                cause = f"{names[0]}, whose shape is {shape}, cannot be measured as {kind.name}"
                others = [other.name for other in TASKS.values() if other.fits(info[names[0]])]
                raise InputError("--task", cause, f"Choose from {', '.join(others)}.")
            declared |= dict.fromkeys(fitting, kind)
        return declared


def check_limit_names(thresholds: Thresholds) -> None:
    limits = [limit for task in TASKS.values() for limit in task.limits]
    kinds = [limit.kind for limit in (*limits, *FRAME_LIMITS, KL_LIMIT, SKILL_LIMIT, AGREEMENT_LIMIT)]
    kinds += ["sqnr", "top-1 drop", "score drop", "kl in decoding"]
    for name in thresholds.limits:
        if name.partition(" of ")[0] not in kinds:
            raise InputError("--set-limit", f"no check is called {name!r}", suggest(name, kinds))


def by_name(settings: Mapping[str, Setting], outputs: Iterable[str], *, strict: bool = True) -> dict[str, Setting]:
    """Settings for names and patterns, as settings for names. An output's own name wins over a pattern.

    Without `strict`, a setting that names none of these outputs is taken to be for others.
    """
    names, found = list(outputs), dict[str, Setting]()
    for pattern in sorted(settings, key=names.__contains__):
        if not (matches := _matching(pattern, names)) and strict:
            raise InputError(pattern, "the model has no output of this name", suggest(pattern, names))
        found |= dict.fromkeys(matches, settings[pattern])
    return found


def _matching(pattern: str, names: Iterable[str]) -> list[str]:
    # Brackets are common in names, and never meant as a set of characters.
    names = list(names)
    return [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern.replace("[", "[[]"))]


def _caches(model: ir.Model) -> set[str]:
    """The keys and values that an attention layer hands out for its next call, by Hugging Face's names."""
    inputs, outputs = ({name_of(value) for value in ports} for ports in (model.graph.inputs, model.graph.outputs))
    return {name for name in outputs if name.startswith("present") and f"past_key_values{name[7:]}" in inputs}


def _inferred(info: OutputInfo) -> Task:
    reasons = ((kind, kind.recognize(info)) for kind in TASKS.values() if kind.fits(info))
    return next(kind(info, reason) for kind, reason in reasons if reason)
