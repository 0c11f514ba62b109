"""The whole job: from a float model and data to a quantized model and a verdict."""

from dataclasses import replace

from calib.families.family import Family
from calib.files import Outputs
from calib.job import given_paths
from calib.jobs.quantize import overruled
from calib.jobs.verify import verify
from calib.output.offers import OfferedPlans
from calib.report.files import ReportFiles
from calib.report.report import Report
from calib.runtime.cluster import check_reachable


def run(family: Family, reports: ReportFiles) -> Report:
    job, strategy, destination = family.job, family.strategy(), family.destination()
    destination.check()
    samples = family.samples()
    family.check_data_options(samples.calibration, samples.gated)
    check_reachable(job.machine)
    family.preflight(samples.gated)

    job.progress("Preparing the model", 0, None)
    planned = strategy.search(samples) if job.plan is None else strategy.follow(job.plan, samples)
    assert planned.record is not None and planned.gated is not None
    record, gated = replace(planned.record, notes=(*planned.record.notes, *overruled(job))), planned.gated
    settings = {
        "data": job.data_path,
        "eval": next(iter(given_paths(job.evaluation)), None),
        "plan": job.plan,
        "batch_size": job.batch_size,
        "options": job.options,
        "data_options": job.data_options,
    }
    with Outputs() as outputs:
        job.progress("Writing the model", 0, None)
        written = destination.write(planned, outputs)
        if job.save_plan is not None:
            planned.save(destination.draft_of(job.save_plan))
        offered = OfferedPlans(planned, destination.path, job, outputs)
        del planned, strategy  # they hold the float weights
        report = verify(
            family,
            written,
            gated,
            record=record,
            measured_on=samples.measured_on,
            settings=settings,
            warnings=[*samples.mistakes, *samples.calibration.warnings],
            with_plans=offered.named_in,
        )
        offered.remove_stale()
        report = destination.describe(report)
        reports.write(report, destination.draft_of)
        destination.close()
    return report
