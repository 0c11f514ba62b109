"""Each layer's error, and the outputs' sensitivity to it."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path

import onnx_ir as ir

from calib.compare.interface import convert_ports
from calib.compare.layers.budget import DEPTHS, Depth, TracingBudget
from calib.compare.layers.draw import GatedSamples
from calib.compare.layers.forms import describe_layers
from calib.compare.layers.matching import Match, feeds_a_layer, match_layers
from calib.compare.layers.ranking import clear_share, rank_layers, with_partners, with_shares
from calib.compare.layers.tracing import Energies, Tracer, TraceStep
from calib.compare.reference import Reference
from calib.compare.results import LayerComparison
from calib.compare.runner import Runner
from calib.compare.timing import KernelRun
from calib.data.dataset import Dataset, Sample
from calib.data.signature import fed_inputs
from calib.data.source import counted
from calib.graph.edit import Editor
from calib.graph.files import load_model, weight_bytes
from calib.graph.walk import name_of
from calib.objective.expected import Expected
from calib.objective.intervals import decibels
from calib.objective.loss import Errors, Loss
from calib.objective.options import CompareOptions
from calib.prepare.needed_rows import keep_needed_rows, keeps_needed_rows
from calib.prepare.normalize import forget_inner_shapes, normalize
from calib.progress import Progress
from calib.runtime.machine import Machine
from calib.runtime.memory import LARGE_BYTES
from calib.runtime.session import RuntimeRefusal
from calib.runtime.stages import Values
from calib.runtime.workers import map_threads

# Float kernels differ by this much among themselves.
_NEGLIGIBLE_DB = 100.0
_STAGE, _EXCLUDING = "Tracing the error", "Trying layers in float"
# Four seconds of sound. Samples under this keep their order, which is well spread.
_SHORT_BYTES = 2**18


def analyse_layers(
    float_model: Path | ir.Model,
    quantized: Path | ir.Model,
    reference: Reference,
    candidate: Runner,
    samples: Dataset,
    gated: GatedSamples,
    kernels: Sequence[KernelRun],
    loss: Loss,
    options: CompareOptions,
    machine: Machine,
    progress: Progress,
    *,
    keeps_ranges: bool,
) -> tuple[tuple[LayerComparison, ...], str]:
    """The layers, and a sentence on what their errors were measured on or why they were not.

    Graphs are used up. Errors are traced on the first of `samples`, and layers are tried in float on some of `gated`.
    With `keeps_ranges`, leaving a layer in float changes no other's ranges. Another tool's would be chosen anew.
    """
    progress(_STAGE, 0, None)
    before, after = (load_model(one) if isinstance(one, Path) else one for one in (float_model, quantized))
    written_names = {name_of(node) for node in after.graph.all_nodes()}
    # This also gives each layer the name that `--exclude` knows it by.
    normalize(before)
    normalize(after)
    if keeps_needed_rows(after):
        # So that the layers' results have the same shapes in both.
        forget_inner_shapes(before)
        keep_needed_rows(Editor(before))
    before, after = reference.pinned(reference.runner.shown_path, before), reference.pinned(candidate.shown_path, after)
    matches = match_layers(before.graph, after.graph)
    rows = describe_layers(matches, kernels, written_names)
    if options.layers == "off":
        obstacle = "that was turned off"
    elif candidate.frugal:
        obstacle = "the two models are too large to hold together"
    elif not {*map(name_of, fed_inputs(after))} <= {*map(name_of, fed_inputs(before))}:
        obstacle = "the two models take different inputs"
    elif not any(match.probe for match in matches):
        obstacle = "no layer's result has the same name in both models" if matches else "the model has no layers"
    elif not list(islice(samples, 1)):
        obstacle = "the samples chosen for that were skipped"
    else:
        depth = DEPTHS[options.layers or "default"]
        matches = _thinned(matches, depth.probes)
        try:
            tracer = Tracer(before, after, matches, machine.provider)
            study = _Study(tracer, candidate, loss, machine, progress, keeps_ranges)
            gated = replace(gated, samples=reference.pinned_samples(gated.samples))
            samples = _short_first(samples) if gated.is_passed and weight_bytes(before) >= LARGE_BYTES else samples
            samples = reference.pinned_samples(samples)
            return study.run(matches, rows, samples, gated, depth)
        except RuntimeRefusal as error:
            obstacle = f"ONNX Runtime will not run the model in parts ({str(error)[:200]})"
    return tuple(rows), f"The layers' errors were not measured, because {obstacle}."


def _short_first(samples: Dataset) -> Dataset:
    """Tracing holds four runs at once, so its memory and its time grow quickly with a sample's length."""
    sizes = [sample.nbytes if (sample := samples.read(index)) else 0 for index in range(len(samples))]
    return samples.subset(sorted(range(len(samples)), key=lambda index: max(sizes[index], _SHORT_BYTES)))


def _thinned(matches: list[Match], most: int) -> list[Match]:
    probed = [index for index, match in enumerate(matches) if match.probe]
    kept = set(probed[:: -math.ceil(len(probed) / most)])
    return [match if index in kept else replace(match, probe=None) for index, match in enumerate(matches)]


@dataclass(frozen=True)
class _Trace:
    """What one sample showed, by probe."""

    energies: dict[int, Energies] = field(default_factory=dict)
    errors: dict[int, Errors] = field(default_factory=dict)
    """In the outputs, with that layer's error alone."""


