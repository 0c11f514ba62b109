"""The folder of an encoder-decoder that a job starts from."""

from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir

from calib.collect.statistics import Origin
from calib.compare.runner import Runner
from calib.families.encoder_decoder.generation import Generation
from calib.families.encoder_decoder.graphs import Graphs, find_graphs
from calib.families.encoder_decoder.joined import join
from calib.families.encoder_decoder.parts import prepare_parts
from calib.families.encoder_decoder.rewrite import Rewriter
from calib.families.encoder_decoder.system import System, read_wiring
from calib.files import sha256
from calib.folders.layout import ModelFolder
from calib.graph.files import load_model, model_files
from calib.runtime.session import PackedModel


class Seq2SeqModel:
    """`graphs` are by default the folder's float ones."""

    def __init__(self, folder: ModelFolder, graphs: Graphs | None = None) -> None:
        self.folder, self.graphs = folder, graphs or find_graphs(folder)
        self._loaded: dict[Path, ir.Model] = {}
        self._loaded = models = self.take()
        self.files_of = {path: model_files(path, model) for path, model in models.items()}
        self.files = [file for files in self.files_of.values() for file in files]
        self.wirings = read_wiring(folder, self.graphs, models)

    def take(self) -> dict[Path, ir.Model]:
        """The graphs as they are in their files, which this then no longer keeps in memory."""
        loaded, self._loaded = self._loaded or {path: load_model(path) for path in self.graphs.paths}, {}
        return loaded

    def system(self, generation: Generation, provider: str, given: Mapping[Path, PackedModel] | None = None) -> System:
        """`given` are run in the place of the files."""
        encoder, *decoders = (Runner((given or {}).get(path, path), path, provider) for path in self.graphs.paths)
        return System(encoder, decoders, self.wirings, generation)

    def prepared(self) -> tuple[Rewriter, Origin]:
        parts = prepare_parts(self.graphs, self.take())
        name, first = self.folder.root.resolve().name, parts.first
        origin = Origin(name, sha256(self.files), first.simplified, first.keeps_doubles, first.unfused)
        return Rewriter(parts, join(parts, self.wirings[0])), origin
