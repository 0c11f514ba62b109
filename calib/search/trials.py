"""What the search has tried, so that nothing is run twice. Its work is bounded by predicted time, not by the clock."""

import logging
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from calib.compare.reference import Reference
from calib.data.dataset import Dataset
from calib.encode.quantizer import WeightQuantizer
from calib.graph.layers import Layer
from calib.objective.intervals import decibels
from calib.objective.resolve import Request
from calib.plan.model import Form, LayerPlan, Plan
from calib.plan.planner import Planner
from calib.plan.solver import Choices
from calib.prepare.noise import all_seeded
from calib.prepare.prepared import Prepared
from calib.progress import Progress
from calib.record import CandidateRecord
from calib.runtime.machine import Machine
from calib.runtime.stages import StagedModel
from calib.search.bench import Bench, Verdict
from calib.search.hessians import can_compensate, measure_hessians
from calib.search.sensitivity import Trial, measure_sensitivities

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Effort:
    """Times are predicted seconds on one core. The default keeps the search about as long as the rest of a run."""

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
# On fewer, a loss is uncertain by several decibels.
_LEAST_SAMPLES = 16
# A plan that quantizes less of the weights and of the work is the float model by another name.
USEFUL_SHARE = 0.25
_STAGE = "Searching for the best plan"


