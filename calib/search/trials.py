"""What the search has tried, so that nothing is run twice. Its work is bounded by predicted time, not by the clock."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from calib.collect.cache import Cache
from calib.compare.reference import Reference
from calib.data.dataset import Dataset
from calib.encode.quantizer import WeightQuantizer
from calib.graph.layers import Layer
from calib.numerics.weights import Floats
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
from calib.search.evaluator import Evaluator, Verdict
from calib.search.hessians import can_compensate, measure_hessians, needs_few_bits
from calib.search.sensitivity import Sensitivities, Trial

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
# One sample can leave a layer's weak spot untouched.
_LEAST_PROBED_SAMPLES = 2
# The time and the samples of a close probe, against a usual one.
_CLOSER = 4
# Of the loss that is aimed for, and over the root of the number of layers. The rest gain little from another form.
_NOTABLE_SHARE = 0.1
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
        always_judged: Collection[str] = (),
        make_evaluator: Callable[..., Evaluator] = Evaluator,
        cache: Cache,
    ) -> None:
        self.planner, self._machine, self._progress = planner, machine, progress
        self.effort, self.method = EFFORTS[planner.settings.options.effort], planner.method
        self.verdicts: dict[tuple[str, tuple[LayerPlan, ...]], Verdict] = {}
        self.sensitivities: dict[Trial, float] = {}
        self._seconds, self._cache = planner.run_seconds, cache
        progress(_STAGE, 0, None)
        order = np.random.default_rng(0).permutation(len(samples)).tolist()
        # Outliers must not be missed, nor take up the first few samples, on which each layer is measured.
        loud = [index for index in order if samples.names[index] in always_judged][: _LEAST_SAMPLES // 4]
        order = [index for index in order if index not in loud]
        place = min(_LEAST_SAMPLES, len(order)) // 4
        order[place:place] = loud
        self._compensated = layers = self._compensated_layers() if fits_rounding else []
        # Few bits need several rows for each of a layer's inputs, so their rounding gets most of the samples.
        few_bits = needs_few_bits(planner.topology, planner.settings.options, request.thresholds)
        judged_share = 1 if not layers else 1 / 4 if few_bits and len(order) >= 2 * _LEAST_SAMPLES else 1 / 2
        # Rounding that is fitted to a sample flatters the plan there, so each sample serves one purpose only.
        judged = min(self._affordable(self.effort.most_samples), math.ceil(len(order) * judged_share))
        fitted = samples.subset(order[judged:])
        self._fitted = all_seeded(fitted) if reference.runner.is_pinned else fitted
        self._has_whole_hessians = False
        may_share = any(one.form.shares_ranges for offered in planner.candidates.values() for one in offered.choices)
        self.evaluator = make_evaluator(
            prepared,
            planner.topology.model,
            reference,
            request,
            samples.subset(order[:judged]),
            machine,
            in_batches=may_share,
            aim_db=planner.settings.options.aim,
        )
        self.fit_rounding(whole=any(planner.fastest[layer].weight_format.bits < 8 for layer in layers))
        options = replace(planner.settings.options, aim=None, cache=None)
        # The objective is taken whole, so that labels, configs and whatever else shaped it all count.
        evaluator, batches = (
            self.evaluator,
            [[one.sample.name for one in batch.members] for batch in self.evaluator.batches],
        )
        self._cache = self._cache.under(options, planner.settings.server.full_range, evaluator.expected, batches)
        self._cache = self._cache.under(evaluator.loss_without_aim)

    def fit_rounding(self, *, whole: bool) -> None:
        """From now on, plans are built with Hessians that are whole, or in bands."""
        layers, samples = self._compensated, self._fitted
        if not (layers and len(samples)) or self._has_whole_hessians:
            return
        if not whole:
            samples = samples.subset(range(len(samples))[-self._affordable(2 * self.effort.most_samples) :])
        self._has_whole_hessians = whole
        self.evaluator.quantizer = WeightQuantizer(threads=self.evaluator.quantizer.threads)

        def measure() -> list[Floats]:
            found = measure_hessians(self.planner.topology, layers, samples, self._machine, whole)
            return [found.get(layer.name, np.empty(0, np.float32)) for layer in layers]

        self._cache = self._cache.under([layer.name for layer in layers], list(samples.names), whole)
        hessians = zip(layers, self._cache.arrays(len(layers), np.float32, measure), strict=True)
        by_name = {layer.name: hessian for layer, hessian in hessians if hessian.size}
        self.evaluator.quantizer = WeightQuantizer(by_name, threads=self.evaluator.quantizer.threads)

    def plan(self, choices: Choices) -> Plan:
        return self.planner.plan(choices, self.method)

    def judge(self, choices: Choices) -> Verdict:
        if (key := self._key(choices, self.method)) not in self.verdicts:
            self._progress(_STAGE, len(self.verdicts), None)
            self._note(choices, self.method, self.evaluator.judge(self.plan(choices)))
        return self.verdicts[key]

    def rival_noise(self, choices: Choices, method: str) -> float:
        """With another method's ranges. It is given up, as infinite, if it starts out worse."""
        verdict = self.evaluator.judge_rival(self.planner.plan(choices, method), self.judge(choices).early_noise)
        if verdict is None:
            logger.info("Ranges by %s were given up, since they started out worse", method)
            return math.inf
        self._note(choices, method, verdict)
        return verdict.noise

    def _key(self, choices: Choices, method: str) -> tuple[str, tuple[LayerPlan, ...]]:
        return method, tuple(choices[layer] for layer in self.planner.candidates)

    def _note(self, choices: Choices, method: str, verdict: Verdict) -> None:
        self.verdicts[self._key(choices, method)] = verdict
        forms = Counter(choice.form.value for choice in choices.values())
        logger.info(
            "Candidate %d (%s; ranges by %s): fidelity %.1f dB, predicted speed %.2fx, weights %.2f MB; %s",
            len(self.verdicts),
            ", ".join(f"{count} {form}" for form, count in forms.most_common()),
            method,
            verdict.db,
            1 / self.time_share(choices),
            self.size(choices) / 1e6,
            f"missed {verdict.missed}" if verdict.missed else "met",
        )

    def records(self, chosen: Choices) -> tuple[CandidateRecord, ...]:
        """For the report."""
        records = []
        for choices, method, verdict, is_chosen in self._candidates(chosen):
            counts = dict(Counter(choice.form.value for choice in choices.values()).most_common())
            time_share, size = self.time_share(choices), round(self.size(choices))
            records.append(CandidateRecord(verdict.db, time_share, size, counts, method, is_chosen))
        return tuple(records)

    def plans(self, chosen: Choices, finished: Plan) -> tuple[Plan, ...]:
        """One for each of the `records`. They lack their rounding, which takes a byte for each weight."""
        return tuple(
            replace(finished, roundings={}) if is_chosen else self._explained(choices, method)
            for choices, method, _, is_chosen in self._candidates(chosen)
        )

    def _candidates(self, chosen: Choices) -> Iterator[tuple[Choices, str, Verdict, bool]]:
        """Each useful plan that was run, with its method, and whether it is the chosen one."""
        written = self.judge(chosen)
        for (method, forms), verdict in self.verdicts.items():
            choices = dict(zip(self.planner.candidates, forms, strict=True))
            if verdict is written or self.is_useful(choices):
                yield choices, method, verdict, verdict is written

    def probe(self, trials: Iterable[Trial]) -> None:
        """Measure these, and then the other forms of the layers that turn out to matter."""
        if not (trials := [trial for trial in dict.fromkeys(trials) if trial not in self.sensitivities]):
            return
        study = self._study(len(trials))
        self._measure(study, trials)
        notable = _NOTABLE_SHARE * min(10 ** (-self.evaluator.loss.aim_db / 10), sum(self.sensitivities.values()))
        others = [
            (layer, other)
            for layer, choice in trials
            if choice.form.is_integer and self.sensitivities[layer, choice] > notable / len(trials) ** 0.5
            for other in self.planner.candidates[layer].choices
            if other.form is not Form.FLOAT and (layer, other) not in self.sensitivities and self._may_pay(layer, other)
        ]
        self._measure(study, list(dict.fromkeys(others)))

    def probe_closely(self, trials: Sequence[Trial]) -> None:
        """Measure just these, on more samples: here the sizes of their losses count, and not only which stand out."""
        if trials := [trial for trial in trials if trial not in self.sensitivities]:
            self._measure(self._study(len(trials), _CLOSER), trials)

    def _study(self, trials: int, closer: int = 1) -> Sensitivities:
        # A probe that goes on to the outputs runs half the model, on average.
        count = int(closer * self.effort.probe_seconds / (trials * self._seconds / 2))
        estimates = count < _LEAST_PROBED_SAMPLES
        count = min(max(count, _LEAST_PROBED_SAMPLES), closer * self.effort.most_samples // 4)
        # A weak spot that only some samples touch shows in the one that the fastest plan did worst on.
        worst = next((verdict.worst_sample for verdict in self.verdicts.values()), "")
        job = self.planner, self.evaluator, count, self._progress, self._cache
        return Sensitivities(*job, estimates=estimates, worst=worst)

    def _measure(self, study: Sensitivities, trials: list[Trial]) -> None:
        found = study.measure(trials, self.method)
        for (layer, choice), noise in found.items():
            logger.debug("%s alone, as %s: %.1f dB", layer.name, f"{choice.form} {choice.weights}", decibels(1, noise))
        self.sensitivities |= found

    def _may_pay(self, layer: Layer, choice: LayerPlan) -> bool:
        """A form that is slower than float would never be chosen for speed, and is not measured."""
        costs = self.planner.costs
        is_wanted = self.planner.solver.covers or self.planner.candidates[layer].is_forced
        return is_wanted or costs.time(layer, choice) <= costs.time(layer, _FLOAT)

    def fastest_trials(self) -> list[Trial]:
        """Each layer's fastest form, where it is quantized and has another to take."""
        free = (item for item in self.planner.fastest.items() if len(self.planner.candidates[item[0]].choices) > 1)
        return [(layer, choice) for layer, choice in free if choice.form is not Form.FLOAT]

    def storage_trials(self, choices: Choices) -> list[Trial]:
        """The layers that these choices store in fewer bits, and that could be left in float."""
        free = (item for item in choices.items() if len(self.planner.candidates[item[0]].choices) > 1)
        return [(layer, choice) for layer, choice in free if choice.form is Form.WEIGHTS]

    def penalty(self, layer: Layer, choice: LayerPlan) -> float:
        """The measured loss. An integer form that was not measured is ruled out, unless it is the fastest."""
        is_untried = choice.form.is_integer and choice != self.planner.fastest[layer]
        return self.sensitivities.get((layer, choice), math.inf if is_untried else 0)

    def predicted_noise(self, choices: Choices) -> float:
        """The layers' errors are nearly independent, so their losses add up."""
        return sum(self.sensitivities.get(trial, 0) for trial in choices.items())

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
        plan = self._explained(choices, self.method, reason)
        return replace(plan, roundings=self.evaluator.build(plan).roundings)

    def _explained(self, choices: Choices, method: str, reason: str = "") -> Plan:
        probed = (layer for layer, choice in self.planner.fastest.items() if (layer, choice) in self.sensitivities)
        reasons = dict.fromkeys(probed, f"it adds more error than it is worth{reason}")
        reasons = dict.fromkeys(choices, f"it would add noise{reason}") | reasons if reason else reasons
        plan = self.planner.explained(self.planner.plan(choices, method), choices, reasons)
        narrowed = {
            layer.name: replace(choice, reason=f"{choice.weight_format.bits} bits are its share of the bytes allowed")
            for layer, choice in choices.items()
            if choice not in self.planner.candidates[layer].choices
        }
        return replace(plan, layers={**plan.layers, **narrowed})

    def _affordable(self, most: int) -> int:
        """How many samples to run the whole model on."""
        return min(max(int(self.effort.seconds_per_run / self._seconds), _LEAST_SAMPLES), most)

    def _compensated_layers(self) -> list[Layer]:
        topology, fastest = self.planner.topology, self.planner.fastest
        return [one for one in topology.layers if can_compensate(topology, one) and fastest[one].form is not Form.FLOAT]


_FLOAT = LayerPlan(Form.FLOAT, "")
