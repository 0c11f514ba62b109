"""The families, in the order in which they are asked whether a model is theirs."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path

from calib.families import decoder, encoder_decoder, graph, program, stateful
from calib.families.family import Family, Source
from calib.files import total_size
from calib.folders.layout import folder_of, open_folder
from calib.job import Job
from calib.runtime.memory import releasing

FAMILIES: tuple[Callable[[Source, Job], Family | None], ...] = (
    program.recognize,
    encoder_decoder.recognize,
    decoder.recognize,
    stateful.recognize,
    graph.recognize,
)


def open_family(model: Path, job: Job, against: Path | None = None) -> Family:
    """`against` is the model that it is compared with."""
    folder = None
    if job.program is None and model.is_dir():
        folder = open_folder(model)
    elif job.program is None and against is not None and against.is_dir():
        folder = folder_of(model)
    source = Source(model, folder, job.machine.threads, is_compared=against is not None)
    job = replace(job, progress=releasing(job.progress, cache(lambda: total_size(family.files))))
    family = next(found for recognize in FAMILIES if (found := recognize(source, job)))
    return family
