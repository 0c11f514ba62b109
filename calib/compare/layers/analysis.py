"""Each layer's error and its harm to the outputs, within a fixed amount of work."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common

from calib.compare.difference import Difference, find_difference
from calib.compare.intervals import decibels
from calib.compare.layers.forms import describe_layers
from calib.compare.layers.matching import Match, match_layers
from calib.compare.layers.tracing import Energies, Tracer
from calib.compare.options import CompareOptions
from calib.compare.outputs import OutputTally
from calib.compare.results import EXACT_DB, LayerComparison
from calib.compare.runner import Runner
from calib.compare.timing import KernelRun
from calib.data.dataset import Dataset, Sample
from calib.graph.files import load_model
from calib.graph.walk import input_of, stored, subgraphs
from calib.progress import Progress
from calib.runtime.machine import Machine
from calib.runtime.session import RuntimeRefusal
from calib.runtime.workers import map_threads


@dataclass(frozen=True)
class _Budget:
    """Work is counted, never timed, so that a run can be repeated."""

    samples: int
    probes: int
    passes: float
    """In runs of the float model."""
    products: float
    """In multiplications. A small model gets this much if it is more."""


_BUDGETS = {
    "quick": _Budget(samples=1, probes=64, passes=9, products=0),
    "default": _Budget(samples=8, probes=256, passes=14, products=1e10),
    "thorough": _Budget(samples=16, probes=1024, passes=48, products=2e11),
}
_TRACING_PASSES = 7
# What a stage and a value cost beside the arithmetic, in multiplications.
_STAGE_COST, _VALUE_COST = 2e6, 100
_NEGLIGIBLE_DB = 100.0
_STAGE = "Tracing the error"


def analyse_layers(
    float_model: Path,
    quantized: Path,
    candidate: Runner,
    samples: Dataset,
    kernels: Sequence[KernelRun],
    options: CompareOptions,
    machine: Machine,
    progress: Progress,
) -> tuple[tuple[LayerComparison, ...], str]:
    """The layers, and a sentence on what their errors were measured on or why they were not."""
    progress(_STAGE, 0, None)
    before, after = _load_plain(float_model), _load_plain(quantized)
    matches = match_layers(before.graph, after.graph)
    rows = describe_layers(matches, kernels)
    if options.layers == "off":
        obstacle = "that was turned off"
    elif candidate.frugal:
        obstacle = "the two models are too large to hold together"
    elif not any(match.probe for match in matches):
        obstacle = "no layer's result has the same name in both models" if matches else "the model has no layers"
    else:
        matches = _thinned(matches, _BUDGETS[options.layers or "default"].probes)
        try:
            tracer = Tracer(before, after, matches, machine.provider)
            return _measure(tracer, matches, rows, samples, candidate, options, machine, progress)
        except RuntimeRefusal as error:
            obstacle = f"ONNX Runtime will not run the model in parts ({str(error)[:200]})"
    return tuple(rows), f"The layers' errors were not measured, because {obstacle}."


def _load_plain(path: Path) -> ir.Model:
    model = load_model(path)
    if model.functions:
        common.InlinePass()(model)
    common.RemoveInitializersFromInputsPass()(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    model.graph.sort()
    return model


def _thinned(matches: list[Match], most: int) -> list[Match]:
    probed = [index for index, match in enumerate(matches) if match.probe]
    kept = set(probed[:: -math.ceil(len(probed) / most)])
    return [match if index in kept else replace(match, probe=None) for index, match in enumerate(matches)]


def _measure(
    tracer: Tracer,
    matches: list[Match],
    rows: list[LayerComparison],
    samples: Dataset,
    candidate: Runner,
    options: CompareOptions,
    machine: Machine,
    progress: Progress,
) -> tuple[tuple[LayerComparison, ...], str]:
    places = [index for index, match in enumerate(matches) if match.probe]
    first = next(iter(samples), None)
    if first is None:
        return tuple(rows), "The layers' errors were not measured, because the samples chosen for it were skipped."
    costs, passes = _costs([matches[place].node for place in places], tracer.float_outputs(first.feed)[1], options)
    count = max(
        1, min(_BUDGETS[options.layers or "default"].samples, int(passes / (_TRACING_PASSES + min(sum(costs), 10))))
    )
    chosen = list(islice(samples, count))

    def trace(sample: Sample) -> dict[int, Energies]:
        return {step.index: step.energies for step in tracer.steps(sample.feed, candidate.feed(sample))}

    totals: defaultdict[int, Energies] = defaultdict(Energies)
    for done, energies in enumerate(map_threads(trace, chosen, machine.threads), 1):
        progress(_STAGE, done, 2 * len(chosen))
        for index, found in energies.items():
            totals[index] += found
    own = {index: decibels(found.signal, found.own_error) for index, found in totals.items() if found.size}
    suspects = _suspects(own, costs, passes / len(chosen) - _TRACING_PASSES)

    def spoil(sample: Sample) -> dict[int, dict[str, Difference]]:
        wanted, found = tracer.float_outputs(sample.feed)[0], {}
        for step in tracer.steps(sample.feed, candidate.feed(sample), free=False):
            if step.index in suspects and step.resume:
                got = step.resume()
                found[step.index] = {name: find_difference(wanted[name], got[name], options) for name in wanted}
        return found

    harm: defaultdict[int, defaultdict[str, OutputTally]] = defaultdict(lambda: defaultdict(OutputTally))
    for done, spoiled in enumerate(map_threads(spoil, chosen if suspects else [], machine.threads), len(chosen) + 1):
        progress(_STAGE, done, 2 * len(chosen))
        for index, differences in spoiled.items():
            for name, difference in differences.items():
                harm[index][name].add("", difference)
    harms = {index: _harm(tallies) for index, tallies in harm.items()}
    ranks = {index: rank for rank, index in enumerate(sorted(harms, key=lambda i: (harms[i], own[i])), 1)}
    for index in own:
        found = totals[index]
        rows[places[index]] = replace(
            rows[places[index]],
            own_sqnr_db=own[index],
            accumulated_sqnr_db=decibels(found.signal, found.accumulated_error),
            clipped_share=max((at_end / total for at_end, total in found.saturated.values() if total), default=None),
            harm_sqnr_db=harms.get(index),
            rank=ranks.get(index),
        )
    _name_partners(matches, rows)
    note = f"Measured on {len(chosen)} sample{'s' * (len(chosen) > 1)}."
    if len(harms) < sum(sqnr < _NEGLIGIBLE_DB for sqnr in own.values()):
        note += f" Harm was measured for the {len(harms)} of {len(own)} layers with the largest own error."
    return tuple(rows), note


def _costs(nodes: Sequence[ir.Node], sizes: Sequence[int], options: CompareOptions) -> tuple[list[float], float]:
    """The cost of running on from each probe, and the budget, both in runs of the float model."""
    work = [_STAGE_COST + size * (_VALUE_COST + _depth(node)) for node, size in zip(nodes, sizes, strict=True)]
    total, budget = sum(work), _BUDGETS[options.layers or "default"]
    return [1 - done / total for done in accumulate(work)], max(budget.passes, budget.products / total)


def _depth(node: ir.Node) -> int:
    """Roughly how many products go into each of a layer's values."""
    weight = stored(input_of(node, 1))
    if weight is None or not weight.size or not len(weight.shape):
        return 0
    shape = weight.shape.numpy()
    return weight.size // shape[-1 if node.op_type == "MatMul" else 0]


