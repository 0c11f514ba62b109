"""The comparison of two model files."""

import hashlib
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from calib.compare.interface import match_interfaces
from calib.compare.layers.analysis import analyse_layers
from calib.compare.metric import measure_metric
from calib.compare.pair import ModelPair, SampleResult
from calib.compare.results import Comparison, ModelSummary, QuantizedPort
from calib.compare.runner import Runner
from calib.compare.timing import KernelRun, kernel_uses, profile_kernels, speedup, time_in_turns
from calib.data.dataset import Dataset, Sample
from calib.errors import InputError
from calib.files import sha256, total_size
from calib.graph.files import load_model, model_files
from calib.objective.labels import LabelTally
from calib.objective.options import CompareOptions
from calib.objective.outputs import OutputTally
from calib.objective.results import OutputComparison
from calib.progress import Progress, silent
from calib.runtime.cluster import map_job
from calib.runtime.machine import Machine
from calib.runtime.memory import release_memory
from calib.runtime.session import pack

_HUGE_BYTES = 3 * 2**29
"""Past this size only one model is in memory at a time."""
_TIMED_SAMPLES = 5


@dataclass
class _Totals:
    outputs: defaultdict[str, OutputTally] = field(default_factory=lambda: defaultdict(OutputTally))
    labels: LabelTally = field(default_factory=LabelTally)
    digest: "hashlib._Hash" = field(default_factory=hashlib.sha256)
    samples: int = 0

    def add(self, result: SampleResult) -> None:
        self.samples += 1
        self.digest.update(result.digest)
        for name, difference in result.differences.items():
            self.outputs[name].add(result.name, difference)
        if result.placing is not None:
            self.labels.add(result.name, result.placing)


def compare_models(
    float_model: Path,
    quantized: Path,
    samples: Dataset,
    options: CompareOptions,
    machine: Machine,
    progress: Progress = silent,
    *,
    shown_path: Path | None = None,
    timing_seconds: float = 0.3,
) -> Comparison:
    """Load both files as their user would, and measure. `shown_path` is the quantized model's name in messages."""
    progress("Timing both models", 0, None)
    release_memory(total_size([float_model]))
    ports, float_files, quantized_files = _read_graphs(float_model, quantized, shown_path or quantized)
    release_memory(total_size(float_files))
    huge = total_size(float_files) > _HUGE_BYTES
    reference = Runner(float_model, float_model, machine.provider, frugal=huge)
    candidate = Runner(quantized, shown_path or quantized, machine.provider, ports, frugal=huge)
    pair = ModelPair(reference, candidate, options)
    kernels, before, after = _time(pair, _timed_samples(samples), timing_seconds)

    totals = _Totals()
    for result in _results(pair, samples, machine, float_model, quantized):
        totals.add(result)
        progress("Comparing", totals.samples, len(samples))
    outputs = tuple(tally.result(name) for name, tally in totals.outputs.items())
    metric = measure_metric(options.metric, reference, candidate, samples, progress) if options.metric else None
    reference.close()
    candidate.close()
    release_memory(total_size(float_files))

    probed = _lost_first(samples, outputs)
    layers, note = analyse_layers(float_model, quantized, candidate, probed, kernels, options, machine, progress)
    warnings = [totals.labels.problem] if totals.labels.problem else []
    if huge:
        warnings.append("To save memory, the models were timed one after the other and without prepacked weights.")
    return Comparison(
        float_model=_summary(float_model, float_files, before),
        quantized_model=_summary(candidate.shown_path, quantized_files, after),
        speedup=speedup(before, after),
        samples=totals.samples,
        samples_sha256=totals.digest.hexdigest(),
        outputs=outputs,
        accuracy=totals.labels.result(),
        metric=metric,
        ports=ports,
        kernels=kernel_uses(kernels),
        layers=layers,
        layers_note=note,
        warnings=tuple(warnings),
    )


def _read_graphs(
    float_model: Path, quantized: Path, shown_path: Path
) -> tuple[tuple[QuantizedPort, ...], list[Path], list[Path]]:
    before, after = load_model(float_model), load_model(quantized)
    ports = match_interfaces(before.graph, after.graph, shown_path)
    return ports, model_files(float_model, before), model_files(quantized, after)


def _timed_samples(samples: Dataset) -> list[Sample]:
    timed = list(samples.spread(_TIMED_SAMPLES)) or [sample for sample in [next(iter(samples), None)] if sample]
    if not timed:
        raise InputError("--data", "there is no sample to compare the models on", "Give at least one readable sample.")
    return timed


def _time(pair: ModelPair, samples: list[Sample], seconds: float) -> tuple[list[KernelRun], list[float], list[float]]:
    reference, candidate = pair.reference, pair.candidate

    if reference.frugal:
        kernels = profile_kernels(candidate, samples[0])
        (after,) = time_in_turns([candidate], samples, seconds)
        candidate.close()
        reference(samples[0])
        (before,) = time_in_turns([reference], samples, seconds)
    else:
        reference(samples[0])
        kernels = profile_kernels(candidate, samples[0])
        before, after = time_in_turns([reference, candidate], samples, seconds)
    return kernels, before, after


def _results(
    pair: ModelPair, samples: Dataset, machine: Machine, float_model: Path, quantized: Path
) -> Iterable[SampleResult]:
    if machine.scheduler is None:
        return pair.in_turns(samples) if pair.reference.frugal else map_job(pair, samples, machine)
    pair.reference.close()
    pair.candidate.close()
    reference = replace(pair.reference, source=pack(load_model(float_model)))
    candidate = replace(pair.candidate, source=pack(load_model(quantized)))
    return map_job(ModelPair(reference, candidate, pair.options), samples, machine)


def _lost_first(samples: Dataset, outputs: Iterable[OutputComparison], count: int = 16) -> Dataset:
    """A few samples to trace the error on: any that were lost, then others, every prefix of them well spread."""
    lost = {sample.name for output in outputs for sample in output.worst_samples if sample.lost}
    chosen = [index for index, name in enumerate(samples.names) if name in lost][:2] if lost else []
    chosen += [int(step * 0.618034 % 1 * len(samples)) for step in range(4 * count)]
    return samples.subset(list(dict.fromkeys(chosen))[:count])


def _summary(path: Path, files: list[Path], times: list[float]) -> ModelSummary:
    return ModelSummary(str(path), sha256(files), total_size(files), statistics.median(times))
