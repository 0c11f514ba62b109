"""The comparison of two model files."""

import statistics
from collections.abc import Iterable
from pathlib import Path

from calib.compare.accuracy import measure_accuracy, spread_order
from calib.compare.branches import has_branches, unreached_branches
from calib.compare.interface import match_interfaces
from calib.compare.layers.analysis import analyse_layers
from calib.compare.layers.draw import GatedSamples
from calib.compare.layers.matching import RANGE_FINDERS
from calib.compare.reference import Reference
from calib.compare.results import Comparison, ModelSummary
from calib.compare.runner import Runner, is_huge
from calib.compare.serving import in_batch, on_threads, predict, serving_notes, timed_threads
from calib.compare.shipping import Shipping
from calib.compare.timing import BusyWatch, KernelRun, kernel_uses, profile_kernels, speedup, time_in_turns
from calib.compare.weights import count_weights
from calib.data.dataset import Dataset, Sample
from calib.errors import InputError
from calib.files import sha256, total_size
from calib.graph.files import load_model, model_files
from calib.graph.held import held_bytes
from calib.objective.check import Check
from calib.objective.resolve import Request
from calib.objective.results import OutputComparison
from calib.progress import Progress, silent
from calib.runtime.machine import CPU_PROVIDER, Machine
from calib.runtime.providers import resolve_provider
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
    ports, weights = match_interfaces(before.graph, after.graph, shown_path), count_weights(before, after)
    float_files, quantized_files = model_files(float_model, before), model_files(quantized, after)
    huge, is_branching = is_huge(float_files), has_branches(before)
    shares_ranges = any("Dynamic" in node.op_type or node.op_type in RANGE_FINDERS for node in after.graph.all_nodes())
    # The files are timed as they are. For accuracy, the noise of any random op is pinned.
    timed = [
        Runner(float_model, float_model, machine.provider, frugal=huge),
        Runner(quantized, shown_path, machine.provider, ports, frugal=huge),
    ]
    reference = Reference.of(timed[0], before, may_force_durations=True)
    candidate = reference.matched(timed[1], after)
    shipping = Shipping(after, candidate)
    memory = held_bytes(before), held_bytes(after)
    del before, after
    serving = request.options
    calls = [in_batch(sample, reference.batched_inputs, serving.serve_batch) for sample in _timed_samples(samples)]
    profile = predict(serving, *([(runner, calls[0], 1.0)] for runner in timed))
    with on_threads(timed, serving):
        kernels, float_times, quantized_times, was_busy = _time(timed[0], timed[1], calls, timing_seconds)
    # The ratio of turns taken side by side is steadier than either median, so the second latency follows from it.
    float_ms, times_faster = statistics.median(float_times), speedup(float_times, quantized_times)

    found = measure_accuracy(
        request, reference, shipping.runner, samples, machine, progress, shares_ranges=shares_ranges
    )
    runtime_checks, warnings = shipping.finish(reference.runner, samples)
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
    comparison = Comparison(
        float_model=summary_of(float_model, float_files, float_ms, memory[0], 1000 * timed[0].load_seconds),
        quantized_model=summary_of(
            shown_path, quantized_files, float_ms / times_faster, memory[1], 1000 * timed[1].load_seconds
        ),
        speedup=times_faster,
        samples=found.samples,
        samples_sha256=found.samples_sha256,
        outputs=assessment.outputs,
        accuracy=assessment.accuracy,
        metric=assessment.metric,
        ports=ports,
        kernels=kernel_uses(kernels),
        layers=layers,
        layers_note=note,
        warnings=(*warnings, *serving_notes(serving)),
        tasks=assessment.tasks,
        oldest_runtime=shipping.oldest_runtime,
        weights=weights,
        batches=found.batches,
        # On an accelerator, the processor waits anyway.
        machine_was_busy=was_busy and resolve_provider(machine.provider) == CPU_PROVIDER,
        timed_threads=timed_threads(serving),
        timed_batch=serving.serve_batch,
        profile=profile,
    )
    return comparison, (*checks, *runtime_checks)


def _timed_samples(samples: Dataset) -> list[Sample]:
    timed = list(samples.spread(_TIMED_SAMPLES)) or [sample for sample in [next(iter(samples), None)] if sample]
    if not timed:
        raise InputError("--data", "there is no sample to compare the models on", "Give at least one readable sample.")
    return timed


def _time(
    reference: Runner, candidate: Runner, samples: list[Sample], seconds: float
) -> tuple[list[KernelRun], list[float], list[float], bool]:
    if reference.frugal:
        kernels = profile_kernels(candidate, samples[0])
        (after,) = time_in_turns([candidate], samples, seconds)
        candidate.close()
        reference(samples[0])
        watch = BusyWatch()
        (before,) = time_in_turns([reference], samples, seconds)
    else:
        reference(samples[0])
        kernels = profile_kernels(candidate, samples[0])
        watch = BusyWatch()
        before, after = time_in_turns([reference, candidate], samples, seconds)
    return kernels, before, after, watch.was_busy()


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


def summary_of(
    path: Path, files: list[Path], latency_ms: float, memory: int | None = None, load_ms: float | None = None
) -> ModelSummary:
    return ModelSummary(str(path), sha256(files), total_size(files), latency_ms, None, memory, load_ms)
