"""Checking that a plan, which someone may have edited, can be carried out on a model."""

from collections.abc import Collection, Iterable
from pathlib import Path

from calib.errors import InputError, suggest
from calib.graph.layers import Kind
from calib.graph.topology import Topology
from calib.graph.walk import name_of
from calib.plan.candidates import plan_obstacle
from calib.plan.file import StoredPlan
from calib.plan.model import Form, Plan


def check_plan(path: Path, plan: Plan, topology: Topology) -> None:
    layers = {layer.name: layer for layer in topology.layers}
    _check_names(path, plan, topology)
    # Up to revision 2, a stack was no layer.
    due = {name for name, layer in layers.items() if plan.revision > 2 or layer.kind is not Kind.STACK}
    for name in sorted(due - plan.layers.keys()):
        fix = 'Give it {"form": "float"} to keep it as it is.'
        raise InputError(path, f"it says nothing of the layer {name!r}", fix)
    for name, decided in plan.layers.items():
        if decided.form is not Form.FLOAT and (cause := plan_obstacle(layers[name], decided, plan)):
            raise InputError(path, f"the layer {name!r} cannot be {decided.form}: {cause}", "Give it another form.")
    _check_channels(path, plan, topology)


def _check_names(path: Path, plan: Plan, topology: Topology) -> None:
    def check(key: str, names: Iterable[str], noun: str, known: Collection[str]) -> None:
        for name in sorted(set(names).difference(known)):
            raise InputError(path, f"in {key}, the model has no {noun} {name!r}", suggest(name, known))

    layers, nodes = [layer.name for layer in topology.layers], list(topology.model.graph.all_nodes())
    tensors = [name_of(value) for node in nodes for value in (*node.inputs, *node.outputs) if value is not None]
    tensors += [name_of(value) for graph in topology.model.graphs() for value in graph.inputs]
    check("layers", plan.layers, "layer", layers)
    check("rounding", plan.roundings, "layer", layers)
    check("excluded", plan.excluded, "node", [*map(name_of, nodes)])
    check("float32_nodes", plan.float32_nodes, "node", [*map(name_of, nodes)])
    check("ranges", plan.tensors, "tensor", tensors)
    check("channels", plan.unused_channels if isinstance(plan, StoredPlan) else (), "tensor", tensors)


def _check_channels(path: Path, plan: Plan, topology: Topology) -> None:
    layouts = {name_of(value): layout for value, layout in topology.channels.items()}
    for name, tensor in plan.tensors.items():
        vectors = tensor.means, tensor.equalization.steps if tensor.equalization else None
        layout = layouts.get(name)
        for vector in vectors:
            if vector is not None and layout and (len(vector), tensor.axis) != (layout.count, layout.axis):
                has = f"{layout.count} channels on axis {layout.axis}"
                raise InputError(path, f"in channels, {name!r} has {has}", "Remove its line there.")
