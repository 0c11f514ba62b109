"""How an encoder-decoder is recognized and fed."""

from collections import Counter
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from calib.compare.serving import check_takes_batch, stacked
from calib.data.dataset import Dataset
from calib.data.options import DataOptions
from calib.errors import InputError
from calib.families.encoder_decoder.gate import compare_systems
from calib.families.encoder_decoder.generation import read_generation
from calib.families.encoder_decoder.graphs import Graphs, find_graphs
from calib.families.encoder_decoder.model import Seq2SeqModel
from calib.families.encoder_decoder.strategy import JoinedSearch
from calib.families.family import Family, Measured, Source, check_runs_here
from calib.files import total_size
from calib.folders.layout import open_folder
from calib.folders.tokenizer import Tokenizer
from calib.gate.preflight import check_gate
from calib.job import Job, Refusals, because
from calib.objective.tasks.words import check_can_count
from calib.output.destination import Destination, QuantizedModel
from calib.output.folder import FolderDestination
from calib.overview.command import run_command
from calib.overview.model import Overview, overview
from calib.record import QuantizationRecord
from calib.strategies.float_model import FloatModel
from calib.strategies.samples import Samples
from calib.strategies.strategy import Strategy


class EncoderDecoderFamily(Family):
    refusals: ClassVar[Refusals] = {
        **because(
            "an encoder-decoder is judged by its text",
            *("min_sqnr", "min_cosine", "outputs", "max_perplexity_rise"),
            *("argmax_axis", "argmin", "label_output", "tasks", "confidence"),
            fix="Gate it with --min-agreement, --max-drop, --max-kl or --metric.",
        ),
        **because("its graphs hand each other floats, and its attention needs them", "io", "integer_only"),
        **because("calib feeds an encoder-decoder its own cache", "state"),
    }

    own_data_options = ("tokenizer", "source_language", "target_language")
    default_limit = 160  # each sample gives every layer dozens of tokens, and takes as many runs of the decoder

    def __init__(self, source: Source, job: Job) -> None:
        assert source.folder is not None
        self._model = Seq2SeqModel(source.folder)
        self._folder, self.files = source.folder, self._model.files
        super().__init__(source, job)

    @property
    def fed_graph(self) -> FloatModel:
        return self._model.encoder

    @cached_property
    def reading(self) -> DataOptions:
        """A tokenizer that only turns the decoder's tokens into text is not used to read the data."""
        options = self.job.data_options
        takes_text = any(value.name == "input_ids" for value in self.fed_graph.graph.graph.inputs)
        return self.source.completed(self.job.data, options if takes_text else replace(options, tokenizer=None))

    def samples(self) -> Samples:
        self._read_configs(decodes=True)
        return super().samples()

    def dataset(self, *, gated: bool) -> Dataset:
        self._read_configs(decodes=gated)
        return super().dataset(gated=gated)

    def strategy(self) -> Strategy:
        return JoinedSearch(self._model, self.job)

    def destination(self) -> Destination:
        return FolderDestination(self._folder, {path: part.files for path, part in self._model.parts.items()}, self.job)

    def counterpart(self, path: Path) -> QuantizedModel:
        if not path.is_dir():
            cause = "there is no such folder, and the float model is a folder with an encoder and a decoder"
            raise InputError(path, cause, "Give the quantized folder.")
        folder = open_folder(path)
        # One folder may have a merged decoder and the other not, so each graph stands for itself.
        return QuantizedModel({graph: graph for graph in find_graphs(folder, quantized=True).paths}, path, folder)

    def preflight(self, gated: Dataset) -> None:
        check_runs_here(self.job, "an encoder-decoder")
        check_can_count()
        check_gate(gated, self.job.thresholds, self.job.compare_options)
        for sample in gated.spread(1) if (size := self.job.compare_options.serve_batch) > 1 else ():
            system = self._model.system(self._generation, self.job.machine.provider)
            check_takes_batch(*stacked([system.typical_calls(sample, 2)], size))

    def measure(self, quantized: QuantizedModel, gated: Dataset, record: QuantizationRecord | None) -> Measured:
        candidate = Seq2SeqModel(quantized.folder or self._folder, Graphs(*quantized.graphs.values()))
        return compare_systems(
            self._model, self._generation, self._tokenizer, self.job, candidate, quantized.shown_path, gated, record
        )

    def overview(self) -> Overview:
        """The encoder's inputs, the logits, and the layers of all graphs."""
        self._read_configs(decodes=False)
        found, model = super().overview(), self._model
        decoders = [overview(path, graph) for path, graph in model.take().items() if path != model.graphs.encoder]
        ops = sum((Counter(one.op_counts) for one in (found, *decoders)), Counter[str]())
        kind = {"input_ids": "PROMPTS.txt", "pixel_values": "IMAGES"}.get(found.inputs[0].name, "RECORDINGS")
        command = found.command if found.data else run_command(self.source.path, ["--data", kind])
        return replace(
            found,
            file_bytes=total_size(self.files),
            outputs=tuple(port for port in decoders[0].outputs if port.name == model.wirings[0].interface.logits),
            op_counts=dict(ops.most_common()),
            layers=tuple(dict.fromkeys(layer for one in (found, *decoders) for layer in one.layers)),
            command=self.source.with_tokenizer(command, self.job.data_options),
        )

    def _read_configs(self, *, decodes: bool) -> None:
        """Before the data is read, since these errors name the file at fault and a reader's do not."""
        if decodes:
            self._tokenizer = Tokenizer(self._folder, self.job.data_options.tokenizer)
        self._generation = read_generation(self._folder, self.job.data_options)
