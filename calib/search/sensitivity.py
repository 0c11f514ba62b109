"""Measuring each layer's sensitivity: the loss when that layer alone takes a form."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from calib.compare.batches import Batch
from calib.graph.layers import Layer
from calib.graph.walk import name_of
from calib.objective.loss import Errors
from calib.plan.model import LayerPlan
from calib.plan.planner import Planner
from calib.progress import Progress
from calib.runtime.stages import Stage, StagedModel, Values, stage_session
from calib.runtime.workers import map_threads
from calib.search.bench import Bench

Trial = tuple[Layer, LayerPlan]
# So that a high enough price moves any layer.
_LEAST_NOISE = 1e-12


def measure_sensitivities(
    planner: Planner,
    bench: Bench,
    staged: StagedModel,
    trials: Sequence[Trial],
    method: str,
    count: int,
    progress: Progress,
) -> dict[Trial, float]:
    """Only the stage that holds a layer is rebuilt, and only it and the stages after it are run again."""
    found: dict[Trial, float] = {}
    batches = _first(bench.batches, count)
    states: list[Values] = [bench.feed(batch) for batch in batches]
    by_name: dict[str, list[Trial]] = {}
    for trial in trials:
        by_name.setdefault(trial[0].name, []).append(trial)

    def sensitivity(index: int, stage: Stage, states: list[Values], trial: Trial) -> float:
        plan = planner.plan_alone(*trial, method)
        session = stage_session(bench.build(plan, stage.model).model, bench.machine.provider)
        errors: list[Errors] = []
        for batch, state in zip(batches, states, strict=True):
            outputs = staged.finish(stage.carry(stage.run(state, session)), index + 1)
            errors += map(bench.loss.errors, batch.members, batch.split(outputs))
        return max(bench.loss.mean(errors), _LEAST_NOISE)

    for index, stage in enumerate(staged.stages):
        inside = [trial for node in stage.model.graph.all_nodes() for trial in by_name.get(name_of(node), ())]
        measured = map_threads(partial(sensitivity, index, stage, states), inside, bench.machine.threads)
        for trial, noise in zip(inside, measured, strict=True):
            found[trial] = noise
            progress("Measuring each layer's sensitivity", len(found), len(trials))
        bench.release_memory()
        if len(found) == len(trials):
            break
        states = [stage.carry(values) for values in map_threads(stage.run, states, bench.machine.threads)]
    return found


def _first(batches: Sequence[Batch], count: int) -> list[Batch]:
    """The batches that hold the first `count` samples."""
    kept = []
    for batch in batches:
        if count > 0:
            kept.append(replace(batch, members=batch.members[:count]))
        count -= len(batch.members)
    return kept
