"""Finding the job that shows a file or a folder. The language models' code is imported only where it may be needed."""

from pathlib import Path

from calib.collect.summary import Summary
from calib.data.options import DataOptions
from calib.errors import InputError
from calib.jobs.overview import Overview, overview


def overview_of(model: Path, data: Path | None, options: DataOptions) -> Overview:
    if not model.is_dir():
        return overview(model, data, options)
    from calib.jobs.folder import folder_overview

    return folder_overview(model, data, options)


def graph_file(model: Path) -> Path:
    """The file itself, or the only graph of a folder."""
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
