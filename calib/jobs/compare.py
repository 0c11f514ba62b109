"""A report and a verdict for a model from any tool."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from calib.data.open import DataSource, open_dataset
from calib.data.options import DataOptions
from calib.files import Outputs, check_outputs
from calib.graph.files import load_model, model_files
from calib.jobs.float_model import given_paths
from calib.jobs.samples import gated_part
from calib.jobs.verify import preflight, verify
from calib.objective.options import CompareOptions
from calib.objective.thresholds import Thresholds
from calib.progress import Progress, silent
from calib.report.files import NO_REPORTS, ReportFiles
from calib.report.json_file import plain_data
from calib.report.report import Report
from calib.runtime.cluster import check_reachable
from calib.runtime.machine import Machine


def compare_files(
    float_model: Path,
    quantized: Path,
    data: DataSource,
    *,
    thresholds: Thresholds,
    options: CompareOptions,
    data_options: DataOptions,
    machine: Machine,
    reports: ReportFiles = NO_REPORTS,
    progress: Progress = silent,
    notes: Sequence[str] = (),
) -> Report:
    """For models that are one file each."""
    options = replace(options, layers=options.layers or "thorough")
    graph = load_model(float_model)
    source = Path(data) if isinstance(data, str | Path) else None
    others = [source, thresholds.baseline, data_options.labels, data_options.tokenizer, data_options.preprocess]
    inputs = [*model_files(float_model, graph), *model_files(quantized), *given_paths(*others, options.profile)]
    check_outputs(reports.paths, inputs)
    samples = open_dataset(gated_part(data), float_model, data_options, graph=graph, progress=progress)
    request = preflight(float_model, graph, samples, thresholds, options)
    check_reachable(machine)
    del graph
    report = verify(
        float_model,
        quantized,
        samples,
        request,
        machine=machine,
        progress=progress,
        measured_on="evaluation",
        warnings=notes,
        settings=plain_data({"data": source, "data_options": data_options}),
    )
    with Outputs() as outputs:
        reports.write(report, outputs.file)
    return report
