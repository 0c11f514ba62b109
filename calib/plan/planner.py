"""From statistics and options to plans."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import onnx_ir as ir

from calib.graph.flow import length_deciders, upstream
from calib.graph.layers import Kind, Layer
from calib.graph.ops import Role, role_of
from calib.graph.topology import input_layout, past_clamp
from calib.graph.walk import name_of, op_of, operand, stored
from calib.numerics.schemes import SCHEMES, Scheme
from calib.plan.candidates import Candidates, candidates_for
from calib.plan.costs import Costs
from calib.plan.half import FloatTypes
from calib.plan.model import Form, LayerPlan, Plan, TensorPlan
from calib.plan.observed import ObservedTensors
from calib.plan.settings import Settings
from calib.plan.solver import Choices, Solver
from calib.plan.tensors import TensorPlanner
from calib.prepare.durations import DURATIONS_OUTPUT
from calib.profile.file import load_profile

LEAST_LOCAL_DB = 25.0
"""Without running the model, a static layer is trusted if it is expected to keep this much of its own result."""
# In a model this small, the call itself outweighs any kernel, so unless told otherwise, calib quantizes all it can.
_NEGLIGIBLE_NANOSECONDS = 100_000


def sample_seconds(observed: ObservedTensors) -> float:
    """The predicted time of one sample in calib's own runs, which are not as the model will be served."""
    return Costs(observed, load_profile(None).rates()).float_time / 1e9


def _maker(value: ir.Value) -> ir.Node | None:
    """The node that computed a value or picked it from a constant, past those that only move it."""
    while (node := value.producer()) is not None and (op_of(node) == "Cast" or role_of(node) is Role.PASS_THROUGH):
        if stored(value := operand(node, 0)) is not None:
            break
    return node


