"""The search for the fastest plan that meets the objective.

It tries the fastest plan. If that misses, it measures each layer's sensitivity, puts a price on loss, and looks for
the lowest price at which the cheapest plan meets the objective. It fails nothing: the verdict is the gate's.
"""

import math
from dataclasses import dataclass

from calib.plan.model import Form, Plan
from calib.plan.solver import Choices
from calib.record import CandidateRecord
from calib.search.limits import most_accurate_within
from calib.search.trials import Trials

# A change must win by more than the samples' own noise.
_CLEAR_WIN = 10 ** (-0.5 / 10)
# Measuring layers one by one takes longer than the rest of the search, so a small gain is not worth it.
_WORTH_PROBING = 10 ** (-2 / 10)
# From a price that moves no layer to one that moves all; and the ratio within which two prices give one plan.
_PRICES, _SAME_PRICE = (1e-3, 1e9), 1.05
# This far past the default aim, under one answer in a hundred changes, and more accuracy buys nothing.
_COMFORT_DB = 10.0
# A share of the float model's time that timing can hardly show. Three halvings cover the way to comfort.
_TIME_FOR_HALF_THE_NOISE, _POLISHES = 0.03, 3
# Where the aim is out of reach, the last halving of the noise is not worth leaving most weights in float.
_NEAR_THE_BEST = 2.0


@dataclass(frozen=True, eq=False)
class Found:
    plan: Plan
    shortfall: str | None = None
    """Why no plan is likely to pass."""
    candidates: tuple[CandidateRecord, ...] = ()


class Search:
    def __init__(self, trials: Trials) -> None:
        self._trials, self._planner = trials, trials.planner

    def run(self) -> Found:
        trials, choices = self._trials, self._planner.fastest
        plainest = trials.plan({layer: offered.choices[-1] for layer, offered in self._planner.candidates.items()})
        bench = trials.bench
        self._planner.float_types.keep_harmful(plainest, lambda plan: bench.judge(plan).db, bench.loss.aim_db)
        if all(len(candidates.choices) == 1 for candidates in self._planner.candidates.values()):
            return Found(trials.finished(choices))
        if not self._is_comfortable(choices):
            self._choose_method()
        if not bench.has_own_aim and (limited := most_accurate_within(trials)) is not None:
            return self._found(limited, reason=", and the limits on size and speed leave room to avoid that")
        if trials.judge(choices).missed:
            stored = self._without_integers()
            trials.probe(
                trials.integer_trials() + (trials.storage_trials(stored) if trials.judge(stored).missed else [])
            )
            met, missed = self._bisect()
            if met is None:
                least = min(trials.judge(one).noise for one in missed)
                best = next(one for one in missed if trials.judge(one).noise <= least * _NEAR_THE_BEST)
                return self._found(best, self._shortfall(best))
            choices = met
        return self._found(self._polish(choices))

    def _found(self, choices: Choices, shortfall: str | None = None, reason: str = "") -> Found:
        trials = self._trials
        trials.judge(choices)
        plan = trials.finished(choices, reason)
        # A limit of the user's may yet fail on the gate's samples. The advice then needs a more accurate plan to offer.
        if not trials.bench.loss.is_default and trials.is_useful(stored := self._without_integers()):
            trials.judge(stored)
        return Found(plan, shortfall, trials.records(choices))

    def _without_integers(self) -> Choices:
        return self._planner.solver.solve(lambda layer, choice: 1e3 * choice.form.is_integer)

    def _choose_method(self) -> None:
        """On the fastest plan, unless some layer there is so noisy that it would hide the difference."""
        trials, planner = self._trials, self._planner
        choices = planner.cautious_choices() if trials.judge(planner.fastest).missed else planner.fastest
        if planner.settings.options.method or all(choice.form is not Form.STATIC for choice in choices.values()):
            return
        for methods in trials.effort.methods:
            noise, method = min((trials.judge(choices, method).noise, method) for method in methods)
            if noise < trials.judge(choices).noise * _CLEAR_WIN:
                trials.method = method
                return

    def _is_comfortable(self, choices: Choices) -> bool:
        """Whoever sets a threshold wants the fastest plan that meets it, and no better one."""
        verdict, loss = self._trials.judge(choices), self._trials.bench.loss
        return not verdict.missed and (not loss.is_default or verdict.db >= loss.aim_db + _COMFORT_DB)

    def _cheapest(self, price: float) -> Choices:
        """The best choices when a unit of loss costs this share of the float model's time."""
        return self._planner.solver.solve(lambda layer, choice: price * self._trials.penalty(layer, choice))

    def _bisect(self) -> tuple[Choices | None, list[Choices]]:
        """The cheapest useful choices that met the objective, and the useful ones that missed it, cheapest first."""
        trials, met, missed = self._trials, None, [self._planner.fastest]
        low, high = _PRICES
        last_run = len(trials.verdicts) + trials.effort.bisections
        while high / low > _SAME_PRICE and (len(trials.verdicts) < last_run or met is None):
            price = math.sqrt(low * high)
            choices = self._cheapest(price)
            if not trials.is_useful(choices):
                high = price
            elif trials.judge(choices).missed:
                low = price
                missed.append(choices)
            else:
                high, met = price, choices
        return met, missed

    def _polish(self, choices: Choices) -> Choices:
        """Beyond the default aim, buy the accuracy that costs next to no time."""
        trials = self._trials
        if self._planner.solver.covers and not self._planner.settings.target.wide_scheme:
            return choices  # there it would cost coverage
        if not trials.sensitivities and not self._is_comfortable(choices):
            self._probe_cheap_layers()
        for _ in range(_POLISHES):
            if not trials.sensitivities or self._is_comfortable(choices):
                break
            noise = trials.judge(choices).noise
            better = self._cheapest(2 * _TIME_FOR_HALF_THE_NOISE / noise)
            if (
                not trials.is_useful(better)
                or trials.judge(better).missed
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
            trials.probe([trial for trial in trials.integer_trials() if yielding[trial[0]] != fastest[trial[0]]])

    def _shortfall(self, choices: Choices) -> str:
        known = self._trials.sensitivities
        losses = {layer.name: loss for layer, choice in choices.items() if (loss := known.get((layer, choice)))}
        blamed = ", ".join(sorted(losses, key=losses.__getitem__, reverse=True)[:3])
        text = "No useful plan met the search's aim on the calibration samples"
        return f"{text}. The layers most at fault are {blamed}." if blamed else f"{text}."
