"""The folder of an encoder-decoder that a job starts from."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

import onnx_ir as ir

from calib.collect.statistics import Origin
from calib.compare.runner import Runner
from calib.data.dataset import Dataset, Sample
from calib.data.open import DataSource
from calib.data.options import DataOptions
from calib.errors import InputError
from calib.families.encoder_decoder.generation import Generation
from calib.families.encoder_decoder.graphs import Graphs, find_graphs
from calib.families.encoder_decoder.joined import ForcedTokens, Joined, force_tokens, join
from calib.families.encoder_decoder.parts import prepare_parts
from calib.families.encoder_decoder.rewrite import Rewriter
from calib.families.encoder_decoder.system import System, read_wiring
from calib.files import sha256
from calib.folders.layout import ModelFolder, part_of
from calib.folders.output import FolderWriter
from calib.graph.files import load_model, model_files
from calib.jobs.folder_model import completed
from calib.options import Options
from calib.plan.model import Plan
from calib.runtime.session import PackedModel
from calib.targets.table import marked_target


class Seq2SeqModel:
    """`graphs` are by default the folder's float ones."""

    def __init__(self, folder: ModelFolder, graphs: Graphs | None = None) -> None:
        self.folder, self.graphs = folder, graphs or find_graphs(folder)
        self._loaded: dict[Path, ir.Model] = {}
        self._loaded = models = self.take()
        self.files_of = {path: model_files(path, model) for path, model in models.items()}
        self.files = [file for files in self.files_of.values() for file in files]
        self.wirings = read_wiring(folder, self.graphs, models)
        targets = filter(None, (marked_target(model.metadata_props) for model in models.values()))
        self.target_warnings = tuple(dict.fromkeys(warning for target in targets for warning in target.warnings))

    def all_files(self) -> list[Path]:
        return [*self.files, *self.folder.own_files()]

    def writer(self, output: str | Path | None, options: Options) -> FolderWriter:
        has_four_bits = "int4" in (options.weights, *(rule.weights for rule in options.rules))
        if options.standard_ops and has_four_bits and part_of(self.graphs.decoder).endswith("_merged"):
            cause = "the branches of a merged decoder can share 4-bit weights only in ONNX Runtime's own MatMulNBits"
            raise InputError("--standard-ops", cause, "Leave it out, or export with --no-post-process.")
        return FolderWriter(self.folder, self.files_of, output, options.file_names)

    def completed(self, options: DataOptions, data: DataSource) -> DataOptions:
        """For the encoder. A tokenizer that only turns the decoder's tokens into text is none of its business."""
        takes_text = any(value.name == "input_ids" for value in load_model(self.graphs.encoder).graph.inputs)
        return completed(self.folder, options if takes_text else replace(options, tokenizer=None), data)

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


def check_origin(stored: Origin, own: Origin, path: Path) -> None:
    if stored.sha256 != own.sha256:
        cause = f"it was made for another model ({stored.file}), or another version of {own.file}"
        raise InputError(path, cause, "Make it again from this model.")


def teacher_forced(samples: Dataset, system: System, joined: Joined) -> Dataset:
    """The samples as the joined model takes them. The float system writes each one's text once."""

    @cache
    def script(index: int) -> ForcedTokens | None:
        sample = samples.read(index)
        return force_tokens(system, sample) if sample else None

    def read(index: int) -> Sample | None:
        sample, written = samples.read(index), script(index)
        return joined.sample(sample, written) if sample and written else None

    first = next((index for index in range(len(samples)) if script(index)), None)
    if first is None or (sample := samples.read(first)) is None or (written := script(first)) is None:
        raise InputError("--data", "no sample could be read", "Run without --skip-bad to see why.")
    joined.check(sample, written)
    return replace(samples, read=read, labelled=False)


def write_folder(rewriter: Rewriter, plan: Plan, writer: FolderWriter, draft: Path) -> Graphs:
    """From the plan alone, so that a saved plan gives the same bytes."""
    bits = min(8, *(layer.weight_format.bits for layer in plan.layers.values()))
    places = [writer.write_graph(model, path, bits, draft) for path, model in rewriter.build(plan).items()]
    writer.write_rest(places, bits, draft)
    return Graphs(*(draft / place.path for place in places))
