"""Checking that a plan, which someone may have edited, can be carried out on a model."""

from pathlib import Path

from calib.errors import InputError, suggest
from calib.graph.layers import Kind, Layer
from calib.graph.topology import Topology, past_clamp
from calib.graph.walk import name_of
from calib.plan.menu import integer_obstacle, weights_obstacle
from calib.plan.model import Form, LayerPlan, Plan
from calib.targets.table import TARGETS


def check_plan(path: Path, plan: Plan, topology: Topology) -> None:
    layers = {layer.name: layer for layer in topology.layers}
    for name in plan.layers.keys() - layers:
        raise InputError(path, f"the model has no layer {name!r}", suggest(name, layers))
    for name in layers.keys() - plan.layers:
        raise InputError(
            path, f"it says nothing of the layer {name!r}", 'Give it {"form": "float"} to keep it as it is.'
        )
    for name, decided in plan.layers.items():
        if decided.form is not Form.FLOAT and (cause := _obstacle(layers[name], decided, plan)):
            raise InputError(path, f"the layer {name!r} cannot be {decided.form}: {cause}", "Give it another form.")
    for value, layout in topology.channels.items():
        tensor = plan.tensors.get(name_of(value))
        vectors = [tensor.means, tensor.balance.steps if tensor.balance else None] if tensor else []
        if any(vector is not None and len(vector) != layout.count for vector in vectors):
            raise InputError(path, f"{value.name!r} has {layout.count} channels", "Remove its line under channels.")


def _obstacle(layer: Layer, decided: LayerPlan, plan: Plan) -> str | None:
    target = TARGETS[plan.target]
    if obstacle := weights_obstacle(layer):
        return obstacle
    if (
        decided.form not in target.forms
        or decided.scheme not in target.schemes
        or decided.weights not in target.weights
    ):
        return f"the target {target.name} does not accept that"
    if decided.weights == "int4" and (decided.form is not Form.WEIGHTS or layer.kind is not Kind.LINEAR):
        return "int4 is only for the weights form of a MatMul or Gemm"
    if decided.form is Form.WEIGHTS:
        return None if layer.weights else "it has no weights"
    if obstacle := integer_obstacle(layer, decided.form, target):
        return obstacle
    tensors = (*layer.inputs, past_clamp(layer.result)) if decided.form is Form.STATIC else ()
    return next((f"the plan has no range for {v.name!r}" for v in tensors if name_of(v) not in plan.tensors), None)
