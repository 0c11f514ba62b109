"""What `run` and `compare` share: from two model files and samples to a report with a verdict."""

import platform
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import onnx_ir as ir
import onnxruntime as ort

from calib.compare.models import compare_models
from calib.compare.reference import Reference
from calib.compare.results import Comparison, ProfileUse
from calib.compare.runner import Runner
from calib.compare.serving import check_takes_batch, in_batch
from calib.data.dataset import Dataset, Objects
from calib.errors import InputError, flag_of, import_extra
from calib.gate.baseline import read_baseline
from calib.gate.verdict import run_gate
from calib.graph.walk import name_of
from calib.objective.check import Check
from calib.objective.metric import Metric
from calib.objective.options import CompareOptions
from calib.objective.resolve import Request, check_limit_names
from calib.objective.thresholds import Thresholds
from calib.profile.file import load_profile
from calib.progress import Progress, silent
from calib.record import QuantizationRecord
from calib.report.advice import with_advice
from calib.report.report import Report
from calib.rewrite.authorship import is_own
from calib.runtime.machine import CPU_PROVIDER, Machine
from calib.runtime.session import resolve_provider

# A figure that is only shown may be rough. One that decides the verdict is timed for longer.
_TIMING_SECONDS, _GATED_TIMING_SECONDS = 0.25, 2.0


def preflight(
    path: Path, float_graph: ir.Model, samples: Dataset, thresholds: Thresholds, options: CompareOptions
) -> Request:
    """Refuse, before any long work, a gate that could not be applied."""
    request = Request.of(
        path, float_graph, thresholds, options, samples.streams.state_outputs if samples.streams else ()
    )
    outputs = {name_of(value): value for value in float_graph.graph.outputs}
    if thresholds.max_perplexity_rise is not None:
        fix = "Give the model's folder, with its tokenizer, or gate with --max-kl."
        raise InputError("--max-perplexity-rise", "perplexity is measured only for a language model's folder", fix)
    axis, shapes = options.argmax_axis, [value.shape for value in outputs.values()]
    if axis != -1 and all(shape is not None and not -len(shape) <= axis < len(shape) for shape in shapes):
        shown = ", ".join(f"{name} is {value.shape}" for name, value in outputs.items())
        raise InputError("--argmax-axis", f"no output has an axis {axis} ({shown})", "Give the axis of the classes.")
    check_gate(samples, thresholds, options)
    if options.serve_batch > 1:
        reference = Reference.of(Runner(path, path, CPU_PROVIDER, frugal=True), float_graph)
        for sample in samples.spread(1):
            reference.runner(sample)
            check_takes_batch(reference.runner, in_batch(sample, reference.batched_inputs, options.serve_batch))
    return request


def check_gate(samples: Dataset, thresholds: Thresholds, options: CompareOptions) -> None:
    """The part of `preflight` that holds for any kind of model."""
    check_limit_names(thresholds)
    if thresholds.max_drop is not None and not samples.labelled:
        fix = "Give them with --labels, a label column or class folders, or gate with --min-agreement."
        raise InputError("--max-drop", "the samples to measure on have no labels", fix)
    if samples.labelled and any(isinstance(sample.label, Objects) for sample in samples.spread(1)):
        import_extra("pycocotools", "detection")
    if options.metric:
        Metric(options.metric)
    for limit in ("metric_bound", "max_metric_loss"):
        if getattr(thresholds, limit) is not None and not options.metric:
            raise InputError(flag_of(limit), "there is no metric to apply it to", "Add --metric FILE.py:FUNCTION.")
    load_profile(options.profile)
    if thresholds.baseline:
        read_baseline(Path(thresholds.baseline))