class Planner:
    def __init__(self, settings: Settings, observed: ObservedTensors) -> None:
        topology = observed.topology
        self.topology, self.settings, self.observed = topology, settings, observed
        self.candidates = {layer: candidates_for(layer, self.settings, self.observed) for layer in topology.layers}
        self._keep_lengths_exact()
        self.candidates.update(self._products_of_stacks())
        self.costs = Costs(self.observed, settings.server.rates)
        self._own_notes = [*settings.server.notes]
        self.solver = self._solver()
        if not self.solver.covers and (spared := dict(self._attention_products())):
            self.candidates.update(spared)
            self.solver = self._solver()
        self._tensors = TensorPlanner(self.observed, self.settings)
        self.method = self._tensors.method
        self.float_types = FloatTypes(settings, observed)

    def _solver(self) -> Solver:
        solver = partial(Solver, self.topology, self.candidates, self.costs, self.settings.optimize)
        is_negligible = self.costs.float_time < _NEGLIGIBLE_NANOSECONDS
        if not is_negligible or self.settings.options.optimize != "speed":
            return solver(covers=is_negligible or self.settings.optimize == "coverage")
        if any(choice.form is not Form.FLOAT for choice in solver(covers=False).solve().values()):
            return solver(covers=False)
        self._own_notes.append("No form makes a model this small faster or smaller, so it is quantized for coverage.")
        return solver(covers=True)

    def _keep_lengths_exact(self) -> None:
        """Unless the search measures them, as it does a speech model's durations. Some layer must be left."""
        model, is_searched = self.topology.model, self.settings.options.effort != "fast"
        measured = (value for value in model.graph.outputs if value.name == DURATIONS_OUTPUT and is_searched)
        deciders = length_deciders(model) - upstream(measured)
        if all(layer.node in deciders or layer.obstacle for layer in self.candidates):
            return
        for layer in [layer for layer in self.candidates if layer.node in deciders and not layer.obstacle]:
            exact = replace(self.candidates[layer].choices[-1], form=Form.FLOAT, weights="int8", block_size=None)
            self.candidates[layer] = Candidates((exact,), "it decides the length of an output")

    def _products_of_stacks(self) -> list[tuple[Layer, Candidates]]:
        """They stay in float. Their weights would be rounded again in every run, with one scale for all."""
        stacks = {layer.node for layer in self.candidates if layer.kind is Kind.STACK}
        return [
            (layer, Candidates(offered.choices[-1:], "its weights are picked at run time"))
            for layer, offered in self._free_products()
            if self.settings.target.folds_constants and not stacks.isdisjoint(map(_maker, layer.inputs))
        ]

    def _free_products(self) -> Iterator[tuple[Layer, Candidates]]:
        """The products of two activations that could be integers, and of which nothing was asked."""
        for layer, offered in self.candidates.items():
            is_free = not offered.is_forced and self.settings.layers[layer].activations == "auto"
            if is_free and not layer.weights and not offered.limit:
                yield layer, offered

    def _attention_products(self) -> Iterator[tuple[Layer, Candidates]]:
        """They stay in float. Integers are faster only on long inputs, where most weights are under one step."""
        for layer, offered in self._free_products():
            if op_of(_maker(layer.inputs[0])) == "Softmax":
                yield layer, Candidates(offered.choices[-1:], "it reads a Softmax, which 8 bits would spoil")

    @property
    def notes(self) -> list[str]:
        unmet = (note for offered in self.candidates.values() for note in offered.unmet)
        return [*self.settings.notes, *self._own_notes, *self.float_types.notes, *unmet]

    @cached_property
    def run_seconds(self) -> float:
        return sample_seconds(self.observed)

    @cached_property
    def fastest(self) -> Choices:
        return self.solver.solve()

    def from_statistics(self) -> Plan:
        """The fastest plan in which no layer is expected to be noisy."""
        choices = self.cautious_choices()
        doubted = {
            layer: self.local_db(layer, choice) for layer, choice in self.fastest.items() if choice != choices[layer]
        }
        reasons = {
            layer: f"the statistics promise only {db:.0f} dB of its own result"
            for layer, db in doubted.items()
            if db < LEAST_LOCAL_DB
        }
        return self.explained(self.plan(choices, self.method), choices, reasons)

    def cautious_choices(self) -> Choices:
        return self.solver.solve(lambda layer, choice: 1e3 * (self.local_db(layer, choice) < LEAST_LOCAL_DB))

    def plan(self, choices: Choices, method: str) -> Plan:
        return self.float_types.apply(self._plan(choices, method, self.observed.tensors))

    def plan_alone(self, layer: Layer, choice: LayerPlan, method: str) -> Plan:
        """A plan in which every other layer is float."""
        return self._plan(
            {layer: choice}, method, filter(self.observed.seen, (*layer.inputs, past_clamp(layer.result)))
        )

    def _plan(self, choices: Choices, method: str, values: Iterable[ir.Value]) -> Plan:
        options, default = self.settings.options, SCHEMES[self.settings.scheme]
        schemes: dict[ir.Value, Scheme] = {}
        for layer, choice in choices.items():
            if choice.form is Form.STATIC and choice.scheme != default.name:
                schemes |= dict.fromkeys((*layer.inputs, past_clamp(layer.result)), SCHEMES[choice.scheme])
        tensors = {name_of(v): self._tensors.plan(v, method, schemes.get(v, default)) for v in values}
        layers = {layer.name: choice for layer, choice in choices.items()}
        origin, quantized_io = self.observed.statistics.origin, options.io == "quantized"
        plan = Plan(origin, options.target, default.name, method, quantized_io, layers, tensors, self.settings.excluded)
        return replace(plan, full_range=self.settings.server.full_range)

    def explained(self, plan: Plan, choices: Choices, reasons: Mapping[Layer, str]) -> Plan:
        """The plan with a reason for each layer. `reasons` says what was wrong with the fastest form of some."""
        layers = {layer.name: replace(c, reason=self._reason(layer, c, reasons)) for layer, c in choices.items()}
        return replace(plan, layers=layers)

    def local_db(self, layer: Layer, choice: LayerPlan) -> float:
        """The SQNR that the statistics predict for a static layer's own result."""
        if choice.form is not Form.STATIC:
            return math.inf
        scheme = SCHEMES[choice.scheme]
        noise = sum(self._relative_noise(value, scheme, layer) for value in layer.inputs)
        if layer.kind in self.settings.target.quantized_outputs:
            noise += self._relative_noise(past_clamp(layer.result), scheme, None)
        return -10 * math.log10(max(noise, 1e-20))

    def _relative_noise(self, value: ir.Value, scheme: Scheme, reader: Layer | None) -> float:
        plan: TensorPlan = self._tensors.plan(value, self.method, scheme)
        tensor, bins = self.observed.channels(value), self.observed.bins(value)
        rounding = scheme.parameters((plan.equalization or plan).range).noise
        if tensor is None or plan.axis is None:
            energy = float(np.average(bins.centres**2, weights=bins.counts)) if len(bins.counts) else 0
            return rounding / energy if energy else 0
        means, squares = tensor.means_and_mean_squares()
        variances = np.maximum(squares - means**2, 0)
        noises = rounding * (
            plan.equalization.gains.astype(np.float64) ** 2 if plan.equalization else np.ones_like(means)
        )
        if reader and reader.kind in (Kind.CONV, Kind.LINEAR) and input_layout(reader) == self.topology.channels[value]:
            model = self._tensors.noise_model(reader)
            noise, signal = model.through(noises), model.through(variances)
        else:
            noise, signal = float(noises.sum()), float(variances.sum())
        return noise / signal if signal else 0

    def _reason(self, layer: Layer, choice: LayerPlan, reasons: Mapping[Layer, str]) -> str:
        offered, fastest = self.candidates[layer], self.fastest[layer]
        if choice != fastest and layer in reasons:
            wide = "8-bit " if choice.form is fastest.form else ""
            return f"in the {wide}{fastest.form} form, {reasons[layer]}"
        if choice.form.is_integer:
            if self.settings.layers[layer].activations != "auto":
                return "it was asked for"
            return "it has an integer kernel" if self.solver.covers else "its integer kernel is the fastest form"
        slow = "with the conversions around it, its integer kernel would be slower than float"
        could_shrink = choice.form is Form.FLOAT and any(other.form is Form.WEIGHTS for other in offered.choices)
        return (offered.limit or slow) + (", and it is too small to be worth storing in 8 bits" if could_shrink else "")
