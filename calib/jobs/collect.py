"""Statistics of a model's activations, as a file."""

from dataclasses import replace
from pathlib import Path

from calib.collect.summary import Summary
from calib.families.family import Family
from calib.files import check_outputs
from calib.runtime.cluster import check_reachable


def collect(family: Family, output: Path, shard: tuple[int, int]) -> Summary:
    job, strategy = family.job, family.strategy()
    check_outputs([output], [*family.all_files(), *job.inputs])
    samples = family.dataset(gated=False)
    family.check_data_options(samples)
    check_reachable(job.machine)
    job.progress("Preparing the model", 0, None)
    summary = strategy.collect(samples, output, shard)
    return replace(summary, warnings=(*samples.warnings, *summary.warnings))
