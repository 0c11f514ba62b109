"""A report and a verdict for a model from any tool."""

from contextlib import suppress
from pathlib import Path

from calib.errors import InputError
from calib.families.family import Family
from calib.files import Outputs, check_outputs
from calib.graph.files import model_files
from calib.jobs.verify import verify
from calib.report.files import ReportFiles
from calib.report.report import Report
from calib.runtime.cluster import check_reachable


def compare(family: Family, path: Path, reports: ReportFiles) -> Report:
    job, quantized = family.job, family.counterpart(path)
    theirs = [*quantized.graphs.values(), *(quantized.folder.own_files() if quantized.folder else ())]
    for graph in quantized.graphs.values() if reports.paths else ():
        with suppress(InputError):  # the gate says what is wrong with a graph, if it needs that one
            theirs += model_files(graph)
    check_outputs(reports.paths, [*family.all_files(), *theirs, *job.inputs])
    samples = family.dataset(gated=True)
    family.check_data_options(samples)
    check_reachable(job.machine)
    family.preflight(samples)
    report = verify(family, quantized, samples, settings={"data": job.data_path, "data_options": job.data_options})
    with Outputs() as outputs:
        reports.write(report, outputs.file)
    return report
