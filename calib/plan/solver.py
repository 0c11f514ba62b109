"""Choosing all the layers' forms together.

A form has a price of its own, and two neighbours pay for the border between them when only one is a static
convolution. The cheapest choice of all is then a minimum cut, which is found exactly.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

import onnx_ir as ir

from calib.graph.layers import Kind, Layer
from calib.graph.ops import ANY_LAYOUT
from calib.graph.topology import Topology
from calib.graph.walk import op_of
from calib.numerics.schemes import SCHEMES
from calib.plan.candidates import Candidates
from calib.plan.costs import Costs
from calib.plan.model import Form, LayerPlan

Choices = dict[Layer, LayerPlan]
Penalty = Callable[[Layer, LayerPlan], float]
"""Added to a form's price, in shares of the float model's time."""

# What it would cost to leave all weights in float, in shares of the float model's time.
_SIZE_PRICE = {"speed": 1.0, "coverage": 0.1, "size": 100.0}
# How much of a layer's coverage each form gives up.
_COVERAGE_LOSS = {
    Form.STATIC: 0.0,
    Form.DYNAMIC: 0.5,
    Form.PER_SAMPLE: 0.5,
    Form.PER_ROW: 0.6,
    Form.ROTATED: 0.7,
    Form.WEIGHTS: 1.0,
    Form.FLOAT: 1.1,
}
# Under that of the dynamic form, so that a layer that needs more precision stays static if it can.
_WIDE_LOSS = 0.4
# Rates are good to about 15%, so a convolution leaves its own kernel for a matrix product only if it gains more.
_CLEARLY_FASTER = 1.15
# The minimum cut needs whole numbers.
_RESOLUTION = 1e9
_FORBIDDEN = 1e9
_INTEGER, _FLOAT = -1, -2


class Solver:
    def __init__(
        self,
        topology: Topology,
        candidates: Mapping[Layer, Candidates],
        costs: Costs,
        optimize: str,
        *,
        covers: bool,
        size_share: float = 1.0,
    ) -> None:
        """`size_share` scales the price of bytes, for a graph that is only part of a model."""
        self._candidates, self._costs = candidates, costs
        self.covers = covers
        """Whether integer kernels count for their own sake, and not by their speed."""
        self._float_bytes = max(1.0, sum(costs.size(layer, LayerPlan(Form.FLOAT, "")) for layer in candidates))
        self._size_price = _SIZE_PRICE[optimize] * size_share
        self._prices = {
            layer: {choice: self._price(layer, choice) for choice in offered.choices}
            for layer, offered in candidates.items()
        }
        self._convs = {layer.node: layer for layer in candidates if layer.kind is Kind.CONV}
        self._borders = [] if self.covers else self._find_borders(topology)

    def solve(self, penalty: Penalty = lambda layer, choice: 0) -> Choices:
        best: dict[Layer, dict[bool, tuple[float, LayerPlan]]] = {}
        for layer, prices in self._prices.items():
            priced = sorted(
                ((price + penalty(layer, choice), choice) for choice, price in prices.items()), key=lambda p: p[0]
            )
            best[layer] = {choice.form is Form.STATIC: (price, choice) for price, choice in reversed(priced)}
        chosen = {layer: min(sides.values(), key=lambda side: side[0])[1] for layer, sides in best.items()}
        if self._borders and any(chosen[layer].form is Form.STATIC for layer in self._convs.values()):
            integer = self._cut(best)
            chosen |= {layer: best[layer][node in integer][1] for node, layer in self._convs.items()}
        return chosen

    def _price(self, layer: Layer, choice: LayerPlan) -> float:
        costs, offered = self._costs, self._candidates[layer]
        size = costs.size(layer, choice) / self._float_bytes * self._size_price
        if self.covers or offered.is_forced:
            share = costs.time(layer, LayerPlan(Form.FLOAT, "")) / costs.float_time + 1 / len(self._candidates)
            loss = (
                _WIDE_LOSS
                if choice.form is Form.STATIC and SCHEMES[choice.scheme].bits > 8
                else _COVERAGE_LOSS[choice.form]
            )
            return (share if self.covers else 1) * loss + (size if choice.form is Form.FLOAT else 0)
        time = costs.time(layer, choice)
        if choice.form.finds_ranges and (offered.prefers_static or layer.kind is Kind.CONV):
            static = costs.time(layer, replace(choice, form=Form.STATIC)) + 1
            time = max(time, static if offered.prefers_static else min(static, time * _CLEARLY_FASTER))
        return size + time / costs.float_time

    def _find_borders(self, topology: Topology) -> list[tuple[ir.Node, ir.Node, float]]:
        """Every tensor from a convolution on, until something ends its layout."""
        borders: list[tuple[ir.Node, ir.Node, float]] = []
        inside, connectors = set(self._convs), set(topology.connectors)
        for node in topology.model.graph.all_nodes():
            for value in dict.fromkeys(node.inputs):
                writer = value.producer() if value is not None else None
                if value is None or writer not in inside or writer is None or not self._costs.elements.get(value):
                    continue
                if node in self._convs or node in connectors or op_of(node) in ANY_LAYOUT:
                    inside.add(node)
                    borders.append((writer, node, self._costs.border(value, node) / self._costs.float_time))
        return borders

    def _cut(self, best: Mapping[Layer, Mapping[bool, tuple[float, LayerPlan]]]) -> set[ir.Node]:
        import networkx  # slow to import, and most models without convolutions never get here

        numbers: dict[ir.Node, int] = {node: number for number, node in enumerate(self._convs)}
        network: networkx.DiGraph[int] = networkx.DiGraph()
        network.add_nodes_from((_INTEGER, _FLOAT))
        for node, layer in self._convs.items():
            prices = [
                min(best[layer][side][0], _FORBIDDEN) if side in best[layer] else 2 * _FORBIDDEN
                for side in (True, False)
            ]
            saving = round((prices[1] - prices[0]) * _RESOLUTION)
            ends = (_INTEGER, numbers[node]) if saving > 0 else (numbers[node], _FLOAT)
            network.add_edge(*ends, capacity=max(abs(saving), 1))
        for writer, reader, price in self._borders:
            ends = numbers.setdefault(writer, len(numbers)), numbers.setdefault(reader, len(numbers))
            network.add_edges_from([ends, ends[::-1]], capacity=round(price * _RESOLUTION))
        _, (integer, _) = networkx.minimum_cut(network, _INTEGER, _FLOAT, flow_func=networkx.flow.boykov_kolmogorov)
        return {node for node in self._convs if numbers[node] in integer}