def verify(
    float_model: Path,
    quantized: Path,
    samples: Dataset,
    request: Request,
    *,
    machine: Machine,
    progress: Progress = silent,
    record: QuantizationRecord | None = None,
    measured_on: str,
    settings: Mapping[str, object],
    warnings: Sequence[str] = (),
    shown_path: Path | None = None,
) -> Report:
    """Measure the written file, and judge it. `shown_path` is its final name, if it is still staged."""
    thresholds, options = request.thresholds, request.options
    seconds = _TIMING_SECONDS if thresholds.min_speedup is None else _GATED_TIMING_SECONDS
    job = float_model, quantized, samples, request, machine, progress
    comparison, accuracy = compare_models(
        *job, shown_path=shown_path, timing_seconds=seconds, is_own=record is not None or is_own(quantized)
    )
    return judged(
        comparison,
        accuracy,
        thresholds,
        options,
        machine=machine,
        record=record,
        measured_on=measured_on,
        settings=settings,
        warnings=[*warnings, *samples.warnings],
    )


def judged(
    comparison: Comparison,
    accuracy: Sequence[Check],
    thresholds: Thresholds,
    options: CompareOptions,
    *,
    machine: Machine,
    record: QuantizationRecord | None,
    measured_on: str,
    settings: Mapping[str, object],
    warnings: Sequence[str],
) -> Report:
    """The report on what was measured. `accuracy` are the objective's checks."""
    baseline = read_baseline(Path(thresholds.baseline)) if thresholds.baseline else None
    if record:
        comparison, record = _with_profile(_with_reasons(comparison, record), record)
    checks = run_gate(comparison, accuracy, thresholds, baseline)
    if record and all(check.passed for check in checks):
        record = replace(record, failure=None)
    remarks = [*warnings, *comparison.warnings]
    if measured_on == "calibration":
        remarks.insert(0, "This was measured on calibration data, so the model may do worse on other data.")
    if baseline and baseline.samples_sha256 != comparison.samples_sha256:
        remarks.append("The baseline was measured on other samples, so a difference may come from the data.")
    report = Report(
        checks=checks,
        next_steps=(),
        warnings=tuple(dict.fromkeys(remarks)),
        measured_on=measured_on,
        comparison=comparison,
        quantization=record,
        thresholds=thresholds,
        options=options,
        settings=settings,
        environment=environment(machine),
    )
    return with_advice(report)


def _with_reasons(comparison: Comparison, record: QuantizationRecord) -> Comparison:
    """The graph shows a layer's form, but only the quantizer knows why."""
    decided = {layer.name: layer for layer in record.layers}
    layers = [
        replace(layer, form=known.form, reason=known.reason) if (known := decided.get(layer.name)) else layer
        for layer in comparison.layers
    ]
    weights = comparison.weights
    if weights:
        held = (
            replace(one, reason=known.reason) if (known := decided.get(one.node)) else one for one in weights.in_float
        )
        weights = replace(weights, in_float=tuple(held))
    return replace(comparison, layers=tuple(layers), weights=weights)


def _with_profile(comparison: Comparison, record: QuantizationRecord) -> tuple[Comparison, QuantizationRecord]:
    """The search prices layers. Where all kernels of both files were priced, its predictions are brought in line."""
    if comparison.profile is None:
        used = load_profile(record.profile) if record.profile else None
        return replace(comparison, profile=ProfileUse(used.name, used.description) if used else None), record
    chosen, speedup = next((one for one in record.candidates if one.chosen), None), comparison.profile.speedup
    if chosen is None or speedup is None:
        return comparison, record
    scale = 1 / speedup / chosen.time_share
    candidates = tuple(replace(one, time_share=one.time_share * scale) for one in record.candidates)
    return comparison, replace(record, candidates=candidates)


def environment(machine: Machine) -> dict[str, str]:
    return {
        "calib": metadata.version("onnx-calib"),
        "onnxruntime": ort.__version__,
        **{name: metadata.version(name) for name in ("onnx", "numpy")},
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "provider": resolve_provider(machine.provider),
        "threads": str(machine.threads),
    }
