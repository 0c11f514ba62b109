"""Fitting a plan's weights to --max-size and --max-memory, by what each layer's bits buy on the task.

Layers keep their kernels if they can. A smaller file comes from codes that expand to int8, less memory from 4-bit
blocks, and room that is left goes to float weights for layers that compute in float anyway.
"""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from calib.encode.basis import Basis
from calib.encode.mix import Rung, fit
from calib.graph.held import held_bytes
from calib.graph.layers import Layer
from calib.graph.rows import as_rows
from calib.numerics.rounding import Format
from calib.numerics.weights import EXPANDED, INT4, INT8, GridSpec, WeightFormat
from calib.plan.candidates import format_obstacle
from calib.plan.model import Form, LayerPlan
from calib.plan.solver import Choices
from calib.search.trials import Trials

Group = tuple[Layer, ...]
"""Layers that share their weights, and so their format."""
Ladders = dict[Group, list[Choices]]

# Predicted sizes are corrected by what was built, and settle within a few rounds.
_ROUNDS = 8
# The last half per cent of the bytes would buy under 0.2 dB.
_CLOSE_ENOUGH = 0.005
# Layers are measured with this many bits: errors then stand clear of float noise, and still add up.
_PROBED_BITS = 4
# A smaller loss is only the noise of float arithmetic.
_UNSEEN = 1e-11


@dataclass(frozen=True)
class _Budget:
    most: int
    measured: Callable[[Choices], int]
    predicted: Callable[[Layer, LayerPlan], float]


def within_budgets(trials: Trials, choices: Choices) -> Choices:
    """If nothing fits, the smallest. The gate then says so."""
    evaluator, costs = trials.evaluator, trials.planner.costs
    thresholds, offers, fitted = evaluator.objective.thresholds, _Offers(trials), choices

    def memory(some: Choices) -> int:
        return sum(map(held_bytes, evaluator.written(trials.plan(some))))

    if (most_memory := thresholds.max_memory) is not None and memory(choices) > most_memory:
        fitted = _fitted(trials, choices, offers.lighter(choices), _Budget(most_memory, memory, costs.memory))
    if thresholds.max_size is None:
        return fitted
    size = _Budget(thresholds.max_size, lambda some: evaluator.size(trials.plan(some)), costs.size)
    if size.measured(fitted) > size.most:
        return _fitted(trials, fitted, offers.smaller(fitted), size)
    return _fitted(trials, fitted, offers.wider(fitted), size) if fitted == choices and most_memory is None else fitted


class _Offers:
    """For each group whose format is left to calib, what it may take. The first offer is what it has."""

    def __init__(self, trials: Trials) -> None:
        self._trials, self._planner = trials, trials.planner
        topology = self._planner.topology
        shared = (tuple(topology.sharers[one.weights[0].source]) for one in topology.layers if one.weights)
        self._groups = [group for group in dict.fromkeys(shared) if all(map(self._is_free, group))]

    def smaller(self, choices: Choices) -> Ladders:
        expands = any(self._may_take(layer, EXPANDED[0]) for group in self._groups for layer in group)
        return self._ladders(choices, [INT8, *(EXPANDED if expands else [INT4])], self._narrowed)

    def lighter(self, choices: Choices) -> Ladders:
        return self._ladders(choices, [INT8, INT4], self._held_as_integers)

    def wider(self, choices: Choices) -> Ladders:
        ladders = {}
        for group in self._groups:
            plain = {layer: self._planner.candidates[layer].choices[-1] for layer in group}
            is_stored = all(choices[one].form is Form.WEIGHTS and plain[one].form is Form.FLOAT for one in group)
            if is_stored:
                ladders[group] = [{layer: choices[layer] for layer in group}, plain]
        return ladders

    def _ladders(
        self, choices: Choices, formats: Sequence[WeightFormat], base: Callable[[Layer, LayerPlan], LayerPlan]
    ) -> Ladders:
        def offers(group: Group) -> Iterator[Choices]:
            yield {layer: choices[layer] for layer in group}
            for stored in formats if not any(choices[layer].weight_format.is_blocked for layer in group) else ():
                if all(self._may_take(layer, stored) for layer in group):
                    offer = {layer: base(layer, choices[layer]).stored_as(stored) for layer in group}
                    if all(choice.form is not Form.FLOAT for choice in offer.values()):
                        yield offer

        return {group: list(offers(group)) for group in self._groups}

    def _narrowed(self, layer: Layer, choice: LayerPlan) -> LayerPlan:
        """A float layer first takes the form that is nearest to float."""
        others = (one for one in reversed(self._planner.candidates[layer].choices) if one.form is not Form.FLOAT)
        return next(others) if choice.form is Form.FLOAT else choice

    def _held_as_integers(self, layer: Layer, choice: LayerPlan) -> LayerPlan:
        """Weights that a float kernel reads are floats again once they are loaded."""
        integer = [one for one in self._planner.candidates[layer].choices if one.form.is_integer]
        if choice.form.is_integer or not integer:
            return self._narrowed(layer, choice)
        return min(integer, key=lambda one: self._planner.costs.time(layer, one))

    def _is_free(self, layer: Layer) -> bool:
        asked, choices = self._planner.settings.layers[layer], self._planner.candidates[layer].choices
        is_plain = all(choice.weights == INT8.name for choice in choices)
        return is_plain and not asked.ruled("weights") and any(choice.form is not Form.FLOAT for choice in choices)

    def _may_take(self, layer: Layer, stored: WeightFormat) -> bool:
        settings = self._planner.settings
        if stored.is_blocked and self._planner.candidates[layer].is_forced:
            return False  # it would lose the integer activations that were asked for
        return format_obstacle(layer, stored, settings.target, self._planner.topology) is None


