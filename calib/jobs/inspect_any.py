"""Finding the job that shows a file or a folder."""

import shlex
from dataclasses import replace
from pathlib import Path

from calib.data.options import DataOptions
from calib.folders.layout import quantized_graph
from calib.hub_name import hub_name
from calib.job import Job
from calib.jobs.given_model import downloaded, family_of
from calib.overview.command import for_its_ops
from calib.overview.model import Overview


def overview_of(model: Path, data: Path | None, options: DataOptions) -> Overview:
    with family_of(model, Job(data=data, data_options=options)) as family:
        found = family.overview()
    typed = shlex.quote(str(hub_name(model) or model))
    command = found.command.replace(shlex.quote(str(family.source.path)), typed, 1)
    return replace(found, command=for_its_ops(command, found.op_counts))


def graph_file(model: Path) -> Path:
    """The file itself, or the only graph of a folder."""
    if name := hub_name(model):
        model = downloaded(name, is_float=False).path
    if not model.is_dir():
        return model
    return quantized_graph(model)[1]
