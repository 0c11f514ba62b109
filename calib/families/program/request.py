"""What accuracy means for one of a program's graphs. The program tells more of that than the graph alone could."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from calib.compare.reference import Reference
from calib.compare.runner import Runner
from calib.decoding.interface import has_cache
from calib.families.program.findings import own_limits, settings_for
from calib.families.program.recording import Recording
from calib.graph.walk import name_of
from calib.objective.expected import Expected
from calib.objective.objective import Objective
from calib.objective.options import CompareOptions
from calib.objective.resolve import Request
from calib.objective.tasks.classes import Classes, Tokens
from calib.objective.tasks.tensor import Tensor
from calib.objective.thresholds import Thresholds

LOGITS = "logits"
# A narrower row is as likely to match by chance.
_LEAST_WIDTH = 32


@dataclass(frozen=True)
class GraphRequest(Request):
    is_decoder: bool = False
    handed_on: frozenset[int] = frozenset()
    """The widths of the vectors that the program's other graphs are fed."""

    def objective(self, expected: Sequence[Expected]) -> Objective:
        guessed, known = super().objective(expected), {}
        for task in (task for task in guessed.tasks if task.output not in self.options.tasks):
            is_scores, width = isinstance(task, Classes), np.shape(expected[0].outputs[task.output])[-1:]
            if is_scores and self.is_decoder and task.output == LOGITS:
                known[task.output] = Tokens.name, "a decoder picks its next token by it"
            elif is_scores and self.handed_on.intersection(width) and "look like" in task.reason:
                known[task.output] = Tensor.name, "another graph takes vectors of its width"
        if not known:
            return guessed
        tasks = {**self.options.tasks, **{name: task for name, (task, _) in known.items()}}
        objective = Request.objective(replace(self, options=replace(self.options, tasks=tasks)), expected)
        for task in (task for task in objective.tasks if task.output in known):
            task.reason = known[task.output][1]
        return objective


def graph_request(
    graph: str, model: ir.Model, recordings: Sequence[Recording], thresholds: Thresholds, options: CompareOptions
) -> Request | None:
    """For the outputs that the program asks for. None if the user leaves them all out."""
    path, outputs = recordings[0].graphs.paths[graph], [name_of(value) for value in model.graph.outputs]
    asked = {name for recording in recordings for name in recording.outputs.get(graph, ())}
    plain = Request.of(path, model, Thresholds(), CompareOptions(), (name for name in outputs if name not in asked))
    settings = {**plain.thresholds.outputs, **settings_for(thresholds.outputs, outputs, graph)}
    if all(name in settings and settings[name].ignore for name in outputs):
        return None
    thresholds = replace(thresholds, outputs=settings, limits=own_limits(thresholds, graph))
    tasks = settings_for({name: task for name, task in options.tasks.items() if ":" in name}, outputs, graph)
    return replace(
        GraphRequest(**vars(plain)),
        thresholds=replace(thresholds, baseline=None, min_speedup=None, max_size=None, max_memory=None),
        options=replace(options, tasks=tasks, label_output=None, metric=None, batches=False),
        is_decoder=has_cache(model.graph),
        handed_on=_widths(recordings[0], graph),
    )


def _widths(recording: Recording, but: str) -> frozenset[int]:
    feeds = (recording.first_feed(graph) for graph in recording.called if graph != but)
    arrays = (array for feed in feeds for array in feed.values() if array.dtype.kind == "f" and array.ndim > 1)
    return frozenset(array.shape[-1] for array in arrays if array.shape[-1] >= _LEAST_WIDTH)


def reference_for(runner: Runner, model: ir.Model) -> Reference:
    if has_cache(model.graph):  # its caches pass every layer by, and are judged by what they lead to
        return Reference(runner, (), ())
    return Reference.of(runner, model)
