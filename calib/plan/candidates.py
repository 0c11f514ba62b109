"""The forms that each layer may take."""

import math
from dataclasses import dataclass, replace

from calib.graph.layers import Kind, Layer
from calib.graph.rows import taps
from calib.graph.topology import Topology, past_clamp
from calib.graph.walk import attribute, constant, graph_of, input_of, name_of, op_of
from calib.numerics.rotation import group_size
from calib.numerics.rounding import Format
from calib.numerics.schemes import DYNAMIC_SCHEME, MASK_MAGNITUDE
from calib.numerics.weights import INT8, WeightFormat
from calib.plan.half import fits_half
from calib.plan.model import Form, LayerPlan, Plan
from calib.plan.observed import ObservedTensors
from calib.plan.settings import LayerSettings, Settings, weight_formats
from calib.targets.target import Target

# Any trained net has a few dead channels. More are likely to wait for inputs of another kind.
_MOST_SILENT = 0.05
# A loud channel that is spread over fewer stays nearly as loud.
_LEAST_ROTATED = 16


@dataclass(frozen=True)
class Candidates:
    choices: tuple[LayerPlan, ...]
    limit: str = ""
    """Why there is no integer form among them."""
    unmet: tuple[str, ...] = ()
    """What was asked of the layer that it cannot do."""
    is_forced: bool = False
    """Whether a rule or a range asked for its integer form, so that speed is no reason against it."""
    prefers_static: bool = False
    """Whether something was asked of its ranges, which only the static form has."""


def candidates_for(layer: Layer, settings: Settings, observed: ObservedTensors) -> Candidates:
    asked, target = settings.layers[layer], settings.target
    plain = LayerPlan(Form.FLOAT, asked.scheme or settings.scheme, per_tensor=settings.per_tensor(layer))
    if asked.exclude:
        return Candidates((plain,), "it is excluded")
    if obstacle := weights_obstacle(layer):
        return Candidates((plain,), obstacle, _unmet(layer, asked, ("activations", "scheme", "weights"), obstacle))
    if asked.weight_format.grid is None:
        return _in_floats(layer, plain, asked)
    wanted, unmet = asked.weight_format, tuple[str, ...]()
    # A table's errors reach the model undamped, so in blocks it takes a rule to narrow one.
    is_spared = wanted.is_blocked and layer.kind is Kind.TABLE and not asked.ruled("weights")
    if (obstacle := format_obstacle(layer, wanted, target, observed.topology)) or is_spared:
        wanted, unmet = INT8, _unmet(layer, asked, ("weights",), obstacle or "")
    if wanted.is_blocked:
        reason = f"{asked.weights} weights were asked for"
        unmet = _unmet(layer, asked, ("activations", "scheme"), reason)
        return Candidates((plain.stored_as(wanted, asked.block_size),), reason, unmet)
    offered = _in_int8(layer, plain, settings, observed)
    if wanted.is_expanded and (narrow := [one for one in offered.choices if one.form is not Form.FLOAT]):
        offered = replace(offered, choices=tuple(one.stored_as(wanted) for one in narrow))
    return replace(offered, unmet=unmet + offered.unmet)