def _fitted(trials: Trials, choices: Choices, ladders: Ladders, budget: _Budget) -> Choices:
    def predicted(some: Choices) -> float:
        return sum(budget.predicted(*item) for item in some.items())

    def joined(chosen: dict[Group, Choices]) -> Choices:
        return choices | {layer: choice for offer in chosen.values() for layer, choice in offer.items()}

    best = joined({group: min(offers, key=predicted) for group, offers in ladders.items()})
    beside = budget.measured(choices) - predicted(choices)
    if predicted(best) < predicted(choices):
        trials.fit_rounding(whole=True)
    if predicted(best) + beside > budget.most:
        beside = budget.measured(best) - predicted(best)
    if not ladders or predicted(best) + beside > budget.most:  # there is nothing to choose
        return best
    losses = _Losses(trials, ladders)
    rungs = {group: [Rung(one, predicted(one), losses.of(one)) for one in offers] for group, offers in ladders.items()}
    aim, too_large = budget.most - beside, math.inf
    for _ in range(_ROUNDS):
        fitted = joined(fit(rungs, aim, lambda chosen: math.ceil(predicted(joined(chosen)))))
        if (excess := budget.measured(fitted) - budget.most) > 0:
            too_large = predicted(fitted)
        elif fitted == best or excess >= -_CLOSE_ENOUGH * budget.most:
            return fitted
        else:
            best = fitted
        aim = predicted(fitted) - excess
        if not predicted(best) < aim < too_large:
            aim = (predicted(best) + too_large) / 2
    return best


class _Losses:
    """Each layer is run with one format. Its loss with another goes with the squared error of its weights."""

    def __init__(self, trials: Trials, ladders: Ladders) -> None:
        self._target, self._errors = trials.planner.settings.target, dict[tuple[Layer, Format], float]()
        self._probed: Choices = {}
        newly_integer = []
        for offers in (offers for offers in ladders.values() if len(offers) > 1):
            for layer, current in offers[0].items():
                own = [offer[layer] for offer in offers if offer[layer].form is not Form.FLOAT]
                nearest = min(own, key=lambda one: abs(one.weight_format.bits - _PROBED_BITS))
                is_stored = layer.kind in self._target.stored_kinds
                self._probed[layer] = replace(nearest, form=Form.WEIGHTS) if is_stored else nearest
                if not current.form.is_integer:
                    newly_integer += [(layer, one) for one in own if one.form.is_integer and one.weights == INT8.name]
        trials.probe_closely([*dict.fromkeys([*self._probed.items(), *newly_integer])])
        self._with_activations = {trial: trials.sensitivities[trial] for trial in newly_integer}
        self._measured = _guessed_where_unseen({one: trials.sensitivities[one, c] for one, c in self._probed.items()})

    def of(self, offer: Choices) -> float:
        return sum(self._of_layer(*item) for item in offer.items() if item[0] in self._probed)

    def _of_layer(self, layer: Layer, choice: LayerPlan) -> float:
        if choice.form is Form.FLOAT or (layer, choice) in self._with_activations:
            return self._with_activations.get((layer, choice), 0.0)
        reference = self._error(layer, self._probed[layer], choice)
        return self._measured[layer] * (self._error(layer, choice, choice) / reference if reference else 1)

    def _error(self, layer: Layer, stored: LayerPlan, running: LayerPlan) -> float:
        """In the format of `stored`, within the limits of the kernel that `running` has."""
        form = Format.of(stored.weight_format, stored.block_size)
        if (layer, form) not in self._errors:
            pair_limit = self._target.pair_limit if running.form.is_integer else None
            spec = GridSpec(per_tensor=running.per_tensor, pair_limit=pair_limit)
            rows = (as_rows(layer, weight, weight.array) for weight in layer.weights)
            self._errors[layer, form] = sum(Basis(None).error(one, form, spec) for one in rows)
        return self._errors[layer, form]


def _guessed_where_unseen(losses: dict[Layer, float]) -> dict[Layer, float]:
    """A layer that changed nothing may wait for other inputs, so it counts as much for each weight as a typical one."""
    sizes = {layer: sum(weight.size for weight in layer.weights) for layer in losses}
    typical = statistics.median([loss / sizes[layer] for layer, loss in losses.items() if loss > _UNSEEN] or [1])
    return {layer: loss if loss > _UNSEEN else typical * sizes[layer] for layer, loss in losses.items()}
