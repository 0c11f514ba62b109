"""Quantizing all of a program's graphs, and asking more of those whose errors its answers turn out to feel."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from calib.errors import InputError
from calib.families.program.calls import start_up_graphs
from calib.families.program.gate import ProgramGate
from calib.families.program.prices import Share, shares
from calib.families.program.quantizer import GraphQuantizer, QuantizedGraph
from calib.families.program.recording import Recorder
from calib.files import total_size
from calib.graph.files import model_files, save_model
from calib.plan.model import Form

logger = logging.getLogger(__name__)
# Each round asks for a third of the error's amplitude. After two, little is left that 8 bits can give.
_STEP_DB, _ROUNDS = 10.0, 2
# About what 8-bit weights alone allow.
_STORED_DB = 35.0


@dataclass
class Found:
    graphs: dict[str, QuantizedGraph] = field(default_factory=dict)
    kept: dict[str, InputError] = field(default_factory=dict)
    """Why each of the others that ran stays as it is."""
    notes: list[str] = field(default_factory=list)


class ProgramSearch:
    def __init__(self, quantizer: GraphQuantizer, recorder: Recorder, gate: ProgramGate) -> None:
        self._quantizer, self._recorder, self._gate = quantizer, recorder, gate
        self._recording, self._files = quantizer.recording, dict[int, tuple[QuantizedGraph, Path]]()

    def follow(self, plans: Mapping[str, Path], shown_path: Path) -> Found:
        found = Found()
        for graph, plan in plans.items():
            try:
                if graph not in self._recording.called:
                    raise InputError(graph, "the program did not run such a graph", "Make the plan again.")
                found.graphs[graph] = self._quantizer.follow(graph, plan)
            except InputError as error:
                raise InputError(shown_path, f"for {graph}, {error.cause}", error.fix) from error
        for graph in (graph for graph in self._recording.called if graph not in plans):
            found.kept[graph] = InputError(graph, "the plan does not name it", "")
        return found

    def run(self) -> Found:
        quantizer, found = self._quantizer, Found()
        quantizer.check_patterns()
        each_time = self._recorder.program.starts_for_each_file
        prices = shares(self._recording, () if each_time else start_up_graphs([self._gate.first, self._recording]))
        for graph, share in prices.items():
            logger.info("%s has %.0f%% of the time and %.0f%% of the bytes", graph, 100 * share.time, 100 * share.size)
            try:
                found.graphs[graph] = quantizer.quantize(graph, share, self._room(graph, prices, found))
            except InputError as error:
                found.kept[graph] = error
        if not found.graphs:
            raise next(iter(found.kept.values()))
        is_free = quantizer.options.aim is None and quantizer.thresholds.max_size is None
        if is_free and self._recording is not self._gate.first and any(map(_next_aim, found.graphs.values())):
            self._refine(found, prices)
        return found

    def _room(self, graph: str, prices: Mapping[str, Share], found: Found) -> int | None:
        """A graph's part of the bytes that --max-size still allows."""
        if (most := self._quantizer.thresholds.max_size) is None:
            return None
        done = [*self._written(found.graphs).values(), *(self._recording.graphs.paths[name] for name in found.kept)]
        left = sum(share.size for name, share in prices.items() if name not in {*found.graphs, *found.kept})
        free = most - total_size(file for path in done for file in model_files(path))
        return max(int(free * prices[graph].size / left), 0)

    def _refine(self, found: Found, prices: Mapping[str, Share]) -> None:
        """A graph's own outputs do not show what the program makes of their errors, or how these build up."""
        if not self._misses(found.graphs):
            return
        alone = [name for name, one in found.graphs.items() if len(found.graphs) == 1 or self._misses({name: one})]
        graphs = dict(found.graphs)
        for _ in range(_ROUNDS):
            aims = {name: aim for name in alone or graphs if (aim := _next_aim(graphs[name]))}
            closer = {name: self._closer(name, aim, prices[name]) for name, aim in aims.items()}
            better = {name: one for name, one in closer.items() if one and (one.fidelity or 0) > aims[name] - _STEP_DB}
            if not better:
                break
            graphs |= better
            if not self._misses(graphs):
                changed = [name for name in graphs if graphs[name] is not found.graphs[name]]
                found.graphs = graphs
                found.notes.append(f"The program's answers needed a more accurate plan for {', '.join(changed)}.")
                return
        if alone:
            found.notes.append(f"On calibration files, the answers miss a limit with only {alone[0]} quantized.")

    def _closer(self, graph: str, aim: float, share: Share) -> QuantizedGraph | None:
        try:
            aiming = replace(self._quantizer, options=replace(self._quantizer.options, aim=aim))
            return aiming.quantize(graph, share, None)
        except InputError:
            return None

    def _misses(self, graphs: Mapping[str, QuantizedGraph]) -> Collection[str]:
        missed = self._gate.rehearse(self._recording, self._written(graphs), decodes=self._quantizer.decodes)
        logger.info("With %s quantized, the answers miss: %s", ", ".join(graphs), ", ".join(missed) or "nothing")
        return missed

    def _written(self, graphs: Mapping[str, QuantizedGraph]) -> dict[str, Path]:
        for graph in (graph for graph in graphs.values() if id(graph) not in self._files):
            self._files[id(graph)] = graph, self._recorder.workplace.new_folder() / "trial.onnx"
            save_model(graph.model, self._files[id(graph)][1], external=False)
        return {name: self._files[id(graph)][1] for name, graph in graphs.items()}


def _next_aim(graph: QuantizedGraph) -> float | None:
    """None if there is no more to ask, short of the float graph."""
    has_integers = any(Form(layer.form).is_integer for layer in graph.record.layers)
    if graph.fidelity is None or (graph.fidelity > _STORED_DB and not has_integers):
        return None
    return graph.fidelity + _STEP_DB
