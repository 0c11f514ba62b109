"""The search for the fastest plan that meets the objective.

It tries the fastest plan. If that misses, it measures each layer's sensitivity, puts a price on loss, and looks for
the lowest price at which the cheapest plan meets the objective. It fails nothing: the verdict is the gate's.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from calib.plan.model import Form, Plan
from calib.plan.solver import Choices
from calib.record import CandidateRecord
from calib.search.budgets import within_budgets
from calib.search.limits import most_accurate_at_speed
from calib.search.overlooked import correct_overlooked
from calib.search.trials import Trials

# A change must win by more than the samples' own noise.
_CLEAR_WIN = 10 ** (-0.5 / 10)
# Measuring layers one by one takes longer than the rest of the search, so a small gain is not worth it.
_WORTH_PROBING = 10 ** (-2 / 10)
# Where less of the integer work has fixed ranges, no method of choosing them makes a clear win.
_LEAST_STATIC_SHARE = 0.25
# Plans whose times and sizes differ by less than this share are as good as each other.
_SAME_COST = 0.01
# Looking for an overlooked layer takes as long as a candidate or two, so a user must be able to notice the gain.
_WORTH_A_CLOSER_LOOK = 0.03
# From a price that moves no layer to one that moves all; and the ratio within which two prices give one plan.
_PRICES, _SAME_PRICE = (1e-3, 1e9), 1.05
# This far past the default aim, under one answer in a hundred changes, and more accuracy buys nothing.
_COMFORT_DB = 10.0
# A share of a plan's own time that timing can hardly show. Three halvings cover the way to comfort.
_TIME_FOR_HALF_THE_NOISE, _POLISHES = 0.03, 3
# Where the aim is out of reach, the last halving of the noise is not worth leaving most weights in float.
_NEAR_THE_BEST = 2.0
# If a plan that is sure to pass takes this many times the time or the bytes, more samples are the cheaper proof.
_PRICE_OF_CERTAINTY = 1.1
# Nobody notices these in a download.
_FEW_BYTES = 20_000


@dataclass(frozen=True, eq=False)
class Found:
    plan: Plan
    shortfall: str | None = None
    """Why no plan is likely to pass."""
    candidates: tuple[CandidateRecord, ...] = ()
    choices: Choices | None = None
    """Those that `plan` was made from, if a search was made."""
    plans: tuple[Plan, ...] = ()
    """That of each candidate, without its rounding."""


def turning_point(holds: Callable[[float], bool], low: float, high: float) -> tuple[float, float]:
    """The prices just under and just over the one from which this holds."""
    while high / low > _SAME_PRICE:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if holds(middle) else (middle, high)
    return low, high


class Search:
    def __init__(self, trials: Trials) -> None:
        self._trials, self._planner = trials, trials.planner

    def run(self) -> Found:
        trials, choices = self._trials, self._planner.fastest
        plainest = trials.plan({layer: offered.choices[-1] for layer, offered in self._planner.candidates.items()})
        evaluator = trials.evaluator
        self._planner.float_types.keep_sensitive(plainest, lambda plan: evaluator.judge(plan).db, evaluator.loss.aim_db)
        if all(len(candidates.choices) == 1 for candidates in self._planner.candidates.values()):
            choices = within_budgets(trials, choices)
            return Found(trials.finished(choices), choices=choices)
        if not self._is_comfortable(choices):
            self._choose_method()
        if evaluator.given_aim is None and (limited := most_accurate_at_speed(trials)) is not None:
            return self._found(limited, reason=", and the limit on speed leaves room to avoid that")
        if trials.judge(choices).missed:
            trials.probe(trials.fastest_trials())
        # Close to a default aim, the rest of the way is worth only what `polish` pays for any accuracy.
        if trials.judge(choices).missed and (self._planner.solver.covers or not trials.judge(choices).is_near):
            met, missed = self._bisect()
            likely = next((one for one in missed if trials.judge(one).is_likely), None)
            if likely is not None and (met is None or self._costs_much_more(met, likely)):
                return self._found(likely)
            if met is None:
                least = min(trials.judge(one).noise for one in missed)
                best = next(one for one in missed if trials.judge(one).noise <= least * _NEAR_THE_BEST)
                return self._found(best, self._shortfall(best))
            choices = met
        return self._found(self.polish(choices))

    def _costs_much_more(self, dearer: Choices, cheaper: Choices) -> bool:
        trials = self._trials
        integers = [sum(choice.form.is_integer for choice in one.values()) for one in (dearer, cheaper)]
        if self._planner.settings.optimize == "coverage" and integers[0] < integers[1]:
            return True  # an accelerator may have to hand a float layer back to the CPU
        slowing = 1 if self._planner.solver.covers else trials.time_share(dearer) / trials.time_share(cheaper)
        growth = (trials.size(dearer) - _FEW_BYTES) / trials.size(cheaper)
        return max(slowing, growth) > _PRICE_OF_CERTAINTY

    def _found(self, choices: Choices, shortfall: str | None = None, reason: str = "") -> Found:
        trials = self._trials
        trials.judge(choices)
        choices = within_budgets(trials, choices)
        trials.judge(choices)
        # A limit of the user's may yet fail on the gate's samples. The advice then needs a more accurate plan to offer.
        if not trials.evaluator.loss.is_default and trials.is_useful(stored := self._without_integers()):
            trials.judge(stored)
        plan = trials.finished(choices, reason)
        return Found(plan, shortfall, trials.records(choices), choices, trials.plans(choices, plan))

    def _without_integers(self) -> Choices:
        return self._planner.solver.solve(lambda layer, choice: 1e3 * choice.form.is_integer)

    def _choose_method(self) -> None:
        """On the fastest plan, unless some layer there is so noisy that it would hide the difference."""
        trials, planner = self._trials, self._planner
        choices = planner.cautious_choices() if trials.judge(planner.fastest).missed else planner.fastest
        times = {one: planner.costs.time(one, choice) for one, choice in choices.items() if choice.form.is_integer}
        static = sum(time for layer, time in times.items() if choices[layer].form is Form.STATIC)
        if planner.settings.options.method or static <= _LEAST_STATIC_SHARE * sum(times.values()):
            return
        for methods in trials.effort.methods:
            noise, method = min((trials.rival_noise(choices, method), method) for method in methods)
            if noise < trials.judge(choices).noise * _CLEAR_WIN:
                trials.method = method
                return

    def _is_comfortable(self, choices: Choices) -> bool:
        """Whoever sets a threshold wants the fastest plan that meets it, and no better one."""
        verdict, loss = self._trials.judge(choices), self._trials.evaluator.loss
        return not verdict.missed and (not loss.is_default or verdict.db >= loss.aim_db + _COMFORT_DB)

    def _cheapest(self, price: float) -> Choices:
        """The best choices when a unit of loss costs this share of the float model's time."""
        return self._planner.solver.solve(lambda layer, choice: price * self._trials.penalty(layer, choice))

    def _bisect(self) -> tuple[Choices | None, list[Choices]]:
        """The cheapest useful choices that met the objective, and the useful ones that missed it, cheapest first."""
        trials, met, missed = self._trials, None, [self._planner.fastest]
        low, high = _PRICES
        latest: Choices | None = missed[0]
        last_run, may_correct = len(trials.verdicts) + trials.effort.bisections, True
        while high / low > _SAME_PRICE and (len(trials.verdicts) < last_run or met is None):
            price = self._promising_price(low, high, latest)
            choices = self._cheapest(price)
            if choices == met or choices in missed:
                price = math.sqrt(low * high)
                choices = self._cheapest(price)
            # Predictions that have missed twice would go on creeping towards the aim.
            latest = choices if trials.is_useful(choices) and (met or len(missed) < 2) else None
            if not trials.is_useful(choices):
                high = price
            elif trials.judge(choices).missed:
                low = price
                missed.append(choices)
            else:
                high, met = price, choices
            if met and may_correct and self._extra_cost(met, missed[-1]) > _WORTH_A_CLOSER_LOOK:
                may_correct = False
                if correct_overlooked(trials, missed[-1], met):
                    low, latest = _PRICES[0], missed[-1]
                    continue
            if met and self._is_near_enough(met, missed[-1]):
                break
        return met, missed

    def _is_near_enough(self, met: Choices, missed: Choices) -> bool:
        """Whether no plan between the two could be clearly better and still meet the aim."""
        trials = self._trials
        is_at_aim = trials.judge(met).noise >= 10 ** (-trials.evaluator.loss.aim_db / 10) * _CLEAR_WIN**2
        return is_at_aim or self._extra_cost(met, missed) < _SAME_COST

    def _extra_cost(self, met: Choices, missed: Choices) -> float:
        """As a share of the float model's time, or of the smaller size."""
        trials = self._trials
        return max(trials.time_share(met) - trials.time_share(missed), trials.size(met) / trials.size(missed) - 1)

    def _promising_price(self, low: float, high: float, latest: Choices | None) -> float:
        """The lowest at which the layers' losses add up to the aim, once they are scaled to fit the latest run."""
        trials = self._trials
        if latest is None or not trials.judge(latest).noise or not (predicted := trials.predicted_noise(latest)):
            return math.sqrt(low * high)
        allowed = 10 ** (-trials.evaluator.loss.aim_db / 10) * _CLEAR_WIN * predicted / trials.judge(latest).noise
        prices = turning_point(lambda price: trials.predicted_noise(self._cheapest(price)) <= allowed, low, high)
        return prices[1] if prices[1] < high and prices[0] > low else math.sqrt(low * high)

    def polish(self, choices: Choices, other_noise: float = 0.0) -> Choices:
        """Near the default aim or beyond it, buy the accuracy that costs next to no time.

        `other_noise` is that of a program's other graphs, in this graph's terms.
        """
        trials = self._trials
        if self._planner.solver.covers and not self._planner.settings.target.wide_scheme:
            return choices  # there it would cost coverage
        if not trials.sensitivities and not self._is_comfortable(choices):
            self._probe_cheap_layers()
        for _ in range(_POLISHES):
            if not trials.sensitivities or self._is_comfortable(choices):
                break
            noise = trials.judge(choices).noise
            # The layers were measured on hard samples, so their losses may add up to more than the plan's.
            whole = max(noise, trials.predicted_noise(choices)) + other_noise
            better = self._cheapest(2 * _TIME_FOR_HALF_THE_NOISE * min(trials.time_share(choices), 1) / whole)
            # Of many measured gains, the largest are partly luck, so it is run only if it promises twice a clear win.
            if (
                trials.predicted_noise(choices) - trials.predicted_noise(better) < (1 - _CLEAR_WIN**2) * noise
                or not trials.is_useful(better)
                or (trials.judge(better).missed and not trials.judge(choices).missed)
                or trials.judge(better).noise > noise * _CLEAR_WIN
            ):
                break
            choices = better
        return choices

    def _probe_cheap_layers(self) -> None:
        """Measure the layers that could give way cheaply, if it helps when they all do."""
        trials, fastest = self._trials, self._planner.fastest
        integer = {trial for trial in fastest.items() if trial[1].form.is_integer}
        yielding = self._planner.solver.solve(lambda *trial: _TIME_FOR_HALF_THE_NOISE / 4 * (trial in integer))
        if trials.judge(yielding).noise < trials.judge(fastest).noise * _WORTH_PROBING:
            trials.probe(trial for trial in fastest.items() if trial in integer and yielding[trial[0]] != trial[1])

    def _shortfall(self, choices: Choices) -> str:
        known = self._trials.sensitivities
        losses = {layer.name: loss for layer, choice in choices.items() if (loss := known.get((layer, choice)))}
        blamed = ", ".join(sorted(losses, key=losses.__getitem__, reverse=True)[:3])
        text = "No useful plan met the search's aim on the calibration samples"
        return f"{text}. The layers most at fault are {blamed}." if blamed else f"{text}."
