"""The forms that each layer may take."""

from dataclasses import dataclass, replace

import numpy as np

from calib.graph.layers import Kind, Layer
from calib.graph.topology import past_clamp
from calib.graph.walk import attribute, constant, op_of
from calib.plan.evidence import Evidence
from calib.plan.model import Form, LayerPlan
from calib.plan.settings import LayerSettings, Settings

# Far beyond any activation, and where the masks that stand in for -inf begin.
_MASK_MAGNITUDE = 1e30


@dataclass(frozen=True)
class Menu:
    choices: tuple[LayerPlan, ...]
    limit: str = ""
    """Why there is no integer form among them."""
    unmet: tuple[str, ...] = ()
    """What was asked of the layer that it cannot do."""
    insists: bool = False
    """Whether a rule asked for its integer form, so that speed is no reason against it."""


def menu_for(layer: Layer, settings: Settings, evidence: Evidence) -> Menu:
    asked, target = settings.layers[layer], settings.target
    plain = LayerPlan(Form.FLOAT, asked.scheme or settings.scheme, per_tensor=settings.per_tensor(layer))
    if asked.exclude:
        return Menu((plain,), "it is excluded")
    if obstacle := layer.obstacle or _non_finite_weights(layer):
        return Menu((plain,), obstacle, _unmet(layer, asked, ("activations", "scheme", "weights"), obstacle))
    unmet: tuple[str, ...] = ()
    if asked.weights == "int4":
        sharers = [other for weight in layer.weights for other in evidence.topology.sharers[weight.source]]
        if layer.kind is Kind.LINEAR and len(sharers) == 1:
            packed = replace(plain, form=Form.WEIGHTS, weights="int4", block_size=asked.block_size, per_tensor=False)
            reason = "int4 weights were asked for"
            return Menu((packed,), reason, _unmet(layer, asked, ("activations", "scheme"), reason))
        unmet = _unmet(layer, asked, ("weights",), "only an unshared matrix of a MatMul or Gemm can be int4")
    stored = (replace(plain, form=Form.WEIGHTS),) if layer.weights and Form.WEIGHTS in target.forms else ()
    if limit := _limit(layer, settings, evidence):
        return Menu((*stored, plain), limit, unmet + _unmet(layer, asked, ("activations", "scheme"), limit))
    integer, limit = _integer_forms(layer, plain, settings, evidence)
    if not integer:
        unmet += _unmet(layer, asked, ("activations",), limit)
    insists = any(asked.ruled(key) for key in ("activations", "scheme"))
    return Menu((*integer, *stored, plain), "" if integer else limit, unmet, insists)


def _non_finite_weights(layer: Layer) -> str | None:
    arrays = [weight.array for weight in layer.weights] + [bias for bias in [constant(layer.bias)] if bias is not None]
    is_plain = all(max(array.max(), -array.min()) < _MASK_MAGNITUDE and not np.isnan(array.min()) for array in arrays)
    return None if is_plain else "its weights hold NaN, infinity or a stand-in for it"


def _limit(layer: Layer, settings: Settings, evidence: Evidence) -> str | None:
    if layer.kind is Kind.TABLE:
        return "a table is only looked up"
    if layer.kind not in settings.target.integer_kinds:
        return f"the target has no integer kernel for {layer.node.op_type}"
    if not evidence.reached(layer):
        return "the calibration data never reached it, so it has no range"
    if op_of(layer.node) == "Gemm" and layer.kind is Kind.PRODUCT:
        return "a Gemm has an integer kernel only with constant weights on the right"
    if layer.kind is Kind.CONV and len(layer.node.inputs) > 2 and layer.node.inputs[2] and layer.bias is None:
        return "its bias is computed at run time"
    seen = [evidence.seen(value) for value in (*layer.inputs, past_clamp(layer.result))]
    if any(span and max(-span.low, span.high) >= _MASK_MAGNITUDE for span in seen):
        return "a stand-in for infinity passes through it"
    return None


def _integer_forms(layer: Layer, plain: LayerPlan, settings: Settings, evidence: Evidence) -> tuple[list[LayerPlan], str]:
    asked, target = settings.layers[layer], settings.target
    static = [replace(plain, form=Form.STATIC)]
    if target.wide_scheme and asked.scheme is None:
        static.append(replace(plain, form=Form.STATIC, scheme=target.wide_scheme))
    if asked.activations == "static":
        return static, ""
    limit = ""
    if layer.kind not in (Kind.CONV, Kind.LINEAR) or attribute(layer.node, "transA"):
        limit = "ranges are found at run time only for a Conv, or a product with a constant matrix"
    elif not evidence.is_always_finite(layer.inputs[0]) and layer.node.graph is evidence.topology.model.graph:
        limit = "its input holds NaN or infinity, which would spoil a range found at run time"
    if asked.activations != "auto":
        return [] if limit else [replace(plain, form=Form(asked.activations), scheme="qasymmu8")], limit
    # ConvInteger is several times slower than float, so a convolution is dynamic only on request.
    offered = Form.DYNAMIC in target.forms and layer.kind is Kind.LINEAR and asked.scheme in (None, "qasymmu8")
    return static + ([replace(plain, form=Form.DYNAMIC, scheme="qasymmu8")] if offered and not limit else []), ""


def _unmet(layer: Layer, asked: LayerSettings, keys: tuple[str, ...], reason: str) -> tuple[str, ...]:
    rules = {key: rule for key in keys if (rule := asked.ruled(key)) and getattr(rule, key) != "auto"}
    return tuple(
        f"{layer.name} cannot follow {key} = {getattr(rule, key)} in the rule for {rule.match!r}: {reason}."
        for key, rule in rules.items()
    )
