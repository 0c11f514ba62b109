"""How an encoder-decoder is recognized and fed."""

import shlex
from collections import Counter
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from calib.compare.serving import check_takes_batch, stacked
from calib.data.dataset import Dataset
from calib.data.open import open_dataset
from calib.data.options import DataOptions
from calib.errors import InputError
from calib.families.encoder_decoder.gate import compare_systems
from calib.families.encoder_decoder.generation import Generation, read_generation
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
from calib.overview.command import given_flags
from calib.overview.model import Overview, overview
from calib.record import QuantizationRecord
from calib.strategies.float_model import FloatModel
from calib.strategies.samples import Samples, open_samples
from calib.strategies.strategy import Strategy

# Each sample gives every layer dozens of tokens, and takes as many runs of the decoder.
_DEFAULT_LIMIT = 160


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

    def __init__(self, source: Source, job: Job) -> None:
        assert source.folder is not None
        self._model = Seq2SeqModel(source.folder)
        self._folder, self.files = source.folder, self._model.files
        super().__init__(source, job)

    def samples(self) -> Samples:
        limit, _ = (
            self.job.data_options.limit,
            self._text_rules,
        )  # its errors name a missing config, and the reader's do not
        return open_samples(
            self._encoder, self.job, replace(self._reading, limit=_DEFAULT_LIMIT if limit is None else limit)
        )

    def dataset(self, *, gated: bool) -> Dataset:
        read_generation(self._folder, self.job.data_options)
        return open_dataset(self.job.data, self._encoder.path, self._reading, labels=gated, progress=self.job.progress)

    def strategy(self) -> Strategy:
        return JoinedSearch(self._model, self._encoder, self.job)

    def destination(self) -> Destination:
        return FolderDestination(self._folder, self._model.files_of, self.job)

    def counterpart(self, path: Path) -> QuantizedModel:
        if not path.is_dir():
            cause = "there is no such folder, and the float model is a folder with an encoder and a decoder"
            raise InputError(path, cause, "Give the quantized folder.")
        folder = open_folder(path)
        # One folder may have a merged decoder and the other not, so each graph stands for itself.
        return QuantizedModel({graph: graph for graph in find_graphs(folder, quantized=True).paths}, path, folder)

    def preflight(self, gated: Dataset) -> None:
        check_runs_here(self.job, "an encoder-decoder")
        generation, _ = self._text_rules
        check_can_count()
        check_gate(gated, self.job.thresholds, self.job.compare_options)
        for sample in gated.spread(1) if (size := self.job.compare_options.serve_batch) > 1 else ():
            system = self._model.system(generation, self.job.machine.provider)
            check_takes_batch(*stacked([system.typical_calls(sample, 2)], size))

    def measure(self, quantized: QuantizedModel, gated: Dataset, record: QuantizationRecord | None) -> Measured:
        self._encoder.unload()
        candidate = Seq2SeqModel(quantized.folder or self._folder, Graphs(*quantized.graphs.values()))
        return compare_systems(self._model, *self._text_rules, self.job, candidate, quantized.shown_path, gated, record)

    def overview(self) -> Overview:
        """The encoder's inputs, the logits, and the layers of all graphs."""
        source, data, options = self._model, self.job.data_path, self.job.data_options
        read_generation(source.folder, options)
        inputs = source.take()[source.graphs.encoder].graph.inputs
        found = overview(source.graphs.encoder, data, self._reading)
        decoders = [overview(path) for path in source.graphs.paths[1:]]
        ops = sum((Counter(one.op_counts) for one in (found, *decoders)), Counter[str]())
        kind = {"input_ids": "PROMPTS.txt", "pixel_values": "IMAGES"}.get(inputs[0].name or "", "RECORDINGS")
        flags = given_flags(data, options) if data or options.loader else ["--data", kind]
        return replace(
            found,
            file_bytes=total_size(source.files),
            outputs=tuple(port for port in decoders[0].outputs if port.name == source.wirings[0].interface.logits),
            op_counts=dict(ops.most_common()),
            layers=tuple(dict.fromkeys(layer for one in (found, *decoders) for layer in one.layers)),
            command=self.source.with_tokenizer(shlex.join(["calib", "run", str(source.folder.root), *flags]), options),
        )

    @cached_property
    def _encoder(self) -> FloatModel:
        return FloatModel(self._model.graphs.encoder)

    @cached_property
    def _reading(self) -> DataOptions:
        """For the encoder. A tokenizer that only turns the decoder's tokens into text is none of its business."""
        job, takes_text = self.job, any(value.name == "input_ids" for value in self._encoder.graph.graph.inputs)
        return self.source.completed(
            job if takes_text else replace(job, data_options=replace(job.data_options, tokenizer=None))
        )

    @cached_property
    def _text_rules(self) -> tuple[Generation, Tokenizer]:
        tokenizer = Tokenizer(self._folder, self.job.data_options.tokenizer)
        return read_generation(self._folder, self.job.data_options), tokenizer
