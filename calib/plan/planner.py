"""From statistics and options to plans."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from calib.graph.layers import Kind, Layer
from calib.graph.topology import input_layout, past_clamp
from calib.graph.walk import name_of
from calib.numerics.schemes import SCHEMES, Scheme
from calib.plan.costs import Costs
from calib.plan.evidence import Evidence
from calib.plan.menu import menu_for
from calib.plan.model import Form, LayerPlan, Plan, TensorPlan
from calib.plan.settings import Settings
from calib.plan.solver import Choices, Solver
from calib.plan.tensors import TensorPlanner

LEAST_LOCAL_DB = 25.0
"""Without running the model, a static layer is trusted if it is expected to keep this much of its own result."""


class Planner:
    def __init__(self, settings: Settings, evidence: Evidence) -> None:
        topology = evidence.topology
        self.topology, self.settings, self.evidence = topology, settings, evidence
        self.menus = {layer: menu_for(layer, self.settings, self.evidence) for layer in topology.layers}
        self.costs = Costs(self.evidence)
        self.solver = Solver(topology, self.menus, self.costs, self.settings.optimize)
        self._tensors = TensorPlanner(self.evidence, self.settings)
        self.method = self._tensors.method

    @property
    def notes(self) -> list[str]:
        return [*self.settings.notes, *(note for menu in self.menus.values() for note in menu.unmet)]

    @cached_property
    def fastest(self) -> Choices:
        return self.solver.solve()

    def from_statistics(self) -> Plan:
        """The fastest plan in which no layer is expected to be noisy."""
        choices = self.cautious_choices()
        doubted = {
            layer: self.local_db(layer, choice) for layer, choice in self.fastest.items() if choice != choices[layer]
        }
        harms = {
            layer: f"the statistics promise only {db:.0f} dB of its own result"
            for layer, db in doubted.items()
            if db < LEAST_LOCAL_DB
        }
        return self.explained(self.plan(choices, self.method), choices, harms)

    def cautious_choices(self) -> Choices:
        return self.solver.solve(lambda layer, choice: 1e3 * (self.local_db(layer, choice) < LEAST_LOCAL_DB))

    def plan(self, choices: Choices, method: str) -> Plan:
        return self._plan(choices, method, self.evidence.tensors)

    def plan_alone(self, layer: Layer, choice: LayerPlan, method: str) -> Plan:
        """A plan in which every other layer is float."""
        return self._plan(
            {layer: choice}, method, filter(self.evidence.seen, (*layer.inputs, past_clamp(layer.result)))
        )

    def _plan(self, choices: Choices, method: str, values: Iterable[ir.Value]) -> Plan:
        options, default = self.settings.options, SCHEMES[self.settings.scheme]
        schemes: dict[ir.Value, Scheme] = {}
        for layer, choice in choices.items():
            if choice.form is Form.STATIC and choice.scheme != default.name:
                schemes |= dict.fromkeys((*layer.inputs, past_clamp(layer.result)), SCHEMES[choice.scheme])
        tensors = {name_of(v): self._tensors.plan(v, method, schemes.get(v, default)) for v in values}
        layers = {layer.name: choice for layer, choice in choices.items()}
        origin, quantized_io = self.evidence.statistics.origin, options.io == "quantized"
        return Plan(origin, options.target, default.name, method, quantized_io, layers, tensors, self.settings.excluded)

    def explained(self, plan: Plan, choices: Choices, harms: Mapping[Layer, str]) -> Plan:
        """The plan with a reason for each layer. `harms` says what was wrong with the fastest form of some."""
        layers = {layer.name: replace(c, reason=self._reason(layer, c, harms)) for layer, c in choices.items()}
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
        tensor, bins = self.evidence.channels(value), self.evidence.bins(value)
        rounding = scheme.parameters((plan.balance or plan).range).scale ** 2 / 12
        if tensor is None or plan.axis is None:
            energy = float(np.average(bins.centres**2, weights=bins.counts)) if len(bins.counts) else 0
            return rounding / energy if energy else 0
        means, squares = tensor.moments()
        variances = np.maximum(squares - means**2, 0)
        noises = rounding * (plan.balance.gains.astype(np.float64) ** 2 if plan.balance else np.ones_like(means))
        if reader and reader.kind in (Kind.CONV, Kind.LINEAR) and input_layout(reader) == self.topology.channels[value]:
            model = self._tensors.noise_model(reader)
            noise, signal = model.through(noises), model.through(variances)
        else:
            noise, signal = float(noises.sum()), float(variances.sum())
        return noise / signal if signal else 0

    def _reason(self, layer: Layer, choice: LayerPlan, harms: Mapping[Layer, str]) -> str:
        menu, fastest = self.menus[layer], self.fastest[layer]
        if choice != fastest and layer in harms:
            wide = "8-bit " if choice.form is fastest.form else ""
            return f"in the {wide}{fastest.form} form, {harms[layer]}"
        if choice.form.is_integer:
            if self.settings.layers[layer].activations != "auto":
                return "it was asked for"
            return "it has an integer kernel" if self.solver.covers else "its integer kernel is the fastest form"
        slow = "with the conversions around it, its integer kernel would be slower than float"
        could_shrink = choice.form is Form.FLOAT and any(other.form is Form.WEIGHTS for other in menu.choices)
        return (menu.limit or slow) + (", and it is too small to be worth storing in 8 bits" if could_shrink else "")
