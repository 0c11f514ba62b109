"""The loop around plan, rewrite and compare.

It tries the fastest plan. If that misses the budget, it measures each layer's harm, puts a price on harm, and looks
for the lowest price at which the cheapest plan meets the budget. Its work is bounded by predicted time, not by the
clock, so it gives the same plan every time.
"""

import math
from dataclasses import dataclass, replace

from calib.data.dataset import Dataset
from calib.graph.layers import Layer
from calib.objective.intervals import decibels
from calib.plan.model import Form, LayerPlan, Plan
from calib.plan.planner import Planner
from calib.plan.solver import Choices
from calib.prepare.prepared import Prepared
from calib.progress import Progress
from calib.rewrite.coder import Coder
from calib.runtime.machine import Machine
from calib.runtime.stages import StagedModel
from calib.search.bench import Bench, shuffled
from calib.search.budget import Budget, Verdict
from calib.search.moments import can_compensate, measure_moments
from calib.search.probe import Trial, measure_harms


@dataclass(frozen=True)
class Effort:
    """Times are predicted seconds on one core."""

    methods: tuple[tuple[str, ...], ...]
    """Rounds of rivals to the default method. A later round is tried only if the earlier ones lose."""
    most_samples: int
    seconds_per_run: float
    probe_seconds: float
    bisections: int


