"""The search for the most accurate plan at a speed."""

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from calib.graph.layers import Layer
from calib.plan.model import Form, LayerPlan
from calib.plan.solver import Choices, Solver
from calib.search.trials import Trials

logger = logging.getLogger(__name__)
Chosen = TypeVar("Chosen")
# Timings of one model differ by about this much from run to run.
_SPEED_MARGIN = 1.08
# Predictions are corrected by what was timed, and settle within a few rounds.
_ROUNDS = 4
_PRICES, _HALVINGS = (1e-3, 1e12), 20
# Weights stay narrow unless one layer's take this share of the noise that is aimed for.
_NOTABLE_SHARE = 0.1


def most_accurate_at_speed(trials: Trials) -> Choices | None:
    """None without --min-speedup, or if the usual search serves it better."""
    speed = trials.evaluator.objective.thresholds.min_speedup
    # Whoever asks for a target or a format wants it used, whatever its speed here.
    if speed is None or trials.planner.settings.optimize == "coverage":
        return None
    planner = trials.planner
    solver = Solver(planner.topology, planner.candidates, planner.costs, "speed", covers=False)
    fastest = solver.solve()

    def saving_at_least(share: float) -> Choices:
        trials.probe(trial for trial in fastest.items() if trial[1].form.is_integer)
        return _saving(trials, solver, share) or fastest

    choices = reach_speed(
        speed,
        fastest,
        lambda choices: 1 - trials.time_share(choices),
        saving_at_least,
        lambda choices: trials.evaluator.speedup(trials.plan(choices)),
    )
    if choices is None:
        return None
    trials.probe([trial for trial in choices.items() if _may_be_float(trials, *trial)])
    notable = _NOTABLE_SHARE * 10 ** (-trials.evaluator.loss.aim_db / 10)
    stored = trials.storage_trials(choices)
    return choices | {layer: _as_float(trials, layer) for layer, one in stored if trials.penalty(layer, one) > notable}


def _as_float(trials: Trials, layer: Layer) -> LayerPlan:
    return trials.planner.candidates[layer].choices[-1]


def _may_be_float(trials: Trials, layer: Layer, choice: LayerPlan) -> bool:
    return choice.form is not Form.FLOAT and _as_float(trials, layer).form is Form.FLOAT


def reach_speed(
    speedup: float,
    fastest: Chosen,
    saving: Callable[[Chosen], float],
    saving_at_least: Callable[[float], Chosen],
    timed: Callable[[Chosen], float],
) -> Chosen | None:
    """The most accurate choices that are timed at this speed-up. None if even the fastest are not.

    A `saving` is a predicted share of the float time. The rates are another CPU's, so it is corrected by timing.
    """
    speed, most = speedup * _SPEED_MARGIN, timed(fastest)
    logger.info("The fastest plan is timed at %.2f times the float model's speed", most)
    if most < speed:
        return None
    wanted = saving(fastest) * (1 - 1 / speed) / (1 - 1 / most) if speed > 1 else 0.0
    for _ in range(_ROUNDS):
        choices = saving_at_least(wanted)
        reached = most if choices == fastest else timed(choices)
        logger.info("A plan that is predicted to save %.0f%% of the time is timed at %.2f times", 100 * wanted, reached)
        if reached >= speed:
            return choices
        lacking = max((1 / reached - 1 / speed) / (1 / reached - 1 / most), 1 / _ROUNDS) if reached else 1
        wanted = saving(choices) + lacking * (saving(fastest) - saving(choices))
    return fastest


def _saving(trials: Trials, solver: Solver, share: float) -> Choices | None:
    """The choices at the highest price of loss that still save this share of the float model's time."""
    (low, high), best = _PRICES, None
    for _ in range(_HALVINGS):
        price = math.sqrt(low * high)
        choices = solver.solve(partial(_integer_penalty, trials, price))
        if 1 - trials.time_share(choices) >= share and trials.is_useful(choices):
            low, best = price, choices
        else:
            high = price
    return best


def _integer_penalty(trials: Trials, price: float, layer: Layer, choice: LayerPlan) -> float:
    return price * trials.penalty(layer, choice) if choice.form.is_integer else 0
