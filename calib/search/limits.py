"""The search for the most accurate plan within a size, or at a speed."""

import logging
import math
from functools import partial

from calib.graph.layers import Layer
from calib.plan.model import Form, LayerPlan
from calib.plan.solver import Choices, Solver
from calib.search.trials import Trials

logger = logging.getLogger(__name__)
# Timings of one model differ by about this much from run to run.
_SPEED_MARGIN = 1.08
# Predictions are corrected by what was built or timed, and settle within a few rounds.
_ROUNDS = 4
_PRICES, _HALVINGS = (1e-3, 1e12), 20
# With no limit on size, weights stay narrow unless one layer's take this share of the noise that is aimed for.
_NOTABLE_SHARE = 0.1


def most_accurate_within(trials: Trials) -> Choices | None:
    """None if there is no such limit, or if the usual search serves it better."""
    planner, thresholds = trials.planner, trials.evaluator.objective.thresholds
    size, speed = thresholds.max_size, thresholds.min_speedup
    if size is None and speed is None:
        return None
    # Whoever asks for a target or a format wants it used, so there a limit can only take room away.
    if planner.settings.optimize == "coverage" and (
        size is None or trials.evaluator.size(trials.plan(planner.fastest)) <= size
    ):
        return None
    choices = _most_exact_storage(trials) if speed is None else _fast_enough(trials, speed * _SPEED_MARGIN)
    if choices is None:
        return None
    trials.probe([trial for trial in choices.items() if _may_be_float(trials, *trial)])
    if size is None:
        notable = _NOTABLE_SHARE * 10 ** (-trials.evaluator.loss.aim_db / 10)
        stored = trials.storage_trials(choices)
        return choices | {
            layer: _as_float(trials, layer) for layer, one in stored if trials.penalty(layer, one) > notable
        }
    return _filled(trials, choices, size, keeps_integers=speed is not None)


def _as_float(trials: Trials, layer: Layer) -> LayerPlan:
    return trials.planner.candidates[layer].choices[-1]


def _may_be_float(trials: Trials, layer: Layer, choice: LayerPlan) -> bool:
    return choice.form is not Form.FLOAT and _as_float(trials, layer).form is Form.FLOAT


def _most_exact_storage(trials: Trials) -> Choices:
    """Each weight at its smallest, with float activations where the target and the user's rules allow them."""
    planner = trials.planner

    def rank(layer: Layer, choice: LayerPlan) -> tuple[bool, float, bool]:
        is_asked = planner.candidates[layer].is_forced or planner.settings.optimize == "coverage"
        return is_asked and choice != planner.fastest[layer], planner.costs.size(layer, choice), choice.form.is_integer

    return {
        layer: min(one.choices, key=lambda choice: rank(layer, choice)) for layer, one in planner.candidates.items()
    }


def _fast_enough(trials: Trials, speed: float) -> Choices | None:
    """The rates are those of another CPU, so the time that a plan must save is corrected by timing it."""
    planner = trials.planner
    solver = Solver(planner.topology, planner.candidates, planner.costs, "speed", covers=False)
    fastest = solver.solve()
    most = trials.evaluator.speedup(trials.plan(fastest))
    logger.info("The fastest plan is timed at %.2f times the float model's speed", most)
    if most < speed:
        return None
    trials.probe(trial for trial in fastest.items() if trial[1].form.is_integer)
    predicted = 1 - trials.time_share(fastest)
    wanted = predicted * (1 - 1 / speed) / (1 - 1 / most) if min(speed, most) > 1 else 0.0
    for _ in range(_ROUNDS):
        choices = _saving(trials, solver, wanted) or fastest
        timed = most if choices == fastest else trials.evaluator.speedup(trials.plan(choices))
        logger.info("A plan that is predicted to save %.0f%% of the time is timed at %.2f times", 100 * wanted, timed)
        if timed >= speed:
            return choices
        saved = 1 - trials.time_share(choices)
        wanted = saved + (predicted - saved) * max((1 / timed - 1 / speed) / (1 / timed - 1 / most), 1 / _ROUNDS)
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


def _filled(trials: Trials, smallest: Choices, size: int, *, keeps_integers: bool) -> Choices:
    """Spend the room that is left on float weights, for the layers that gain most by each byte."""
    costs = trials.planner.costs
    free = [item for item in smallest.items() if _may_be_float(trials, *item)]
    free = [
        (layer, choice)
        for layer, choice in free
        if not (choice.form.is_integer and (keeps_integers or trials.planner.candidates[layer].is_forced))
    ]
    prices = {
        layer: max(costs.size(layer, _as_float(trials, layer)) - costs.size(layer, one), 1) for layer, one in free
    }
    order = sorted(prices, key=lambda layer: -trials.sensitivities[layer, smallest[layer]] / prices[layer])
    room = size - trials.evaluator.size(trials.plan(smallest))
    for _ in range(_ROUNDS):
        choices, left = smallest, float(room)
        for layer in order:
            wider = choices | {layer: _as_float(trials, layer)}
            if prices[layer] <= left and trials.is_useful(wider):
                choices, left = wider, left - prices[layer]
        if choices is smallest or (excess := trials.evaluator.size(trials.plan(choices)) - size) <= 0:
            return choices
        room -= round(left) + excess
    return smallest
