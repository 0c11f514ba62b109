"""A graph that takes a sample and gives its outputs."""

from calib.families.family import Family, Source
from calib.families.one_graph import OneGraphFamily
from calib.job import Job


def recognize(source: Source, job: Job) -> Family:
    """Any graph that is nothing else."""
    return OneGraphFamily(source, job)
