"""A report and a verdict for a model from any tool."""

from pathlib import Path

from calib.families.family import Family
from calib.files import Outputs, check_outputs
from calib.graph.files import known_files
from calib.jobs.verify import verify
from calib.report.files import ReportFiles
from calib.report.report import Report
from calib.runtime.cluster import check_reachable


def compare(family: Family, path: Path, reports: ReportFiles) -> Report:
    job, quantized = family.job, family.counterpart(path)
    theirs = [file for graph in quantized.graphs.values() if reports.paths for file in known_files(graph)]
    theirs += quantized.folder.own_files() if quantized.folder else ()
    check_outputs(reports.paths, [*family.all_files(), *theirs, *job.inputs])
    samples = family.dataset(gated=True)
    family.check_data_options(samples)
    check_reachable(job.machine)
    family.preflight(samples)
    report = verify(family, quantized, samples, settings={"data": job.data_path, "data_options": job.data_options})
    with Outputs() as outputs:
        reports.write(report, outputs.file)
    return report
