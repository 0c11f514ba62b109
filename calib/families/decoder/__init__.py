"""A language model, which is judged by how it predicts the next token."""

from dataclasses import replace
from pathlib import Path

from calib.data.source import first_lines, settings_folders
from calib.decoding.interface import is_decoder
from calib.families.family import Family, Source
from calib.folders.layout import folder_of
from calib.job import Job

_TEXT_FILES = (".txt", ".md", ".text", ".jsonl", ".ndjson")


def recognize(source: Source, job: Job) -> Family | None:
    if source.folder is None and source.is_compared and _predicts_text(source.path, job):
        source = replace(source, folder=folder_of(source.path))
    if source.folder is None or not is_decoder(source.folder, source.graph.graph.graph):
        return None
    from calib.families.decoder.family import DecoderFamily  # it needs libraries that are slow to import

    return DecoderFamily(source, job)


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