class Trials:
    def __init__(
        self,
        prepared: Prepared,
        planner: Planner,
        reference: Reference,
        request: Request,
        samples: Dataset,
        machine: Machine,
        progress: Progress,
        *,
        fits_rounding: bool,
        make_bench: Callable[..., Bench] = Bench,
    ) -> None:
        self.planner, self._machine, self._progress = planner, machine, progress
        self.effort, self.method = EFFORTS[planner.settings.options.effort], planner.method
        self.verdicts: dict[tuple[str, tuple[LayerPlan, ...]], Verdict] = {}
        self.sensitivities: dict[Trial, float] = {}
        self._seconds = planner.run_seconds
        progress(_STAGE, 0, None)
        order = np.random.default_rng(0).permutation(len(samples)).tolist()
        layers = self._compensated_layers() if fits_rounding else []
        # Rounding that is fitted to a sample flatters the plan there, so each sample serves one purpose only.
        judged = min(self._affordable(self.effort.most_samples), math.ceil(len(order) / 2) if layers else len(order))
        fitted = samples.subset(order[judged:][-self._affordable(2 * self.effort.most_samples) :])
        may_share = any(one.form is Form.DYNAMIC for offered in planner.candidates.values() for one in offered.choices)
        self.bench = make_bench(
            prepared,
            planner.topology.model,
            reference,
            request,
            samples.subset(order[:judged]),
            machine,
            in_batches=may_share,
            aim_db=planner.settings.options.aim,
        )
        if layers and len(fitted):
            fitted = all_seeded(fitted) if reference.noise_names else fitted
            self.bench.quantizer = WeightQuantizer(measure_hessians(self._staged(), layers, fitted, machine.threads))

    def plan(self, choices: Choices) -> Plan:
        return self.planner.plan(choices, self.method)

    def judge(self, choices: Choices, method: str | None = None) -> Verdict:
        key = method or self.method, tuple(choices[layer] for layer in self.planner.candidates)
        if key not in self.verdicts:
            self._progress(_STAGE, len(self.verdicts), None)
            verdict = self.verdicts[key] = self.bench.judge(self.planner.plan(choices, key[0]))
            forms = Counter(choice.form.value for choice in choices.values())
            logger.info(
                "Candidate %d (%s; ranges by %s): fidelity %.1f dB, predicted speed %.2fx, weights %.2f MB; %s",
                len(self.verdicts),
                ", ".join(f"{count} {form}" for form, count in forms.most_common()),
                key[0],
                verdict.db,
                1 / self.time_share(choices),
                self.size(choices) / 1e6,
                f"missed {verdict.missed}" if verdict.missed else "met",
            )
        return self.verdicts[key]

    def records(self, chosen: Choices) -> tuple[CandidateRecord, ...]:
        """Every plan that was run, for the report."""
        written, records = self.judge(chosen), []
        for (method, forms), verdict in self.verdicts.items():
            choices = dict(zip(self.planner.candidates, forms, strict=True))
            if verdict is written or self.is_useful(choices):
                counts = dict(Counter(choice.form.value for choice in forms).most_common())
                time_share, size = self.time_share(choices), round(self.size(choices))
                records.append(CandidateRecord(verdict.db, time_share, size, counts, method, verdict is written))
        return tuple(records)

    def probe(self, trials: list[Trial]) -> None:
        if not (trials := [trial for trial in trials if trial not in self.sensitivities]):
            return
        # A probe runs half the model, on average. Any model gets one sample, however long that takes.
        count = int(self.effort.probe_seconds / (len(trials) * self._seconds / 2))
        count = min(max(count, 1), self.effort.most_samples // 4)
        found = measure_sensitivities(
            self.planner, self.bench, self._staged(), trials, self.method, count, self._progress
        )
        for (layer, choice), noise in found.items():
            logger.debug("%s alone, as %s: %.1f dB", layer.name, choice.form.value, decibels(1, noise))
        self.sensitivities |= found

    def integer_trials(self) -> list[Trial]:
        """A layer that is slower in integers would never be chosen so, and is not measured."""
        layers = (layer for layer, choice in self.planner.fastest.items() if choice.form.is_integer)
        return [
            (layer, one) for layer in layers for one in self.planner.candidates[layer].choices if one.form.is_integer
        ]

    def storage_trials(self, choices: Choices) -> list[Trial]:
        """The layers that these choices store in fewer bits, and that could be left in float."""
        free = (item for item in choices.items() if len(self.planner.candidates[item[0]].choices) > 1)
        return [(layer, choice) for layer, choice in free if choice.form is Form.WEIGHTS]

    def penalty(self, layer: Layer, choice: LayerPlan) -> float:
        """The measured loss. An integer form that was not measured is ruled out, unless it is the fastest."""
        is_untried = choice.form.is_integer and choice != self.planner.fastest[layer]
        return self.sensitivities.get((layer, choice), math.inf if is_untried else 0)

    def time_share(self, choices: Choices) -> float:
        """The predicted time over the float model's."""
        costs = self.planner.costs
        saved = sum(costs.time(layer, _FLOAT) - costs.time(layer, choice) for layer, choice in choices.items())
        return 1 - saved / costs.float_time

    def size(self, choices: Choices) -> float:
        return sum(self.planner.costs.size(layer, choice) for layer, choice in choices.items())

    def is_useful(self, choices: Choices) -> bool:
        """Whether a fair share of the weights, or of the work, is quantized."""
        costs = self.planner.costs
        free = [layer for layer, choice in self.planner.fastest.items() if choice.form is not Form.FLOAT]
        smaller = [layer for layer in free if choices[layer].form is not Form.FLOAT]
        faster = [layer for layer in free if choices[layer].form.is_integer]
        return any(
            sum(cost(layer, _FLOAT) for layer in part) >= USEFUL_SHARE * sum(cost(layer, _FLOAT) for layer in free) > 0
            for part, cost in ((smaller, costs.size), (faster, costs.time))
        )

    def finished(self, choices: Choices, reason: str = "") -> Plan:
        """With each layer's reason, and its rounding. `reason` is for layers that gave way for no fault of theirs."""
        probed = (layer for layer, choice in self.planner.fastest.items() if (layer, choice) in self.sensitivities)
        reasons = dict.fromkeys(probed, f"it adds more error than it is worth{reason}")
        reasons = dict.fromkeys(choices, f"it would add noise{reason}") | reasons if reason else reasons
        plan = self.plan(choices)
        return replace(self.planner.explained(plan, choices, reasons), roundings=self.bench.build(plan).roundings)

    def _affordable(self, most: int) -> int:
        """How many samples to run the whole model on."""
        return min(max(int(self.effort.seconds_per_run / self._seconds), _LEAST_SAMPLES), most)

    def _compensated_layers(self) -> list[Layer]:
        topology, fastest = self.planner.topology, self.planner.fastest
        return [one for one in topology.layers if can_compensate(topology, one) and fastest[one].form is not Form.FLOAT]

    def _staged(self) -> StagedModel:
        topology = self.planner.topology
        hooks = [
            name for name, value in topology.hooks.items() if value in topology.writers or value in topology.channels
        ]
        self.bench.release_memory()
        return StagedModel(topology.model, hooks, provider=self._machine.provider, may_cross=topology.may_cross)


_FLOAT = LayerPlan(Form.FLOAT, "")
