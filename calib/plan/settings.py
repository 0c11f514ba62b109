"""What the options and rules ask of each layer."""

from dataclasses import dataclass, fields, replace
from fnmatch import fnmatchcase

import onnx_ir as ir

from calib.errors import InputError, suggest
from calib.graph.layers import Kind, Layer
from calib.graph.packed import pack_products
from calib.graph.topology import Topology
from calib.graph.walk import name_of, subgraphs
from calib.numerics.schemes import DYNAMIC_SCHEME
from calib.numerics.weights import EXPANDED, FLOAT16, WEIGHT_FORMATS, WeightFormat
from calib.options import Options, Rule
from calib.plan.model import Form, Plan
from calib.plan.server import Server
from calib.targets.table import TARGETS
from calib.targets.target import Target


@dataclass(frozen=True)
class LayerSettings:
    exclude: bool
    method: str | None
    activations: str
    scheme: str | None
    weights: str
    block_size: int | None
    per_tensor: bool
    rules: tuple[Rule, ...] = ()
    """Those that matched."""

    @property
    def weight_format(self) -> WeightFormat:
        return WEIGHT_FORMATS[self.weights]

    def ruled(self, key: str) -> Rule | None:
        """The rule that a setting comes from."""
        return next((rule for rule in reversed(self.rules) if getattr(rule, key) is not None), None)


def matches(pattern: str, node: ir.Node) -> bool:
    name = name_of(node)
    return pattern == name or pattern.lower() == node.op_type.lower() or fnmatchcase(name, pattern)


def check_for_target(options: Options) -> None:
    """Refuse what the target does not accept, and options that contradict each other."""
    _check_blocks(options)
    Server(options)
    target = TARGETS[options.target]
    for asked in (options, *options.rules):
        where = f"the rule for {asked.match!r}" if isinstance(asked, Rule) else None
        offers = {
            "scheme": target.schemes,
            "weights": (*weight_formats(target), FLOAT16.name),
            "activations": _activations(target),
        }
        for key, offered in offers.items():
            if (value := getattr(asked, key)) is not None and value not in offered:
                cause = f"the target {target.name} does not accept {value}"
                raise InputError(where or f"--{key}", cause, f"Choose from {', '.join(offered)}.")
    packs_blocks = pack_products in target.passes.on_finished
    if options.standard_ops and packs_blocks and "int4" in (options.weights, *(r.weights for r in options.rules)):
        raise InputError("--standard-ops", f"on {target.name}, 4-bit weights need MatMulNBits", "Leave it out.")
    if options.integer_only and target.wide_scheme is None:
        raise InputError("--integer-only", f"the target {target.name} has no use for it", "Add --target qnn.")
    excludes = options.exclude or any(rule.exclude for rule in options.rules)
    if options.integer_only and (excludes or FLOAT16.name in (options.weights, options.float_type)):
        cause = "it leaves no node in float, so none can be excluded or be float16"
        raise InputError("--integer-only", cause, "Give sensitive layers a rule with scheme = qasymmu16.")
    if options.weights == FLOAT16.name and (options.activations != "auto" or options.scheme):
        flag = "--scheme" if options.scheme else "--activations"
        raise InputError(flag, "with float16 weights, no activation is an integer", "Use --float-type float16 instead.")
    if options.activations not in ("auto", "static") and options.scheme not in (None, DYNAMIC_SCHEME):
        cause = f"{options.activations} activations are always {DYNAMIC_SCHEME}"
        raise InputError("--scheme", cause, "Leave it out, or use --activations static.")


def _check_blocks(options: Options) -> None:
    asked = (options.weights, *(rule.weights for rule in options.rules))
    if options.block_size and not any(name and WEIGHT_FORMATS[name].is_blocked for name in asked):
        raise InputError("--block-size", "only int4 weights have blocks", "Add --weights int4, or leave it out.")


def weight_formats(target: Target) -> tuple[str, ...]:
    """The integer ones. Expansion needs a runtime that folds it once, and then has int8 kernels."""
    expands = target.folds_constants and Form.DYNAMIC in target.forms
    return (*target.weights, *(entry.name for entry in EXPANDED if expands))


def _activations(target: Target) -> tuple[str, ...]:
    return ("auto", *(form.value for form in Form if form.is_integer and form in target.forms))


class Settings:
    def __init__(self, topology: Topology, options: Options) -> None:
        check_for_target(options)
        if options.integer_only and not topology.every_tensor:
            cause = "it needs the range of every tensor, and a statistics file holds only those around layers"
            raise InputError("--integer-only", cause, "Use `calib run`, with --save-plan to build it again later.")
        self.options, self.server = options, Server(options)
        self.target = self.server.target
        self.scheme = options.scheme or self.target.schemes[0]
        tensors = [name_of(value) for value in (*topology.hooks.values(), *topology.readers)]
        for name in options.ranges.keys() - tensors:
            raise InputError("--range", f"no tensor named {name!r} can be quantized", suggest(name, tensors))
        nodes = list(topology.model.graph.all_nodes())
        rules = rules_of(options)
        by_node: dict[ir.Node, LayerSettings] = {}
        inherited: dict[ir.Graph | None, tuple[Rule, ...]] = {}
        for node in nodes:
            # What is asked of an If or a Loop is asked of all that is inside it.
            outer = inherited.get(node.graph, ())
            by_node[node] = layer_settings(options, [one for one in rules if one in outer or matches(one.match, node)])
            inherited |= dict.fromkeys(subgraphs(node), by_node[node].rules)
        self.layers: dict[Layer, LayerSettings] = {layer: by_node[layer.node] for layer in topology.layers}
        layer_nodes = {layer.node for layer in topology.layers}
        self.excluded = frozenset(name_of(n) for n, found in by_node.items() if found.exclude and n not in layer_nodes)
        used = {rule for node, found in by_node.items() for rule in found.rules if node in layer_nodes or rule.exclude}
        names = [*(layer.name for layer in topology.layers), *dict.fromkeys(node.op_type for node in nodes)]
        self.notes = [
            f"{'The rule for' if rule in options.rules else '--exclude'} {rule.match!r} matches nothing. "
            + suggest(rule.match, names)
            for rule in rules
            if rule not in used
        ]

    def per_tensor(self, layer: Layer) -> bool:
        return self.layers[layer].per_tensor or (self.options.integer_only and layer.kind is Kind.TABLE)

    @property
    def float_type(self) -> str:
        return self.options.float_type or (FLOAT16.name if self.options.weights == FLOAT16.name else Plan.float_type)

    @property
    def optimize(self) -> str:
        """Whoever asks for a format or a target wants it used, even where this runtime's CPU kernels are slower."""
        options = self.options
        is_plain = self.scheme == self.target.schemes[0] and options.activations in ("auto", "static")
        return options.optimize or ("speed" if self.target.aims_at_speed and is_plain else "coverage")


def rules_of(options: Options) -> list[Rule]:
    return [*options.rules, *(Rule(pattern, exclude=True) for pattern in options.exclude)]


def layer_settings(options: Options, rules: list[Rule]) -> LayerSettings:
    """For a layer that these rules match."""
    keys = (item.name for item in fields(LayerSettings) if item.name not in ("exclude", "rules"))
    settings = LayerSettings(False, **{key: getattr(options, key) for key in keys})
    for rule in rules:
        given = {item.name: getattr(rule, item.name) for item in fields(rule) if item.name != "match"}
        settings = replace(settings, **{key: value for key, value in given.items() if value is not None})
    return replace(settings, rules=tuple(rules)) if rules else settings
