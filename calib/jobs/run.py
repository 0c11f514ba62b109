"""The whole job: from a float model and data to a quantized model and a verdict."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from calib.collect.collector import warm_up
from calib.compare.reference import Reference
from calib.compare.runner import Runner, is_huge
from calib.data.open import DataSource
from calib.data.options import DataOptions
from calib.files import Outputs, total_size
from calib.jobs.calibration import Calibration
from calib.jobs.float_model import FloatModel, given_paths
from calib.jobs.output import ModelOutput
from calib.jobs.samples import open_samples
from calib.jobs.verify import preflight, verify
from calib.objective.options import CompareOptions
from calib.objective.thresholds import Thresholds
from calib.options import Options
from calib.plan.file import load_plan
from calib.plan.file import save_plan as write_plan
from calib.plan.settings import check_for_target
from calib.progress import Progress, silent
from calib.report.files import NO_REPORTS, ReportFiles
from calib.report.json_file import plain_data
from calib.report.report import Report
from calib.runtime.cluster import check_reachable
from calib.runtime.machine import Machine

_LAYER_ANALYSIS = {"fast": "quick", "default": "default", "max": "thorough"}


def run(
    model: Path,
    data: DataSource,
    output: str | Path | None = None,
    *,
    evaluation: DataSource = None,
    options: Options,
    thresholds: Thresholds,
    compare_options: CompareOptions,
    data_options: DataOptions,
    machine: Machine,
    batch_size: int = 1,
    plan: str | Path | None = None,
    save_plan: str | Path | None = None,
    reports: ReportFiles = NO_REPORTS,
    progress: Progress = silent,
    notes: Sequence[str] = (),
    export_encodings: str | Path | None = None,
) -> Report:
    """For a model that is one file."""
    compare_options = replace(compare_options, layers=compare_options.layers or _LAYER_ANALYSIS[options.effort])
    check_for_target(options)
    source = FloatModel(model, machine.threads)
    target = ModelOutput(source, output, save_plan, export_encodings)
    others = data, evaluation, plan, thresholds.baseline, data_options.labels, data_options.tokenizer, options.profile
    target.check([*source.files, *given_paths(*others, data_options.preprocess)], reports.paths)
    given = None if plan is None else load_plan(Path(plan))
    samples = open_samples(source, data, evaluation, data_options, progress)
    request = preflight(model, source.graph, samples.gated, thresholds, compare_options)
    check_reachable(machine)
    warm_up(machine)

    progress("Preparing the model", 0, None)
    if given is None or plan is None:
        prepared, origin = source.prepared_for(samples.calibration)
    else:
        prepared, origin = source.prepared_as(given.origin, Path(plan)), given.origin
    total_size(source.files)
    reference = Reference.of(Runner(model, model, machine.provider, frugal=is_huge(source.files)), source.graph)
    del source
    job = Calibration(prepared, reference, origin, options, samples, machine, batch_size, progress)
    if given is None or plan is None:
        chosen, record = job.search(request)
    else:
        chosen, record = job.follow(given, Path(plan))
    samples = job.samples
    del job, reference

    paths = [path if isinstance(path, str | Path) else None for path in (data, evaluation)]
    settings = {"data": paths[0], "eval": paths[1], "plan": plan, "batch_size": batch_size, "options": options}
    with Outputs() as outputs:
        progress("Writing the model", 0, None)
        draft = target.write(prepared, chosen, outputs)
        del prepared
        report = verify(
            model,
            draft,
            samples.gated,
            request,
            machine=machine,
            progress=progress,
            record=record,
            measured_on=samples.measured_on,
            settings=plain_data(settings | {"data_options": data_options}),
            warnings=[*notes, *samples.mistakes, *samples.calibration.warnings],
            shown_path=target.path,
        )
        if save_plan is not None:
            write_plan(chosen, outputs.file(Path(save_plan)))
        reports.write(report, outputs.file)
        target.check_owners()
    return report
