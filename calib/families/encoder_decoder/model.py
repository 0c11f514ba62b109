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
from calib.runtime.session import PackedModel
from calib.strategies.float_model import FloatModel


class Seq2SeqModel:
    """`graphs` are by default the folder's float ones."""

    def __init__(self, folder: ModelFolder, graphs: Graphs | None = None) -> None:
        self.folder, self.graphs = folder, graphs or find_graphs(folder)
        self.parts = {path: FloatModel(path) for path in self.graphs.paths}
        self.files = [file for part in self.parts.values() for file in part.files]
        self.wirings = read_wiring(folder, self.graphs, {path: part.graph for path, part in self.parts.items()})

    @property
    def encoder(self) -> FloatModel:
        return self.parts[self.graphs.encoder]

    def take(self) -> dict[Path, ir.Model]:
        """The graphs as they are in their files, which this then no longer keeps in memory."""
        return {path: part.take() for path, part in self.parts.items()}

    def system(self, generation: Generation, provider: str, given: Mapping[Path, PackedModel] | None = None) -> System:
        """`given` are run in the place of the files."""
        encoder, *decoders = (Runner((given or {}).get(path, path), path, provider) for path in self.graphs.paths)
        return System(encoder, decoders, self.wirings, generation)

    def prepared(self) -> tuple[Rewriter, Origin]:
        parts = prepare_parts(self.graphs, self.take())
        name, first = self.folder.root.resolve().name, parts.first
        origin = Origin(name, sha256(self.files), first.simplified, first.keeps_doubles, first.unfused)
        return Rewriter(parts, join(parts, self.wirings[0])), origin
