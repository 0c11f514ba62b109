"""A user's own program as a model: running it, recording what it feeds its graphs, and comparing its answers."""

from calib.families.family import Family, Source
from calib.job import Job


def recognize(source: Source, job: Job) -> Family | None:
    if job.program is None:
        return None
    from calib.families.program.family import ProgramFamily  # it needs libraries that are slow to import

    return ProgramFamily(source, job)
