"""From the plan of the joined model to the graphs that the folder holds."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from calib.decoding.interface import BRANCH
from calib.encode.quantizer import WeightQuantizer
from calib.families.encoder_decoder.joined import Joined
from calib.families.encoder_decoder.parts import Parts
from calib.graph.branches import fingerprint, merge_branches
from calib.graph.layers import Layer, find_layers
from calib.graph.topology import past_clamp
from calib.graph.walk import name_of
from calib.plan.model import Plan
from calib.prepare.prepared import Prepared
from calib.rewrite.build import build


class Rewriter:
    """Each layer of a decoder follows its twin in the joined model, which is the layer with the same weights.

    Twins are rounded alike, so a merged decoder can store their weights once.
    """

    def __init__(self, parts: Parts, joined: Joined) -> None:
        self._parts, self.joined = parts, joined
        in_decoder = (layer for layer in find_layers(joined.prepared.model) if layer.name in joined.decoder_nodes)
        planned = dict(_by_weights(in_decoder))
        self._twins: list[tuple[Prepared, dict[Layer, Layer]]] = []
        alone: list[str] = []
        for part in filter(None, (parts.first, parts.cached)):
            layers = dict(_by_weights(find_layers(part.model)))
            self._twins.append((part, {layer: planned[key] for key, layer in layers.items() if key in planned}))
            alone += [layer.name for key, layer in layers.items() if key not in planned]
        self.stepped = frozenset(twin.name for _, twins in self._twins[1:] for twin in twins.values())
        """The joined model's layers that really run once for each token."""
        self.notes = [
            f"The decoder's {len(self.stepped)} layers for later tokens take the forms of those for the first."
        ] * bool(self.stepped)
        if alone:
            self.notes.append(f"{', '.join(alone)} stay in float, since no layer of the first step has their weights.")

    def build(self, plan: Plan, quantizer: WeightQuantizer | None = None) -> dict[Path, ir.Model]:
        """By the float graph that each replaces. With no `quantizer`, it is made from the plan alone."""
        parts = self._parts
        encoder = build(parts.encoder.path, parts.encoder.model, plan, quantizer).model
        decoders = [build(part.path, part.model, self._plan_of(part, twins, plan)).model for part, twins in self._twins]
        if parts.is_merged:
            decoders = [merge_branches(BRANCH, *reversed(decoders))]
        paths = dict.fromkeys(part.path for part, _ in self._twins)
        return {parts.encoder.path: encoder, **dict(zip(paths, decoders, strict=True))}

    def _plan_of(self, part: Prepared, twins: dict[Layer, Layer], plan: Plan) -> Plan:
        """A node leaves float32 only if the joined model has nodes in its place, and all of those do."""
        if plan.float_type == Plan.float_type:
            return _for_twins(plan, twins)
        planned = _places(self.joined.model, {twin.node: twin.name for twin in self._twins[0][1].values()})
        places = {place for name, place in planned.items() if name in self.joined.decoder_nodes}
        places -= {planned[name] for name in plan.float32_nodes.keys() & self.joined.decoder_nodes}
        own = _places(part.model, {layer.node: twin.name for layer, twin in twins.items()})
        kept = {name: "as in the first step" for name, place in own.items() if place not in places}
        return replace(_for_twins(plan, twins), float32_nodes=kept)


def _places(model: ir.Model, layers: Mapping[ir.Node, str]) -> dict[str, Hashable]:
    """What tells each node in any graph of a decoder: its op, and the nearest of these layers that it follows from."""
    nearest: dict[ir.Node | None, frozenset[str]] = {}
    nodes = list(model.graph.all_nodes())
    for node in nodes:
        earlier = (name for value in node.inputs if value for name in nearest.get(value.producer(), ()))
        # A shape says nothing of the values that it was read from.
        nearest[node] = frozenset([layers[node]] if node in layers else () if node.op_type == "Shape" else earlier)
    return {name_of(node): (node.op_type, nearest[node]) for node in nodes}


def _by_weights(layers: Iterable[Layer]) -> Iterator[tuple[Hashable, Layer]]:
    """Layers that share their weights are told apart by their order."""
    seen: Counter[Hashable] = Counter()
    for layer in (layer for layer in layers if layer.weights and not layer.obstacle):
        key = layer.kind, *(fingerprint(weight.source) for weight in layer.weights)
        seen[key] += 1
        yield (key, seen[key]), layer


def _for_twins(plan: Plan, twins: dict[Layer, Layer]) -> Plan:
    tensors = {
        name_of(own): plan.tensors[name_of(theirs)]
        for layer, twin in twins.items()
        for own, theirs in zip(*((*one.inputs, past_clamp(one.result)) for one in (layer, twin)), strict=True)
        if theirs.name in plan.tensors
    }
    return replace(
        plan,
        layers={layer.name: plan.layers[twin.name] for layer, twin in twins.items() if twin.name in plan.layers},
        tensors=tensors,
        roundings={one.name: plan.roundings[twin.name] for one, twin in twins.items() if twin.name in plan.roundings},
    )
