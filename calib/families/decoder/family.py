"""How a language model is recognized and fed."""

import shlex
from dataclasses import replace
from functools import cached_property, partial
from typing import ClassVar

from calib.compare.serving import check_takes_batch, stacked
from calib.data.dataset import Dataset
from calib.data.open import DataSource
from calib.decoding.driver import Decoder, TextSoFar
from calib.decoding.interface import read_interface
from calib.decoding.passages import LEAST_TOKENS, Passage, PassageReader, passages_of, shuffled, spread, within
from calib.decoding.prepared import checked, prepare_decoder
from calib.decoding.runs import text_runs
from calib.families.decoder.gate import compare_decoders
from calib.families.family import Family, Measured, Source, check_runs_here
from calib.files import total_size
from calib.gate.preflight import check_gate
from calib.job import Job, Refusals, because
from calib.objective.check import LEAST_SAMPLES
from calib.output.destination import QuantizedModel
from calib.output.folder import FolderDestination
from calib.overview.model import SHOWN_SAMPLES, ArraySummary, DataOverview, Overview, SampleSummary, overview
from calib.record import QuantizationRecord
from calib.strategies.samples import Samples
from calib.strategies.stagewise import Runnable, Stagewise
from calib.strategies.strategy import Strategy

# Sixteen chunks of the usual context give the KL divergence to about a tenth of itself. They take this many bytes of
# weights some ten seconds, so a smaller model reads more in that time, and is less likely to miss a part of the text.
_GATED_TOKENS, _AT_BYTES, _MOST_GATED_TOKENS = 8192, 500_000_000, 131_072
_HELD_SHARE = 0.2
_SHOWN_TOKENS = 6


class DecoderFamily(Family):
    refusals: ClassVar[Refusals] = {
        **because(
            "a language model is judged by how it predicts the next token",
            *("min_sqnr", "min_cosine", "max_drop", "outputs", "metric", "metric_bound", "max_metric_loss"),
            *("metric_lower_is_better", "argmax_axis", "argmin", "label_output", "tasks", "confidence"),
            fix="Gate it with --max-kl, --max-perplexity-rise or --min-agreement.",
        ),
        **because("a language model's only labels are the next tokens of its text", "labels", "label_column"),
        **because(
            "a language model is fed text through its tokenizer, and its own cache",
            *("loader", "inputs", "state", "columns", "text_columns", "preprocess", "size", "mean", "std", "bgr"),
            *("resize", "sample_rate", "window", "hop", "source_language", "target_language"),
        ),
    }

    def __init__(self, source: Source, job: Job) -> None:
        assert source.folder is not None
        self._model, self._folder, self.files = source.graph, source.folder, source.graph.files
        self._interface = read_interface(self._folder, self._model.path, self._model.graph.graph)
        super().__init__(source, job)

    def samples(self) -> Samples:
        job, dataset = self.job, self._reader.dataset
        passages = shuffled(self._reader.read(job.data, least=2 if job.evaluation is None else 1))
        if job.evaluation is not None:
            return Samples(dataset(passages), self._evaluation(job.evaluation, None), "evaluation", [])
        count = max(int(_HELD_SHARE * len(passages)), min(LEAST_SAMPLES, len(passages) // 2))
        held = within(passages[:count], self._gated_tokens)
        return Samples(dataset(passages[len(held) :]), dataset(held), "held-back", [])

    def dataset(self, *, gated: bool) -> Dataset:
        data, limit = self.job.data, self.job.data_options.limit
        return self._evaluation(data, limit) if gated else self._reader.dataset(shuffled(self._reader.read(data)))

    def strategy(self) -> Strategy:
        return Stagewise(
            self._model, self.prepared, self.job, lambda models: self.destination().size_of(models), self.resources
        )

    def prepared(self) -> Runnable:
        decoder = checked(prepare_decoder(self._folder, self._model.path, self._model.take()))
        return Runnable(decoder, lambda passage: len(passage["input_ids"]), partial(text_runs, decoder))

    def destination(self) -> FolderDestination:
        return FolderDestination(self._folder, {self._model.path: self.files}, self.job)

    def preflight(self, gated: Dataset) -> None:
        check_gate(gated, self.job.thresholds, self.job.compare_options)
        check_runs_here(self.job, "a language model")
        for passage in passages_of(gated.spread(1)) if (size := self.job.compare_options.serve_batch) > 1 else ():
            path = self._model.path
            text = TextSoFar(Decoder.of(path, path, self._interface, self.job.machine.provider))
            check_takes_batch(*stacked([[text.call(passage.tokens[:LEAST_TOKENS])]], size))

    def measure(self, quantized: QuantizedModel, gated: Dataset, record: QuantizationRecord | None) -> Measured:
        return compare_decoders(self._model, self._folder, self._reader, self.job, quantized, gated, record)

    def overview(self) -> Overview:
        """The caches are state, so one line stands for them all."""
        self._model.unload()
        found, caches, data = overview(self._model.path), self._interface.caches, self.job.data_path
        hidden = {name for cache in caches[1:] for name in (cache.past, cache.present)}
        inputs, outputs = (
            tuple(
                replace(port, name=f"{port.name}, and {len(caches) - 1} more caches")
                if hidden and port.name in (caches[0].past, caches[0].present)
                else port
                for port in ports
                if port.name not in hidden
            )
            for ports in (found.inputs, found.outputs)
        )
        command = shlex.join(["calib", "run", str(self._folder.root), "--data", str(data or "TEXT.txt")])
        command, shown = self.source.with_tokenizer(command, self.job.data_options), None
        if data is not None:
            passages = self._reader.read(data)
            samples = tuple(_sample(self._reader, self._interface.tokens, one) for one in passages[:SHOWN_SAMPLES])
            shown = DataOverview(len(passages), samples, tuple(self._reader.warnings))
        return replace(found, inputs=inputs, outputs=outputs, command=command, data=shown)

    @cached_property
    def _reader(self) -> PassageReader:
        return PassageReader(self._folder, self.job.data_options)

    @property
    def _gated_tokens(self) -> int:
        return min(_GATED_TOKENS * max(_AT_BYTES // total_size(self.files), 1), _MOST_GATED_TOKENS)

    def _evaluation(self, data: DataSource, limit: int | None) -> Dataset:
        passages = self._reader.read(data)
        count = (
            max(len(within(passages, self._gated_tokens)), LEAST_SAMPLES) if limit is None else limit or len(passages)
        )
        chosen, others = map(self._reader.dataset, spread(passages, count))
        return replace(chosen, spare=others if limit is None else None)


def _sample(reader: PassageReader, name: str, passage: Passage) -> SampleSummary:
    tokens = passage.tokens
    first = tuple(repr(reader.tokenizer.decode([token])) for token in tokens[:_SHOWN_TOKENS].tolist())
    span = float(tokens.min()), float(tokens.max())
    return SampleSummary(
        passage.name, None, (ArraySummary(name, f"int64 [1, {len(tokens)}]", span, float(tokens.mean()), first),)
    )
