"""What `run` and `compare` share: from two models and samples to a report with a verdict."""

import platform
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import onnxruntime as ort

from calib.compare.results import Comparison, ProfileUse
from calib.data.dataset import Dataset
from calib.families.family import Family
from calib.gate.baseline import read_baseline
from calib.gate.verdict import run_gate
from calib.output.destination import QuantizedModel
from calib.profile.file import load_profile
from calib.record import QuantizationRecord
from calib.report.advice import with_advice
from calib.report.json_file import plain_data
from calib.report.report import Report
from calib.runtime.machine import Machine
from calib.runtime.providers import resolve_provider


def verify(
    family: Family,
    quantized: QuantizedModel,
    samples: Dataset,
    *,
    record: QuantizationRecord | None = None,
    measured_on: str = "evaluation",
    settings: Mapping[str, object],
    warnings: Sequence[str] = (),
    with_plans: Callable[[Report], Report] = lambda report: report,
) -> Report:
    """`with_plans` saves the plans that advice may offer, and names them in the report."""
    measured, job = family.measure(quantized, samples, record), family.job
    comparison, thresholds = measured.comparison, job.thresholds
    baseline = read_baseline(Path(thresholds.baseline)) if thresholds.baseline else None
    if record:
        comparison, record = _with_profile(_with_reasons(comparison, record), record)
    checks = run_gate(comparison, measured.checks, thresholds, baseline)
    if record and all(check.passed for check in checks):
        record = replace(record, failure=None)
    remarks = [*job.notes, *warnings, *samples.warnings, *comparison.warnings]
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
        options=job.compare_options,
        settings=plain_data(settings),
        environment=environment(job.machine),
    )
    return with_advice(with_plans(report))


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
