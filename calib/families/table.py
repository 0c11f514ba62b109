"""The families, in the order in which they are asked whether a model is theirs."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path

from calib.data.source import first_lines, settings_folders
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
_TEXT_FILES = (".txt", ".md", ".text", ".jsonl", ".ndjson")


def open_family(model: Path, job: Job, against: Path | None = None) -> Family:
    """`against` is the model that it is compared with. Only then may a graph's file stand for its folder."""
    folder = None
    if job.program is None and model.is_dir():
        folder = open_folder(model)
    elif job.program is None and against is not None and (against.is_dir() or _predicts_text(model, job)):
        folder = folder_of(model)
    source = Source(model, folder, job.machine.threads)
    job = replace(job, progress=releasing(job.progress, cache(lambda: total_size(family.files))))
    family = next(found for recognize in FAMILIES if (found := recognize(source, job)))
    return family


def _predicts_text(model: Path, job: Job) -> bool:
    """Whether its folder is a language model's, and the data is plain text. With --tokenizer, lines stay samples."""
    if not isinstance(job.data, str | Path) or job.data_options.tokenizer or job.data_options.loader:
        return False
    if not model.is_file() or not any((folder / "tokenizer.json").is_file() for folder in settings_folders(model)):
        return False
    data = Path(job.data)
    files = [file for file in (data.rglob("[!.]*") if data.is_dir() else [data]) if file.is_file()]
    if not files or any(file.suffix.lower() not in _TEXT_FILES for file in files):
        return False
    return folder_of(model).is_language_model and not any('"input_ids"' in line for line in first_lines(files[0])[:1])