@dataclass(frozen=True)
class _Study:
    tracer: Tracer
    candidate: Runner
    loss: Loss
    machine: Machine
    progress: Progress
    keeps_ranges: bool

    def run(
        self,
        matches: Sequence[Match],
        rows: Sequence[LayerComparison],
        samples: Dataset,
        gated: GatedSamples,
        depth: Depth,
    ) -> tuple[tuple[LayerComparison, ...], str]:
        places = [index for index, match in enumerate(matches) if match.probe]
        first = next(iter(samples))
        wanted, sizes = self.tracer.float_outputs(first.feed)
        budget = TracingBudget(depth, [matches[place].node for place in places], sizes)
        chosen = list(islice(samples, budget.samples))
        scouted = self._scout(first, wanted, budget, len(chosen))
        # Where the budget covers every layer, one that the first sample left alone is replayed too.
        suspects = range(len(places)) if budget.covers_all(len(chosen)) else set(scouted.errors)
        others = map_threads(partial(self._follow, suspects), chosen[1:], self.machine.threads)
        energies: defaultdict[int, Energies] = defaultdict(Energies)
        errors: defaultdict[int, list[Errors]] = defaultdict(list)
        for done, trace in enumerate(chain([scouted], others), 1):
            self.progress(_STAGE, done, len(chosen))
            for index, found in trace.energies.items():
                energies[index] += found
            for index, replayed in trace.errors.items():
                errors[index].append(replayed)
        own = {index: found.own_sqnr for index, found in energies.items()}
        erring = [index for index, sqnr in own.items() if sqnr < _NEGLIGIBLE_DB and index not in self.tracer.rescaled]
        output_db = {index: decibels(1, self.loss.worst(errors[index])) for index in erring if index in errors}
        measured = list(rows)
        for index, found in energies.items():
            measured[places[index]] = replace(
                rows[places[index]],
                own_sqnr_db=own[index],
                accumulated_sqnr_db=found.accumulated_sqnr,
                clipped_share=max((hit / total for hit, total in found.clipped.values() if total), default=None),
                harm_sqnr_db=output_db.get(index),
            )
        note = f"Layers were traced on {counted(len(chosen), 'sample')}."
        if len(output_db) < len(erring):
            note += f" Harm to the outputs was measured for {len(output_db)} of {len(erring)} layers,"
            note += " the noisiest first."
        alone = {places[index] for index in own.keys() - self.tracer.rescaled}
        ranked = rank_layers(with_partners(matches, measured, alone))
        worst = {
            index: matches[places[index]] for index in sorted(output_db, key=output_db.__getitem__)[: depth.excluded]
        }
        shares: dict[int, float] = {}
        if worst and (tried := gated.draw(budget.samples_for_shares(steers_advice=not gated.is_passed))):
            shares = self._shares(worst, tried)
            note += f" Of {counted(len(worst), 'layer')} tried in float, on {counted(len(tried), 'sample')},"
            note += f" {len(shares) or 'none'} gave a clear gain."
        return with_shares(ranked, {rows[places[index]].name: share for index, share in shares.items()}), note

    def _shares(self, worst: dict[int, Match], samples: Sequence[tuple[Sample, int]]) -> dict[int, float]:
        """Measured, since errors do not simply add: some cancel, and rounding that the next layer needs stays."""
        suspects = {i: self.keeps_ranges and bool(one.probe and feeds_a_layer(one.probe)) for i, one in worst.items()}
        real = partial(convert_ports, ports=self.candidate.ports, direction="output")

        def errors(sample: Sample) -> tuple[Errors, dict[int, Errors]]:
            expected = Expected(sample, self.tracer.float_outputs(sample.feed)[0])
            whole, mended = self.tracer.with_each_in_float(suspects, sample.feed, self.candidate.feed(sample), real)
            return self.loss.errors(expected, whole), {i: self.loss.errors(expected, got) for i, got in mended.items()}

        found = []
        for one in map_threads(errors, [sample for sample, _ in samples], self.machine.threads):
            found.append(one)
            self.progress(_EXCLUDING, len(found), len(samples))
        before, weights = [whole for whole, _ in found], [weight for _, weight in samples]
        after = {index: [each.get(index, whole) for whole, each in found] for index in suspects}
        return {index: share for index in after if (share := clear_share(self.loss, before, after[index], weights))}

    def _scout(self, sample: Sample, wanted: Values, budget: TracingBudget, samples: int, retries: int = 3) -> _Trace:
        """Trace the first sample, on which the layers worth running on to the outputs are picked."""
        trace, held = _Trace(), dict[int, TraceStep]()
        for step in self.tracer.steps(sample.feed, self.candidate.feed(sample)):
            trace.energies[step.index] = step.energies
            if step.resume and step.energies.own_sqnr < _NEGLIGIBLE_DB:
                held[step.index] = step
                own = {index: (other.energies.own_sqnr, other.held_bytes) for index, other in held.items()}
                held = {index: held[index] for index in budget.suspects(own, samples)}
        if retries and self.tracer.find_rescaled(trace.energies):
            held.clear()
            return self._scout(sample, wanted, budget, samples, retries - 1)
        replays = map_threads(partial(self._replay, Expected(sample, wanted)), held.values(), self.machine.threads)
        trace.errors.update(zip(held, replays, strict=True))
        return trace

    def _follow(self, suspects: Collection[int], sample: Sample) -> _Trace:
        trace, wanted = _Trace(), self.tracer.float_outputs(sample.feed)[0]
        for step in self.tracer.steps(sample.feed, self.candidate.feed(sample)):
            trace.energies[step.index] = step.energies
            if step.resume and step.index in suspects:
                trace.errors[step.index] = self._replay(Expected(sample, wanted), step)
        return trace

    def _replay(self, expected: Expected, step: TraceStep) -> Errors:
        assert step.resume is not None
        return self.loss.errors(expected, step.resume())
