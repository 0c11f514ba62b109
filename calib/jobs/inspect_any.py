"""Finding the job that shows a file or a folder. The language models' code is imported only where it may be needed."""

import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from calib.collect.summary import Summary
from calib.data.options import DataOptions
from calib.errors import InputError
from calib.hub.name import hub_name
from calib.jobs.first_command import for_its_ops
from calib.jobs.given_model import downloaded, opened
from calib.jobs.overview import Overview, overview


def overview_of(model: Path, data: Path | None, options: DataOptions) -> Overview:
    with opened(model) as given:
        job: Callable[[Path, Path | None, DataOptions], Overview] = overview
        if given.path.is_dir():
            from calib.jobs.folder import folder_overview as job
        found = job(given.path, data, options)
    typed = shlex.quote(str(hub_name(model) or model))
    command = found.command.replace(shlex.quote(str(given.path)), typed, 1)
    return replace(found, command=for_its_ops(command, found.op_counts))


def graph_file(model: Path) -> Path:
    """The file itself, or the only graph of a folder."""
    if name := hub_name(model):
        model = downloaded(name, is_float=False).path
    if not model.is_dir():
        return model
    from calib.folders.layout import quantized_graph

    return quantized_graph(model)[1]


def language_summary(file: Path, *, wants_tensors: bool) -> Summary | None:
    """None for the statistics of any other model."""
    from calib.language import statistics

    if not statistics.is_language_statistics(file):
        return None
    if wants_tensors:
        raise InputError(file, "a language model's statistics hold no histograms", "Leave out --tensor and --csv.")
    return statistics.summarize(statistics.load_statistics(file))
