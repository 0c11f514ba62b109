"""Measuring each layer's harm: the noise in the model's outputs when that layer alone takes a form."""

from collections.abc import Sequence
from functools import partial

from calib.graph.layers import Layer
from calib.graph.walk import name_of
from calib.plan.model import LayerPlan
from calib.plan.planner import Planner
from calib.progress import Progress
from calib.runtime.stages import Stage, StagedModel, Values, stage_session
from calib.runtime.workers import map_threads
from calib.search.bench import Bench

Trial = tuple[Layer, LayerPlan]
_LEAST_NOISE = 1e-12


def measure_harms(
    planner: Planner,
    bench: Bench,
    staged: StagedModel,
    trials: Sequence[Trial],
    method: str,
    count: int,
    progress: Progress,
) -> dict[Trial, float]:
    """Only the stage that holds a layer is rebuilt, and only it and the stages after it are run again."""
    harms: dict[Trial, float] = {}
    states: list[Values] = [dict(sample.feed) for sample in bench.samples[:count]]
    by_name: dict[str, list[Trial]] = {}
    for trial in trials:
        by_name.setdefault(trial[0].name, []).append(trial)

    def harm(index: int, stage: Stage, states: list[Values], trial: Trial) -> float:
        plan = planner.plan_alone(*trial, method)
        session = stage_session(bench.build(plan, stage.model).model, bench.machine.provider)
        outputs = [staged.finish(stage.carry(stage.run(state, session)), index + 1) for state in states]
        return max(bench.meter.noise(outputs), _LEAST_NOISE)

    for index, stage in enumerate(staged.stages):
        inside = [trial for node in stage.model.graph.all_nodes() for trial in by_name.get(name_of(node), ())]
        measured = map_threads(partial(harm, index, stage, states), inside, bench.machine.threads)
        for trial, noise in zip(inside, measured, strict=True):
            harms[trial] = noise
            progress("Measuring each layer's harm", len(harms), len(trials))
        bench.release_memory()
        if len(harms) == len(trials):
            break
        states = [stage.carry(values) for values in map_threads(stage.run, states, bench.machine.threads)]
    return harms