def _suspects(own: dict[int, float], costs: Sequence[float], passes: float) -> set[int]:
    """The layers with the largest own error, as many as the budget pays for, and those that cost nothing."""
    order = sorted((index for index in own if own[index] < _NEGLIGIBLE_DB), key=own.__getitem__)
    spent = accumulate(costs[index] for index in order)
    return {index for index, total in zip(order, spent, strict=True) if total <= passes or costs[index] < 0.01}


def _harm(tallies: dict[str, OutputTally]) -> float:
    """The worst SQNR of any output or lost slice."""
    scores = [EXACT_DB]
    for name, tally in tallies.items():
        output = tally.result(name)
        scores += [part.sqnr_db for part in output.slices if part.lost]
        scores += [0.0] * bool(output.faults)
        if output.sqnr_db is not None and not (output.discrete and len(tallies) > 1):
            scores.append(output.sqnr_db)
    return min(scores)


def _name_partners(matches: Sequence[Match], rows: list[LayerComparison]) -> None:
    """Point each layer that has no figures at the next one that has, which its error flows into."""
    partners = {match.node: row.name for match, row in zip(matches, rows, strict=True) if row.own_sqnr_db is not None}
    graph = next(match.node.graph for match in matches if match.probe)
    assert graph is not None
    for node in reversed(graph):
        later = (partners.get(reader) for value in node.outputs for reader in value.consumers())
        if partner := partners.get(node) or next(filter(None, later), None):
            partners[node] = partner
            partners |= {inner: partner for body in subgraphs(node) for inner in body.all_nodes()}
    for index, match in enumerate(matches):
        if rows[index].own_sqnr_db is None:
            rows[index] = replace(rows[index], measured_with=partners.get(match.node))
