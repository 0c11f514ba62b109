"""From a float model and a plan to the quantized model: encode, then rewrite."""

from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from calib.encode.encoding import encode
from calib.encode.quantizer import QuantizedWeight, WeightQuantizer
from calib.graph.opset import PER_CHANNEL_OPSET
from calib.graph.topology import Topology
from calib.numerics.formats import NumberFormat
from calib.numerics.schemes import SCHEMES
from calib.numerics.weights import FLOAT16
from calib.plan.model import Form, Plan, Rounding
from calib.plan.placement import Placement
from calib.prepare.prepared import at_opset
from calib.rewrite.rewriter import apply_plan

_HALF_SCALES_OPSET = 19


@dataclass(frozen=True, eq=False)
class Built:
    model: ir.Model
    weights: dict[str, QuantizedWeight]
    """By layer, for those with weights."""

    @property
    def roundings(self) -> dict[str, Rounding]:
        """What a plan must hold to give these weights with no Hessians."""
        return {name: weight.rounding for name, weight in self.weights.items() if weight.rounding}


def build(path: Path, prepared: ir.Model, plan: Plan, quantizer: WeightQuantizer | None = None) -> Built:
    """`prepared` is the float model or a stage of it, and is left as it is. `path` names it in errors.

    A layer that the plan does not name stays in float.
    """
    passes = plan.rules.passes
    model = at_opset(path, prepared, max(needed_opset(plan), passes.opset(prepared))).clone()
    for edit in passes.on_float:
        edit(model)
    placement = Placement(Topology(model), plan)
    encoding = encode(placement, quantizer or WeightQuantizer(roundings=plan.roundings))
    apply_plan(placement, encoding)
    return Built(model, encoding.cached)


def needed_opset(plan: Plan) -> int:
    layers = plan.layers.values()
    formats: list[NumberFormat] = [SCHEMES[layer.scheme] for layer in layers if layer.form is Form.STATIC]
    formats += [layer.weight_format for layer in layers if layer.form is Form.WEIGHTS]
    formats += [SCHEMES[plan.scheme]] if plan.quantized_io else []
    formats += [SCHEMES[plan.rules.wide_scheme]] if plan.integer_only and plan.rules.wide_scheme else []
    has_half_scales = plan.float_type == FLOAT16.name and plan.rules.accepts.half_scales
    return max([_HALF_SCALES_OPSET if has_half_scales else PER_CHANNEL_OPSET, *(entry.opset for entry in formats)])
