"""The comparison of two model files."""

from collections.abc import Iterable
from pathlib import Path

from calib.compare.accuracy import measure_accuracy, spread_order, timed_samples
from calib.compare.branches import has_branches, unreached_branches
from calib.compare.interface import match_interfaces
from calib.compare.layers.analysis import analyse_layers
from calib.compare.layers.draw import GatedSamples
from calib.compare.opened import OpenedModels
from calib.compare.reference import Reference
from calib.compare.results import Comparison
from calib.compare.runner import Runner, is_huge
from calib.compare.serving import in_batch, predict, time_models
from calib.compare.shipping import Shipping
from calib.compare.timing import GraphCall, profile_kernels
from calib.data.dataset import Dataset
from calib.errors import InputError
from calib.graph.files import load_model
from calib.objective.check import Check
from calib.objective.resolve import Request
from calib.objective.results import OutputComparison
from calib.progress import Progress, silent
from calib.runtime.machine import Machine
from calib.runtime.session import RuntimeRefusal

_TIMED_SAMPLES = 5


def compare_models(
    float_model: Path,
    quantized: Path,
    samples: Dataset,
    request: Request,
    machine: Machine,
    progress: Progress = silent,
    *,
    shown_path: Path | None = None,
    timing_seconds: float = 0.3,
    is_own: bool = False,
) -> tuple[Comparison, tuple[Check, ...]]:
    """Load both files as their user would, and measure. The checks are the objective's and the runtime's.

    `shown_path` is the quantized model's name in messages. `is_own` says that calib made it.
    """
    progress("Timing both models", 0, None)
    shown_path = shown_path or quantized
    before, after = load_model(float_model), load_model(quantized)
    ports, is_branching = match_interfaces(before.graph, after.graph, shown_path), has_branches(before)
    opened = OpenedModels.of(float_model, {float_model: before}, shown_path, {quantized: after})
    huge = is_huge(opened.before.files)
    # The files are timed as they are. For accuracy, the noise of any random op is pinned.
    timed = [
        Runner(float_model, float_model, machine.provider, frugal=huge),
        Runner(quantized, shown_path, machine.provider, ports, frugal=huge),
    ]
    reference = Reference.of(timed[0], before)
    candidate = reference.matched(timed[1], after)
    shipping = Shipping(after, candidate)
    del before, after
    serving = request.options
    fed = [
        in_batch(one, reference.batched_inputs, serving.serve_batch) for one in timed_samples(samples, _TIMED_SAMPLES)
    ]
    float_calls, calls = ([[GraphCall(runner, sample)] for sample in fed] for runner in timed)
    profile = predict(serving, float_calls[0], calls[0])
    if not huge:
        timed[0](fed[0])  # a sample that suits neither model is the float one's to refuse
    kernels = profile_kernels(timed[1], fed[0])
    latency = time_models(float_calls, calls, serving, timing_seconds)

    found = measure_accuracy(
        request, reference, shipping.runner, samples, machine, progress, shares_ranges=opened.shares_ranges
    )
    runtime_checks, warnings = shipping.finish(reference.runner, reference.pinned_samples(samples))
    reference.close()
    for runner in (*timed, candidate, shipping.runner):
        runner.close()

    assessment = found.assessment
    checks = found.objective.checks(assessment)
    if samples.labelled and all(check.kind not in ("top-1 drop", "score drop") for check in checks):
        warnings.append("The labels were not used, since no output has a task that they could be for. See --task.")
    if is_branching:
        warnings += _branch_warnings(float_model, reference, samples, machine)
    if huge:
        warnings.append("To save memory, the models were timed one after the other and without prepacked weights.")
    probed = _lost_first(samples, assessment.outputs)
    gated = GatedSamples(samples, assessment.outputs, all(check.passed for check in checks))
    study = reference, candidate, probed, gated, kernels, found.loss, request.options, machine, progress
    layers, note = analyse_layers(float_model, quantized, *study, keeps_ranges=is_own)
    others = {"layers": layers, "layers_note": note, "ports": ports, "profile": profile}
    return opened.comparison(latency, found, kernels, serving, warnings, **others), (*checks, *runtime_checks)


def _branch_warnings(path: Path, reference: Reference, samples: Dataset, machine: Machine) -> list[str]:
    try:
        spread = samples.subset(spread_order(len(samples)))
        return unreached_branches(path, reference.pinned(path, load_model(path)), spread, machine.provider)
    except (RuntimeRefusal, InputError) as error:
        return [f"It is not known whether the samples reach every branch of the model ({str(error)[:200]})."]


def _lost_first(samples: Dataset, outputs: Iterable[OutputComparison], count: int = 16) -> Dataset:
    """A few samples to trace the error on: any that were lost, then others, every prefix of them well spread."""
    lost = {sample.name for output in outputs for sample in output.worst_samples if sample.lost}
    chosen = [index for index, name in enumerate(samples.names) if name in lost][:2] if lost else []
    return samples.subset(list(dict.fromkeys([*chosen, *spread_order(len(samples))[:count]]))[:count])
