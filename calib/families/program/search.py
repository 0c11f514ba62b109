"""Moving a program's graphs along one price of error.

A graph's error is its noise over the noise that its task allows, so the errors of different graphs add up. The price
is what one such unit costs, in shares of the whole program's time.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from threadpoolctl import threadpool_limits

from calib.families.program.prices import Share
from calib.graph.held import held_bytes
from calib.plan.solver import Choices
from calib.search.budgets import within_budgets
from calib.search.limits import reach_speed
from calib.search.search import Search, turning_point
from calib.search.trials import Trials

# From a price that moves no layer to one that moves all.
_turning_point = partial(turning_point, low=1e-9, high=1e9)
# Half the error's amplitude. A larger step would leave more weights in float than the answers need.
_NOISE_STEP = 0.25
# Of the program's time in float, or of a graph's bytes. Users hardly notice it.
_CHEAP = 0.03
# A smaller error is lost in the samples' own noise. No weight takes fewer bits.
_LEAST_ERROR, _LEAST_BITS = 0.01, 2


class GraphSearch(Search):
    def __init__(self, trials: Trials, share: Share) -> None:
        super().__init__(trials)
        self.trials, self._share = trials, share

    @property
    def allowed_noise(self) -> float:
        return float(10 ** (-self.trials.evaluator.loss.aim_db / 10))

    def polish(self, choices: Choices, other_noise: float | None = None) -> Choices:
        """`run` gives no `other_noise`, and polishing waits until that of the other graphs is known."""
        if other_noise is None or self.trials.judge(choices).missed:
            return choices
        with threadpool_limits(1):
            return super().polish(choices, other_noise)

    def saving(self, choices: Choices) -> float:
        """As a share of the program's time. A planner that aims for coverage knows only the graph's own time."""
        return (1 - self.trials.time_share(choices)) * (self._share.time if self._planner.solver.covers else 1)

    def measure(self) -> None:
        with threadpool_limits(1):
            self.trials.probe(self.trials.fastest_trials())

    def at_price(self, price: float) -> Choices:
        """The best choices at this price of error, or at the highest one that still quantizes a useful share."""
        return self._priced(min(price, self._highest_price))

    @cached_property
    def _highest_price(self) -> float:
        return _turning_point(lambda price: not self.trials.is_useful(self._priced(price)))[0]

    def more_accurate(self, known: Choices, *, cheaply: bool) -> Choices | None:
        """Choices with a quarter of the noise of these, or with the least that is cheap. None if they gain nothing."""
        trials, noise = self.trials, self.trials.judge(known).noise
        self.measure()
        most = _NOISE_STEP * noise * trials.predicted_noise(known) / (noise or 1)

        def is_costly(price: float) -> bool:
            other = self._priced(price)
            return max(self.saving(known) - self.saving(other), trials.size(other) / trials.size(known) - 1) > _CHEAP

        def is_enough(price: float) -> bool:
            return trials.predicted_noise(self._priced(price)) <= most

        found = self.at_price(_turning_point(is_costly)[0] if cheaply else _turning_point(is_enough)[1])
        with threadpool_limits(1):
            return found if trials.judge(found).noise < noise else None

    def within(self, choices: Choices, limit: str, most: int) -> tuple[Choices, int]:
        """Choices that fit into `most` bytes, and the bytes that they take. `limit` is max_size or max_memory."""
        trials, evaluator = self.trials, self.trials.evaluator
        limits: dict[str, Any] = {"max_size": None, "max_memory": None, limit: most}
        evaluator.objective = replace(evaluator.objective, thresholds=replace(evaluator.objective.thresholds, **limits))
        with threadpool_limits(1):
            trials.judge(choices := within_budgets(trials, choices))
            plan = trials.plan(choices)
            return choices, evaluator.size(plan) if limit == "max_size" else sum(
                map(held_bytes, evaluator.written(plan))
            )

    def error(self, choices: Choices) -> float:
        return self.trials.judge(choices).noise / self.allowed_noise

    def _priced(self, price: float) -> Choices:
        return self._cheapest(price / self.allowed_noise)


def fast_enough(
    searches: Mapping[str, GraphSearch], speedup: float, timed: Callable[[Mapping[str, Choices]], float]
) -> dict[str, Choices] | None:
    """The choices at the highest price that leaves the program this fast. None if even the fastest do not."""

    def at(price: float) -> dict[str, Choices]:
        return {name: search.at_price(price) for name, search in searches.items()}

    def saving(choices: Mapping[str, Choices]) -> float:
        return sum(searches[name].saving(own) for name, own in choices.items())

    def saving_at_least(share: float) -> dict[str, Choices]:
        for search in searches.values():
            search.measure()
        return at(_turning_point(lambda price: saving(at(price)) < share)[0])

    fastest = {name: search.trials.planner.fastest for name, search in searches.items()}
    return reach_speed(speedup, fastest, saving, saving_at_least, timed)


def small_enough(graphs: Mapping[str, tuple[GraphSearch, Choices, int]], limit: str, room: int) -> dict[str, Choices]:
    """Fit graphs, each with its choices and their bytes, into this many bytes.

    All first lose the same share. A bit for each weight then buys a quarter of the rounding error, so a byte has one
    price everywhere if each graph's error is in step with its size. The second split aims at that.
    """
    sizes = {name: float(size) for name, (_, _, size) in graphs.items()}

    def split(portions: Mapping[str, float]) -> tuple[bool, float, dict[str, Choices]]:
        """Whether it is too large, its error and its choices. What one graph leaves goes to those after it."""
        left, waiting, found = room, dict(portions), {}
        for name in sorted(portions, key=lambda name: sizes[name] / portions[name]):
            search, found[name], size = graphs[name]
            if (most := int(left * portions[name] / sum(waiting.values()))) < size:
                found[name], size = search.within(found[name], limit, max(most, 1))
            left -= size
            del waiting[name]
        return left < 0, sum(graphs[name][0].error(own) for name, own in found.items()), found

    even = split(sizes)
    if len(graphs) == 1:
        return even[2]
    added = {name: search.error(even[2][name]) - search.error(usual) for name, (search, usual, _) in graphs.items()}
    bits = {name: math.log(max(added[name], _LEAST_ERROR) / sizes[name], 4) for name in graphs}
    mean, share = sum(bits[name] * sizes[name] for name in graphs) / sum(sizes.values()), room / sum(sizes.values())
    portions = {name: sizes[name] * max(share + (bits[name] - mean) / 8, _LEAST_BITS / 8) for name in graphs}
    return min(even, split(portions), key=lambda tried: tried[:2])[2]
