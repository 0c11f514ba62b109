"""The model folder that a job starts from."""

import shlex
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from calib.data.open import DataSource
from calib.data.options import DataOptions
from calib.data.preprocess.config_file import config_in
from calib.data.source import first_lines
from calib.decoding.interface import is_decoder, read_interface
from calib.files import sha256, total_size
from calib.folders.layout import ModelFolder, folder_of, open_folder
from calib.folders.output import FolderWriter
from calib.folders.tokenizer import TOKENIZER
from calib.folders.web_config import variant_of
from calib.graph.files import load_model, model_files
from calib.language.prepared import PreparedDecoder, checked, prepare_decoder
from calib.language.statistics import Source
from calib.options import Options

_TEXT_FILES = (".txt", ".md", ".text", ".jsonl", ".ndjson")


def completed(folder: ModelFolder, options: DataOptions, data: DataSource) -> DataOptions:
    """With the folder's own tokenizer or preprocessor config, where none was given."""
    if options.loader or not isinstance(data, str | Path):
        return options
    tokenizer, preprocessor = folder.file(TOKENIZER), config_in(folder.root)
    if preprocessor:
        return replace(options, preprocess=options.preprocess or preprocessor)
    return replace(options, tokenizer=options.tokenizer or tokenizer)


def is_text_for_its_folder(graph: Path, data: Path) -> bool:
    """Whether the graph's folder is a language model's, and the data is text that has not been made into tokens."""
    files = [file for file in (data.rglob("[!.]*") if data.is_dir() else [data]) if file.is_file()]
    if not graph.is_file() or not files or any(file.suffix.lower() not in _TEXT_FILES for file in files):
        return False
    return folder_of(graph).is_language_model and not any('"input_ids"' in line for line in first_lines(files[0])[:1])


class FolderModel:
    """`path` is a folder, or the .onnx file of a graph in one."""

    def __init__(self, path: Path) -> None:
        self.folder = open_folder(path) if path.is_dir() else folder_of(path)
        self.path = self.folder.only_graph() if path.is_dir() else path
        self._loaded: ir.Model | None = load_model(self.path)
        self.files = model_files(self.path, self._loaded)
        self.is_decoder = is_decoder(self.folder, self._loaded.graph)
        if self.is_decoder:
            self.interface = read_interface(self.folder, self.path, self._loaded.graph)

    def all_files(self) -> list[Path]:
        return [*self.files, *self.folder.own_files()]

    def writer(self, output: str | Path | None, options: Options) -> FolderWriter:
        return FolderWriter(self.folder, {self.path: self.files}, output, options.file_names)

    def take(self) -> ir.Model:
        """The graph as it is in the file, which this then no longer keeps in memory."""
        loaded, self._loaded = self._loaded or load_model(self.path), None
        return loaded

    def unload(self) -> None:
        self._loaded = None

    def prepared(self) -> PreparedDecoder:
        decoder = prepare_decoder(self.folder, self.path, self.take())
        return checked(decoder)

    def identity(self) -> Source:
        return Source(self.path.name, sha256(self.files))

    def completed(self, options: DataOptions, data: DataSource) -> DataOptions:
        return completed(self.folder, options, data)

    def command(self, for_graph: str) -> str:
        """A command that was suggested for the graph's file, as one for the folder."""
        return for_graph.replace(shlex.quote(str(self.path)), shlex.quote(str(self.folder.root)), 1)

    def draft_file(self, writer: FolderWriter, draft: Path) -> Path:
        """Where the usual jobs write the graph."""
        self.unload()
        file = draft / writer.place(self.path, 8).path
        file.parent.mkdir(exist_ok=True)
        return file

    def complete_folder(self, writer: FolderWriter, draft: Path, file: Path) -> Path:
        """Make a whole folder around what they wrote. The result is the graph's final name in it."""
        model, data = load_model(file), Path(f"{file}.data")
        variant = variant_of(model)
        place = writer.place(self.path, variant, total_size(file.parent.glob(f"{file.name}*")))
        if data.exists() and place.data_name != data.name:
            writer.write_graph(model, self.path, variant, draft)
            data.unlink()
            if file != draft / place.path:
                file.unlink()
        else:
            file.replace(draft / place.path)
        writer.write_rest([place], variant, draft)
        return place.path
