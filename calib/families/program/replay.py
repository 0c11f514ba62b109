"""A graph's recorded calls, fed to its float and its quantized form. These give the gate its smooth figures."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from calib.compare.accuracy import measure_accuracy
from calib.compare.interface import match_interfaces
from calib.compare.layers.analysis import analyse_layers
from calib.compare.layers.draw import GatedSamples
from calib.compare.layers.forms import RecordedLayers
from calib.compare.opened import OpenedModels
from calib.compare.results import LayerComparison
from calib.compare.runner import Runner
from calib.compare.timing import KernelRun, profile_kernels
from calib.data.dataset import Sample
from calib.decoding.interface import has_cache
from calib.families.program.calls import calls_of, in_rows
from calib.families.program.findings import Findings, of_graph, qualified, without_foreign_limits
from calib.families.program.recording import Recording
from calib.families.program.request import LOGITS, graph_request, reference_for
from calib.graph.files import load_model
from calib.job import Job
from calib.objective.check import LEAST_SAMPLES, Check, Outcome, finding, uncomputable
from calib.record import LayerRecord, QuantizationRecord

# As many as for a single graph.
_TRACED_CALLS = 16


@dataclass(frozen=True)
class Replayed:
    findings: Findings
    is_smooth: bool
    is_decoder: bool
    opened: OpenedModels
    kernels: Sequence[KernelRun] = ()
    layers: Sequence[LayerComparison] = ()
    layers_note: str = ""
    load_seconds: tuple[float, float] | None = None


class _NextToken(Runner):
    """Of a prompt's logits, a program reads only the last."""

    def __call__(self, sample: Sample) -> dict[str, Any]:
        outputs = super().__call__(sample)
        if LOGITS in outputs and outputs[LOGITS].ndim == 3:
            outputs[LOGITS] = outputs[LOGITS][:, -1:]
        return outputs


def replay(
    graph: str,
    quantized: Path,
    recordings: Sequence[Recording],
    job: Job,
    *,
    at_start_up: bool,
    record: QuantizationRecord | None,
) -> Replayed:
    """`record` has the layers of all graphs, if calib quantized them."""
    path, options, machine = recordings[0].graphs.paths[graph], job.compare_options, job.machine
    calls = calls_of(recordings, graph, by_file=not at_start_up, title="start-up" * at_start_up)
    before, after = load_model(path), load_model(quantized)
    ports = match_interfaces(before.graph, after.graph, quantized)
    opened = OpenedModels.of(path, {path: before}, quantized, {quantized: after})
    # The user's limits on agreement and on labels are for the program's answers.
    thresholds = replace(job.thresholds, min_agreement=None, max_drop=None)
    request, is_decoder = graph_request(graph, before, recordings, thresholds, options), has_cache(before.graph)
    if request is None:
        return Replayed(Findings(), False, is_decoder, opened)
    if not calls:
        return Replayed(Findings((_unreplayed(graph, recordings),)), False, is_decoder, opened)
    kind = _NextToken if is_decoder else Runner
    reference = reference_for(kind(path, path, machine.provider), before)
    candidate = reference.matched(kind(quantized, quantized, machine.provider, ports), after)
    is_whole = len(calls) == len({call.digest for call in recordings[0].calls(graph)})
    prefix = qualified(graph, "")
    recorded = RecordedLayers(record and replace(record, layers=_own_layers(record, prefix)), [after.graph])
    del before, after
    if at_start_up and (rows := in_rows(calls, reference)):
        calls, is_whole = rows[0], is_whole and len(rows[0]) == rows[1]
        request = replace(request, options=replace(request.options, batches=True))
    kernels = profile_kernels(candidate, next(iter(calls)))
    layers = recorded.rows([kernels])

    def told(stage: str, done: int, total: int | None) -> None:
        job.progress(f"Replaying the calls of {graph}", done, total)

    found = measure_accuracy(request, reference, candidate, calls, machine, told, shares_ranges=True)
    objective, assessment = found.objective, found.assessment
    checks = without_foreign_limits(objective.checks(assessment), {*request.thresholds.limits, "kl"})
    checks = tuple(map(_as_exact, checks)) if at_start_up and is_whole else checks
    if found.batches and found.batches.failures:
        checks += (finding("batches", None, False, "; ".join(found.batches.failures)),)
    note = ""
    if options.layers not in (None, "off"):
        drawn = GatedSamples(calls, assessment.outputs, all(check.passed for check in checks))
        study = reference, candidate, calls.spread(_TRACED_CALLS), drawn, kernels, found.loss, options, machine, told
        layers, note = analyse_layers(path, quantized, *study, keeps_ranges=recorded.is_own)
    layers = tuple(
        replace(one, name=prefix + one.name, measured_with=one.measured_with and prefix + one.measured_with)
        for one in layers
    )
    reference.close()
    candidate.close()
    gated = {name for task in assessment.tasks for name in task.outputs}
    findings = Findings(checks, assessment.tasks, tuple(one for one in assessment.outputs if one.name in gated))
    is_smooth = any(task.is_smooth for task in objective.tasks)
    load_seconds, note = (reference.runner.load_seconds, candidate.load_seconds), note and f"{graph}: {note}"
    return Replayed(of_graph(findings, graph), is_smooth, is_decoder, opened, kernels, layers, note, load_seconds)


def _own_layers(record: QuantizationRecord, prefix: str) -> tuple[LayerRecord, ...]:
    return tuple(
        replace(one, name=one.name.removeprefix(prefix)) for one in record.layers if one.name.startswith(prefix)
    )


def ranked_together(layers: Collection[LayerComparison]) -> tuple[LayerComparison, ...]:
    """Each graph ranked its own. They are merged by how sensitive their graphs' outputs are."""
    ranked = sorted((one for one in layers if one.rank), key=lambda one: (one.harm_sqnr_db or math.inf, one.rank))
    ranks = {layer.name: rank for rank, layer in enumerate(ranked, 1)}
    return tuple(replace(layer, rank=ranks.get(layer.name)) for layer in layers)


def _unreplayed(graph: str, recordings: Sequence[Recording]) -> Check:
    if why := next((one.unrecorded[graph] for one in recordings if graph in one.unrecorded), None):
        return uncomputable("replay", graph, None, why)
    check = uncomputable("replay", graph, None, "the program did not run it on any of these files")
    return replace(check, samples_needed=LEAST_SAMPLES * sum(len(recording.files) for recording in recordings))


def _as_exact(check: Check) -> Check:
    """All that the program ever feeds the graph was replayed, so nothing is left to chance."""
    if check.outcome is not Outcome.UNDECIDED or check.measured is None:
        return check
    outcome = Outcome.FAILED if check.misses else Outcome.PASSED
    detail = check.detail.partition(" (95% interval")[0]
    return replace(check, outcome=outcome, detail=detail, caveat=None, samples_needed=None, bound=None)