def format_obstacle(layer: Layer, stored: WeightFormat, target: Target, topology: Topology) -> str | None:
    """Why a layer's weights cannot have an integer format."""
    if stored.name not in weight_formats(target):
        return f"the target {target.name} does not accept {stored.name}"
    if stored.is_expanded:
        rows = [math.prod(weight.scale_shape) for weight in layer.weights]
        size = sum(Format.of(stored).bytes(n, one.size // n) for n, one in zip(rows, layer.weights, strict=True))
        saves = size < sum(weight.size + 4 * n for n, weight in zip(rows, layer.weights, strict=True))
        return None if saves else "its rows are so short that it would be no smaller than in int8"
    is_shared = any(len(topology.sharers[weight.source]) > 1 for weight in layer.weights)
    if stored.is_blocked and (is_shared or layer.kind not in (Kind.LINEAR, Kind.TABLE)):
        return f"only an unshared matrix of a MatMul, a Gemm or a Gather can be {stored.name}"
    return None


def _in_int8(layer: Layer, plain: LayerPlan, settings: Settings, observed: ObservedTensors) -> Candidates:
    asked, target = settings.layers[layer], settings.target
    stored = (replace(plain, form=Form.WEIGHTS),) if layer.weights and layer.kind in target.stored_kinds else ()
    obstacles = {
        choice: _obstacle(layer, choice.form, settings, observed)
        for choice in _wanted_forms(layer, plain, asked, target)
    }
    has_range = any(name_of(value) in settings.options.ranges for value in layer.inputs)
    is_free = asked.activations == "auto" and not asked.scheme and not has_range and settings.optimize == "speed"
    if is_free and not settings.options.integer_only:
        possible = [choice.form for choice, obstacle in obstacles.items() if obstacle is None]
        obstacles = {one: why or _doubt(layer, one.form, possible, observed) for one, why in obstacles.items()}
    if integer := [choice for choice, obstacle in obstacles.items() if obstacle is None]:
        is_forced = has_range or any(asked.ruled(key) for key in ("activations", "scheme"))
        others: tuple[LayerPlan, ...] = () if settings.options.integer_only else (*stored, plain)
        return Candidates((*integer, *others), "", (), is_forced, bool(asked.method or asked.scheme))
    limit = next(filter(None, obstacles.values()))
    others = stored if stored and settings.options.integer_only else (*stored, plain)
    return Candidates(others, limit, _unmet(layer, asked, ("activations", "scheme"), limit))


def _in_floats(layer: Layer, plain: LayerPlan, asked: LayerSettings) -> Candidates:
    reason = f"{asked.weights} weights were asked for"
    unmet = _unmet(layer, asked, ("activations", "scheme"), reason)
    if obstacle := _half_obstacle(layer):
        return Candidates((plain,), obstacle, unmet)
    return Candidates((replace(plain, form=Form.WEIGHTS, weights=asked.weights, per_tensor=False),), reason, unmet)


def _half_obstacle(layer: Layer) -> str | None:
    if not all(fits_half(weight.array) for weight in layer.weights):
        return "its weights are too large or too small for float16"
    return None if layer.weights else "it has no weights"


def weights_obstacle(layer: Layer) -> str | None:
    """Why a layer can take no form but float."""
    if layer.obstacle:
        return layer.obstacle
    arrays = [weight.array for weight in layer.weights] + [bias for bias in [constant(layer.bias)] if bias is not None]
    is_plain = all(array.max() < MASK_MAGNITUDE and array.min() > -MASK_MAGNITUDE for array in arrays)
    return None if is_plain else "its weights hold NaN, infinity or a stand-in for it"


def integer_obstacle(layer: Layer, form: Form, target: Target) -> str | None:
    """Why a layer cannot take an integer form, whatever its data."""
    if layer.kind is Kind.TABLE:
        return "a table is only looked up"
    if layer.kind is Kind.STACK:
        return "a stack of matrices has no integer kernel"
    if op_of(layer.node) == "LSTM" and target.has_runtime_ops and Form.DYNAMIC in target.forms:
        return _lstm_obstacle(layer, form)
    if layer.kind not in target.integer_kinds:
        return f"the target has no integer kernel for {layer.node.op_type}"
    if op_of(layer.node) == "Gemm" and layer.kind is Kind.PRODUCT:
        return "a Gemm has an integer kernel only with constant weights on the right"
    if layer.kind is Kind.CONV and input_of(layer.node, 2) is not None and layer.bias is None:
        return "its bias is computed at run time"
    if form is not Form.STATIC and layer.kind not in (Kind.CONV, Kind.LINEAR):
        return "ranges are found at run time only for a Conv, or a product with a constant matrix"
    if form.scales_rows and layer.kind is Kind.CONV and not target.as_product(layer, form):
        return "this convolution cannot be written as a matrix product, so it has no rows"
    return _rotation_obstacle(layer) if form is Form.ROTATED else None


def _rotation_obstacle(layer: Layer) -> str | None:
    if taps(layer) > 1:
        return "only a convolution of one position at a time can be rotated"
    if len(layer.weights[0].source.uses()) > 1 or layer.weights[0].transposed:
        return "its weights may serve another node, whose input is not rotated"
    if group_size(layer.input_channels) < _LEAST_ROTATED:
        return f"its input's channels do not come in groups of {_LEAST_ROTATED}, which a rotation mixes"
    return None


def _lstm_obstacle(layer: Layer, form: Form) -> str | None:
    if len(layer.weights) < 2:
        return "its weights are computed at run time"
    if attribute(layer.node, "layout"):
        return "the integer kernel does not take the batch first"
    return None if form is Form.DYNAMIC else "an LSTM has an integer kernel only in the dynamic form"


def plan_obstacle(layer: Layer, decided: LayerPlan, plan: Plan) -> str | None:
    """Why a layer cannot be built as a plan says, which someone may have edited."""
    target, stored = plan.rules, decided.weight_format
    if obstacle := weights_obstacle(layer):
        return obstacle
    if stored.grid is None:
        return _half_obstacle(layer) if decided.form is Form.WEIGHTS else f"{stored.name} is only for the weights form"
    if (
        decided.form not in target.forms
        or decided.scheme not in target.schemes
        or stored.name not in weight_formats(target)
    ):
        return f"the target {target.name} does not accept that"
    if stored.is_blocked and (decided.form is not Form.WEIGHTS or layer.kind not in (Kind.LINEAR, Kind.TABLE)):
        return f"{stored.name} is only for the weights form of a MatMul, a Gemm or a Gather"
    if decided.form is Form.WEIGHTS:
        if layer.kind not in target.stored_kinds:
            return f"the target {target.name} does not accept that"
        return None if layer.weights else "it has no weights"
    if obstacle := integer_obstacle(layer, decided.form, target):
        return obstacle
    tensors = (*layer.inputs, past_clamp(layer.result)) if decided.form is Form.STATIC else ()
    return next((f"the plan has no range for {v.name!r}" for v in tensors if name_of(v) not in plan.tensors), None)


def _obstacle(layer: Layer, form: Form, settings: Settings, observed: ObservedTensors) -> str | None:
    if obstacle := integer_obstacle(layer, form, settings.target):
        return obstacle
    if layer.kind is Kind.RECURRENT:
        if settings.options.standard_ops:
            return "its integer kernel is not a standard op"
        return None if observed.ran(graph_of(layer.node)) else "the calibration data is not known to reach it"
    if not observed.reached(layer):
        return "the calibration data never reached it, so it has no range"
    seen = [observed.seen(value) for value in (*layer.inputs, past_clamp(layer.result))]
    if any(span and max(-span.low, span.high) >= MASK_MAGNITUDE for span in seen):
        return "a stand-in for infinity passes through it"
    if form is not Form.STATIC and not observed.is_always_finite(layer.inputs[0]):
        return "its input holds NaN or infinity, which would spoil a range found at run time"
    return None


def _doubt(layer: Layer, form: Form, possible: list[Form], observed: ObservedTensors) -> str | None:
    """Why a form's range is not to be trusted, where the user has left the form to calib."""
    if form in (Form.STATIC, Form.DYNAMIC) and any(map(observed.would_clip, (*layer.inputs, past_clamp(layer.result)))):
        return "no one range serves both the loudest samples and the rest"
    # For a matrix product, a range that is found at run time costs only a few per cent.
    if form is not Form.STATIC or layer.kind is not Kind.LINEAR or Form.DYNAMIC not in possible:
        return None
    if any(observed.silent_share(value) > _MOST_SILENT for value in layer.inputs):
        return "the samples never woke many of its inputs"
    return None if observed.may_grow.isdisjoint(layer.inputs) else "a state may grow past what the recordings show"


def _wanted_forms(layer: Layer, plain: LayerPlan, asked: LayerSettings, target: Target) -> list[LayerPlan]:
    if asked.activations not in ("auto", "static"):
        return [replace(plain, form=Form(asked.activations), scheme=DYNAMIC_SCHEME)]
    if layer.kind is Kind.RECURRENT and asked.activations == "auto" and asked.scheme in (None, DYNAMIC_SCHEME):
        return [replace(plain, form=Form.DYNAMIC, scheme=DYNAMIC_SCHEME)]
    forms = [replace(plain, form=Form.STATIC)]
    if target.wide_scheme and asked.scheme is None:
        forms.append(replace(plain, form=Form.STATIC, scheme=target.wide_scheme))
    # ConvInteger is several times slower than float, so a convolution that needs it is dynamic only on request.
    is_product = layer.kind is Kind.LINEAR or target.as_product(layer, Form.DYNAMIC)
    may_be_dynamic = Form.DYNAMIC in target.forms and is_product and asked.scheme in (None, DYNAMIC_SCHEME)
    if asked.activations == "auto" and may_be_dynamic:
        forms += [replace(plain, form=form, scheme=DYNAMIC_SCHEME) for form in Form if form.shares_ranges]
    return forms


def _unmet(layer: Layer, asked: LayerSettings, keys: tuple[str, ...], reason: str) -> tuple[str, ...]:
    rules = {key: rule for key in keys if (rule := asked.ruled(key)) and getattr(rule, key) != "auto"}
    return tuple(
        f"{layer.name} cannot follow {key} = {getattr(rule, key)} in the rule for {rule.match!r}: {reason}."
        for key, rule in rules.items()
    )
