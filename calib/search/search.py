"""The loop around plan, rewrite and compare.

It tries the fastest plan. If that misses the budget, it measures each layer's harm, puts a price on harm, and looks
for the lowest price at which the cheapest plan meets the budget. Its work is bounded by predicted time, not by the
clock, so it gives the same plan every time.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from calib.data.dataset import Dataset
from calib.graph.layers import Layer
from calib.plan.model import Form, LayerPlan, Plan
from calib.plan.planner import Planner
from calib.plan.solver import Choices
from calib.prepare.prepared import Prepared
from calib.progress import Progress
from calib.rewrite.coder import Coder
from calib.runtime.machine import Machine
from calib.runtime.stages import StagedModel
from calib.search.bench import Bench, shuffled
from calib.search.budget import Budget, Verdict, decibels
from calib.search.moments import can_compensate, measure_moments
from calib.search.probe import Trial, measure_harms


@dataclass(frozen=True)
class Effort:
    """Times are predicted seconds on one core."""

    methods: tuple[str, ...]
    most_samples: int
    seconds_per_run: float
    probe_seconds: float
    bisections: int


EFFORTS = {
    "default": Effort(("minmax", "mse"), most_samples=64, seconds_per_run=1.5, probe_seconds=20, bisections=7),
    "max": Effort(
        ("minmax", "mse", "percentile", "entropy"), 256, seconds_per_run=15, probe_seconds=200, bisections=12
    ),
}
_LEAST_SAMPLES, _MOST_PROBE_SAMPLES = 16, 32
# A method or a rounding must win by more than the samples' own noise to displace the default.
_CLEAR_WIN = 10 ** (-0.5 / 10)
# Shares of the float model's time, for as much harm as the fastest plan does in all.
_LOWEST_PRICE, _HIGHEST_PRICE = 1e-2, 1e7
_USEFUL_SHARE = 0.25


@dataclass(frozen=True, eq=False)
class Found:
    plan: Plan
    failure: str | None = None


class Search:
    def __init__(
        self,
        prepared: Prepared,
        planner: Planner,
        samples: Dataset,
        budget: Budget,
        machine: Machine,
        progress: Progress,
    ) -> None:
        self._planner, self._budget, self._machine, self._progress = planner, budget, machine, progress
        self._effort = EFFORTS[planner.settings.options.effort]
        self._seconds = planner.costs.float_time / 1e9
        self._samples = shuffled(samples)
        self._count = min(
            max(int(self._effort.seconds_per_run / self._seconds), _LEAST_SAMPLES), self._effort.most_samples
        )
        progress("Searching for the fastest accurate plan", 0, None)
        self._bench = Bench(prepared, self._samples, self._count, machine, budget.ignored)
        self._method = planner.method
        self._verdicts: dict[tuple[object, ...], Verdict] = {}
        self._harms: dict[Trial, float] = {}

    def run(self) -> Found:
        planner = self._planner
        start = planner.cautious_choices()
        self._choose_method(start)
        self._choose_rounding(start)
        fastest = planner.fastest
        if not self._judge(fastest).missed or all(len(menu.choices) == 1 for menu in planner.menus.values()):
            return Found(self._finished(fastest))
        self._probe()
        met, missed = self._bisect()
        if met is not None:
            return Found(self._finished(met))
        return Found(self._finished(missed), self._failure(missed))

    @cached_property
    def _staged(self) -> StagedModel:
        topology = self._planner.topology
        hooks = [name for name, value in topology.hooks.items() if value in topology.writers]
        hooks += [value.name or "" for value in topology.readers if value in topology.channels]
        return StagedModel(topology.model, hooks, provider=self._machine.provider, may_cross=topology.may_cross)

    def _judge(self, choices: Choices, method: str | None = None) -> Verdict:
        key = method or self._method, *choices.values()
        if key not in self._verdicts:
            self._progress("Searching for the fastest accurate plan", len(self._verdicts), None)
            plan = self._planner.plan(choices, method or self._method)
            self._verdicts[key] = self._budget.judge(self._bench, self._bench.run(plan))
        return self._verdicts[key]

    def _choose_method(self, choices: Choices) -> None:
        if self._planner.settings.options.method or all(choice.form is not Form.STATIC for choice in choices.values()):
            return
        default = self._judge(choices).noise
        noise, method = min((self._judge(choices, method).noise, method) for method in self._effort.methods)
        if noise < default * _CLEAR_WIN:
            self._method = method

    def _choose_rounding(self, choices: Choices) -> None:
        """Compensate rounding errors, unless that measures as worse."""
        topology = self._planner.topology
        layers = [
            layer
            for layer in topology.layers
            if can_compensate(topology, layer) and choices[layer].form is not Form.FLOAT
        ]
        # From the other end of the samples than those that judge the result.
        count = min(len(self._samples), 2 * self._count if self._seconds < 0.1 else self._count)
        samples = self._samples.subset(range(len(self._samples) - count, len(self._samples)))
        moments = measure_moments(self._staged, layers, samples, self._machine.threads) if layers else {}
        if not moments:
            return
        nearest = self._judge(choices)
        before = self._bench.coder, self._verdicts
        self._bench.coder, self._verdicts = Coder(moments), {}
        if nearest.noise < self._judge(choices).noise * _CLEAR_WIN:
            self._bench.coder, self._verdicts = before

    def _probe(self) -> None:
        """Only the forms that could be chosen are measured."""
        planner = self._planner
        trials = [
            (layer, choice)
            for layer, menu in planner.menus.items()
            for choice in menu.choices
            if choice.form.is_integer and planner.fastest[layer].form.is_integer
        ]
        stored = planner.solver.solve(lambda layer, choice: 1e3 * choice.form.is_integer)
        if self._judge(stored).missed:
            trials += [(layer, choice) for layer, choice in stored.items() if choice.form is Form.WEIGHTS]
        # A probe runs half the model, on average. Any model gets one sample, however long that takes.
        count = int(self._effort.probe_seconds / (max(len(trials), 1) * self._seconds / 2))
        count = min(max(count, 1), _MOST_PROBE_SAMPLES)
        self._harms = measure_harms(planner, self._bench, self._staged, trials, self._method, count, self._progress)

    def _bisect(self) -> tuple[Choices | None, Choices]:
        """The cheapest useful choices that met the budget, and the most accurate useful ones that missed it."""
        planner = self._planner
        total = sum(self._harms.get(trial, 0) for trial in planner.fastest.items()) or 1.0

        def at(price: float) -> Choices:
            def penalty(layer: Layer, choice: LayerPlan) -> float:
                unmeasured = math.inf if choice.form.is_integer else 0
                return price * self._harms.get((layer, choice), unmeasured) / total

            return planner.solver.solve(penalty)

        met, missed = None, planner.fastest
        low, high = _LOWEST_PRICE, _HIGHEST_PRICE
        budget = len(self._verdicts) + self._effort.bisections
        while high / low > 1.05 and (len(self._verdicts) < budget or met is None):
            price = math.sqrt(low * high)
            choices = at(price)
            if not self._is_useful(choices):
                high = price
            elif self._judge(choices).missed:
                low, missed = price, choices
            else:
                high, met = price, choices
        return met, missed

    def _is_useful(self, choices: Choices) -> bool:
        """Whether a fair share of the weights, or of the work, is quantized."""
        costs, plain = self._planner.costs, LayerPlan(Form.FLOAT, "")
        free = [layer for layer, choice in self._planner.fastest.items() if choice.form is not Form.FLOAT]
        smaller = [layer for layer in free if choices[layer].form is not Form.FLOAT]
        faster = [layer for layer in free if choices[layer].form.is_integer]
        return any(
            part
            and sum(cost(layer, plain) for layer in part)
            >= _USEFUL_SHARE * sum(cost(layer, plain) for layer in free)
            > 0
            for part, cost in ((smaller, costs.size), (faster, costs.time))
        )

    def _failure(self, choices: Choices) -> str:
        harms = {layer.name: harm for layer, choice in choices.items() if (harm := self._harms.get((layer, choice)))}
        worst = sorted(harms, key=harms.__getitem__, reverse=True)[:3]
        blamed = ", ".join(f"{name} ({decibels(harms[name]):.0f} dB on its own)" for name in worst)
        return f"No useful plan meets the budget. The best one misses it with {self._judge(choices).missed}." + (
            f" The layers most at fault are {blamed}." if blamed else ""
        )

    def _finished(self, choices: Choices) -> Plan:
        planner = self._planner
        harms = {
            layer: f"it alone takes the outputs to {decibels(self._harms[layer, choice]):.0f} dB"
            for layer, choice in planner.fastest.items()
            if (layer, choice) in self._harms
        }
        plan = planner.plan(choices, self._method)
        roundings = {name: codes.rounding for name, codes in self._bench.build(plan).codes.items() if codes.rounding}
        return replace(planner.explained(plan, choices, harms), roundings=roundings)