EFFORTS = {
    "default": Effort((("mse",), ("minmax",)), most_samples=64, seconds_per_run=1.5, probe_seconds=8, bisections=6),
    "max": Effort(
        (("minmax", "mse", "percentile", "entropy"),), 256, seconds_per_run=15, probe_seconds=200, bisections=12
    ),
}
_LEAST_SAMPLES = 16
# A change must win by more than the samples' own noise.
_CLEAR_WIN = 10 ** (-0.5 / 10)
_WORTH_PROBING = 10 ** (-2 / 10)
_PRICES = 1e-3, 1e9
_COMFORTABLE_DB, _TIME_FOR_HALF_THE_NOISE, _POLISHES = 30.0, 0.03, 3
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
        progress("Searching for the fastest accurate plan", 0, None)
        self._bench = Bench(
            prepared, self._samples, self._affordable(self._effort.most_samples), machine, budget.ignored
        )
        self._method = planner.method
        self._verdicts: dict[tuple[object, ...], Verdict] = {}
        self._harms: dict[Trial, float] = {}

    def run(self) -> Found:
        planner = self._planner
        choices = planner.fastest
        self._compensate_rounding()
        if all(len(menu.choices) == 1 for menu in planner.menus.values()) or self._is_comfortable(choices):
            return Found(self._finished(choices))
        self._choose_method()
        if self._judge(choices).missed:
            self._probe([*self._integer_trials(choices), *self._storage_trials()])
            met, missed = self._bisect()
            if met is None:
                return Found(self._finished(missed), self._failure(missed))
            choices = met
        return Found(self._finished(self._polish(choices)))

    def _affordable(self, most: int) -> int:
        """How many samples to run the whole model on."""
        return min(max(int(self._effort.seconds_per_run / self._seconds), _LEAST_SAMPLES), most)

    def _staged(self) -> StagedModel:
        topology = self._planner.topology
        hooks = [
            name for name, value in topology.hooks.items() if value in topology.writers or value in topology.channels
        ]
        self._bench.release_memory()
        return StagedModel(topology.model, hooks, provider=self._machine.provider, may_cross=topology.may_cross)

    def _judge(self, choices: Choices, method: str | None = None) -> Verdict:
        key = method or self._method, *choices.values()
        if key not in self._verdicts:
            self._progress("Searching for the fastest accurate plan", len(self._verdicts), None)
            plan = self._planner.plan(choices, method or self._method)
            self._verdicts[key] = self._budget.judge(self._bench, self._bench.run(plan))
        return self._verdicts[key]

    def _choose_method(self) -> None:
        """On the fastest plan, unless some layer there is so noisy that it would hide the difference."""
        planner = self._planner
        choices = planner.cautious_choices() if self._judge(planner.fastest).missed else planner.fastest
        if planner.settings.options.method or all(choice.form is not Form.STATIC for choice in choices.values()):
            return
        for methods in self._effort.methods:
            noise, method = min((self._judge(choices, method).noise, method) for method in methods)
            if noise < self._judge(choices).noise * _CLEAR_WIN:
                self._method = method
                return

    def _is_comfortable(self, choices: Choices) -> bool:
        """Whoever sets a threshold wants the fastest plan that meets it, and no better one."""
        verdict = self._judge(choices)
        return not verdict.missed and (not self._budget.is_default or verdict.db >= _COMFORTABLE_DB)

    def _compensate_rounding(self) -> None:
        topology, fastest = self._planner.topology, self._planner.fastest
        layers = [
            layer
            for layer in topology.layers
            if can_compensate(topology, layer) and fastest[layer].form is not Form.FLOAT
        ]
        # From the other end of the samples than those that judge the result.
        count = min(len(self._samples), self._affordable(2 * self._effort.most_samples))
        samples = self._samples.subset(range(len(self._samples) - count, len(self._samples)))
        if layers:
            self._bench.coder = Coder(measure_moments(self._staged(), layers, samples, self._machine.threads))

    def _integer_trials(self, choices: Choices) -> list[Trial]:
        """A layer that is slower in integers would never be chosen so, and is not measured."""
        menus = (item for item in self._planner.menus.items() if choices[item[0]].form.is_integer)
        return [(layer, choice) for layer, menu in menus for choice in menu.choices if choice.form.is_integer]

    def _storage_trials(self) -> list[Trial]:
        stored = self._planner.solver.solve(lambda layer, choice: 1e3 * choice.form.is_integer)
        if not self._judge(stored).missed:
            return []
        menus = self._planner.menus
        return [
            (layer, choice)
            for layer, choice in stored.items()
            if choice.form is Form.WEIGHTS and len(menus[layer].choices) > 1
        ]

    def _probe(self, trials: list[Trial]) -> None:
        # A probe runs half the model, on average. Any model gets one sample, however long that takes.
        count = int(self._effort.probe_seconds / (max(len(trials), 1) * self._seconds / 2))
        count = min(max(count, 1), self._effort.most_samples // 4)
        self._harms |= measure_harms(
            self._planner, self._bench, self._staged(), trials, self._method, count, self._progress
        )

    def _cheapest(self, price: float) -> Choices:
        """The best choices when a unit of harm costs this share of the float model's time."""

        def penalty(layer: Layer, choice: LayerPlan) -> float:
            is_untried = choice.form.is_integer and choice != self._planner.fastest[layer]
            return price * self._harms.get((layer, choice), math.inf if is_untried else 0)

        return self._planner.solver.solve(penalty)

    def _bisect(self) -> tuple[Choices | None, Choices]:
        """The cheapest useful choices that met the budget, and the most accurate useful ones that missed it."""
        met, missed = None, self._planner.fastest
        low, high = _PRICES
        last_run = len(self._verdicts) + self._effort.bisections
        while high / low > 1.05 and (len(self._verdicts) < last_run or met is None):
            price = math.sqrt(low * high)
            choices = self._cheapest(price)
            if not self._is_useful(choices):
                high = price
            elif self._judge(choices).missed:
                low, missed = price, choices
            else:
                high, met = price, choices
        return met, missed

    def _polish(self, choices: Choices) -> Choices:
        """Beyond the default budget, buy the accuracy that costs next to no time."""
        if self._planner.solver.covers and not self._planner.settings.target.wide_scheme:
            return choices  # there it would cost coverage
        if not self._harms and not self._is_comfortable(choices):
            self._probe_cheap_layers()
        for _ in range(_POLISHES):
            if not self._harms or self._is_comfortable(choices):
                break
            noise = self._judge(choices).noise
            better = self._cheapest(2 * _TIME_FOR_HALF_THE_NOISE / noise)
            if (
                self._judge(better).missed
                or self._judge(better).noise > noise * _CLEAR_WIN
                or not self._is_useful(better)
            ):
                break
            choices = better
        return choices

    def _probe_cheap_layers(self) -> None:
        """Measure the layers that could give way cheaply, if it helps when they all do."""
        planner = self._planner
        fastest = {trial for trial in planner.fastest.items() if trial[1].form.is_integer}
        yielding = planner.solver.solve(lambda *trial: _TIME_FOR_HALF_THE_NOISE / 4 * (trial in fastest))
        if self._judge(yielding).noise < self._judge(planner.fastest).noise * _WORTH_PROBING:
            self._probe(
                [
                    trial
                    for trial in self._integer_trials(planner.fastest)
                    if yielding[trial[0]] != planner.fastest[trial[0]]
                ]
            )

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
        blamed = ", ".join(f"{name} ({decibels(1, harms[name]):.0f} dB on its own)" for name in worst)
        return f"No useful plan meets the budget. The best one misses it with {self._judge(choices).missed}." + (
            f" The layers most at fault are {blamed}." if blamed else ""
        )

    def _finished(self, choices: Choices) -> Plan:
        planner = self._planner
        harms = {
            layer: f"it alone takes the outputs to {decibels(1, self._harms[layer, choice]):.0f} dB"
            for layer, choice in planner.fastest.items()
            if (layer, choice) in self._harms
        }
        plan = planner.plan(choices, self._method)
        roundings = {name: codes.rounding for name, codes in self._bench.build(plan).codes.items() if codes.rounding}
        return replace(planner.explained(plan, choices, harms), roundings=roundings)
