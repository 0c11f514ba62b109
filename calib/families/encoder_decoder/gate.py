"""Measuring two encoder-decoders by the texts that they write."""

import hashlib
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from calib.compare.layers.forms import kernels_as_layers, layer_owners, recorded_layers
from calib.compare.models import summary_of
from calib.compare.results import Comparison, LayerComparison, WeightCount
from calib.compare.serving import serving_notes, timed_threads
from calib.compare.timing import BusyWatch, KernelRun, kernel_uses, speedup
from calib.compare.weights import count_weights
from calib.data.dataset import Dataset, Sample
from calib.errors import InputError
from calib.families.encoder_decoder.generation import Generation
from calib.families.encoder_decoder.measure import SystemPair, Written, check_takes_batches, profile
from calib.families.encoder_decoder.model import Seq2SeqModel
from calib.families.encoder_decoder.system import System
from calib.families.encoder_decoder.verdict import TEXT, assess, check_texts
from calib.families.family import Measured
from calib.files import sha256, total_size
from calib.folders.tokenizer import Tokenizer
from calib.gate.preflight import check_gate
from calib.graph.files import load_model
from calib.objective.check import needs_more_samples
from calib.objective.checks import check_metric
from calib.objective.metric import Metric, Prediction
from calib.objective.options import CompareOptions
from calib.objective.results import MetricResult
from calib.objective.tasks.words import Texts, check_can_count
from calib.objective.thresholds import Thresholds
from calib.progress import Progress
from calib.record import LayerRecord, QuantizationRecord
from calib.runtime.cluster import map_job
from calib.runtime.machine import CPU_PROVIDER, Machine
from calib.runtime.providers import resolve_provider
from calib.runtime.session import pack

# Each takes dozens of steps, over which the noise of timing evens out.
TIMED_SAMPLES = 3


@dataclass(frozen=True)
class TextGate:
    source: Seq2SeqModel
    generation: Generation
    """The float folder's, like the tokenizer, so that only the graphs differ."""
    tokenizer: Tokenizer
    thresholds: Thresholds
    options: CompareOptions
    machine: Machine
    progress: Progress

    def preflight(self, samples: Dataset) -> None:
        """Refuse, before any long work, a gate that could not be applied."""
        check_can_count()
        check_gate(samples, self.thresholds, self.options)
        for sample in samples.spread(1) if self.options.serve_batch > 1 else ():
            system = self.source.system(self.generation, self.machine.provider)
            check_takes_batches(system, sample, self.options.serve_batch)

    def measure(
        self, quantized: Seq2SeqModel, samples: Dataset, record: QuantizationRecord | None, shown_path: Path
    ) -> Measured:
        self.progress("Timing both models", 0, None)
        graphs = quantized.take()
        weights, parts = _count_weights(self.source.take(), graphs), _parts(quantized, graphs, record)
        del graphs
        pair = SystemPair(*(model.system(self.generation, self.machine.provider) for model in (self.source, quantized)))
        timed = list(samples.spread(TIMED_SAMPLES)) or [sample for sample in [next(iter(samples), None)] if sample]
        if not timed:
            raise InputError("--data", "there is no sample to compare the models on", "Give a readable sample.")
        kernels = profile(pair.candidate, timed[0])
        before, after = pair.times(timed, self.options, watch := BusyWatch())
        was_busy = watch.was_busy() and resolve_provider(self.machine.provider) == CPU_PROVIDER
        # As for a single graph, the second latency follows from the ratio of turns taken side by side.
        float_ms, times_faster = statistics.median(before), speedup(before, after)
        written: list[Written] = []
        for more in samples.draws():
            samples = samples + more if written else more
            written += self._written(pair, more, quantized)
            texts = [
                Texts(one.sample, self._text(one.float_tokens), self._text(one.tokens), one.label) for one in written
            ]
            result = assess(written, texts)
            if not needs_more_samples(checks := [*check_texts(written, result, self.thresholds)]):
                break
        metric = self._metric(samples, texts)
        checks += check_metric(metric, self.thresholds) if metric else []
        written_model = summary_of(shown_path, quantized.files, float_ms / times_faster)
        comparison = Comparison(
            float_model=summary_of(self.source.folder.root, self.source.files, float_ms),
            quantized_model=replace(written_model, folder=str(shown_path)),
            speedup=times_faster,
            samples=len(written),
            samples_sha256=hashlib.sha256(b"".join(one.digest for one in written)).hexdigest(),
            outputs=(),
            accuracy=None,
            metric=metric,
            ports=(),
            kernels=kernel_uses([run for call in kernels for run in call]),
            layers=tuple(_layers(parts, kernels)),
            layers_note="An encoder-decoder is judged by its texts, so its layers' errors are not traced.",
            warnings=(*self.generation.notes, *self._warnings(quantized, written)),
            tasks=(result,),
            weights=weights,
            timed_threads=timed_threads(self.options),
            machine_was_busy=was_busy,
            timed_work="text",
            timed_batch=self.options.serve_batch,
            profile=pair.predicted(timed[0], self.options),
        )
        return Measured(comparison, checks)

    def _written(self, pair: SystemPair, samples: Dataset, quantized: Seq2SeqModel) -> Iterator[Written]:
        if self.machine.scheduler is not None:
            pair = SystemPair(self._portable(self.source), self._portable(quantized))
        for done, written in enumerate(map_job(pair, samples, self.machine), 1):
            self.progress("Comparing", done, len(samples))
            yield written

    def _portable(self, model: Seq2SeqModel) -> System:
        """A worker may not see this machine's files."""
        packed = {path: pack(load_model(path)) for path in model.graphs.paths}
        return model.system(self.generation, self.machine.provider, packed)

    def _text(self, tokens: list[int]) -> str:
        written = [token for token in tokens if token not in self.generation.stops]
        return self.tokenizer.decode(written, special=False).strip()

    def _metric(self, samples: Dataset, texts: Sequence[Texts]) -> MetricResult | None:
        if not self.options.metric:
            return None

        def prediction(sample: Sample, one: Texts, *, quantized: bool) -> Prediction:
            before, after = ({TEXT: np.array(text, object)} for text in (one.float_text, one.quantized_text))
            return Prediction.of(sample, after if quantized else before, partial(dict, before))

        metric = Metric(self.options.metric)
        scores = (metric.score(map(partial(prediction, quantized=side), samples, texts)) for side in (False, True))
        return MetricResult(metric.name, *scores)

    def _warnings(self, quantized: Seq2SeqModel, written: Sequence[Written]) -> Iterator[str]:
        yield from (*quantized.target_warnings, *serving_notes(self.options))
        for ours, theirs in zip(self.source.files_of.values(), quantized.files_of.values(), strict=False):
            if total_size(ours) == total_size(theirs) and sha256(ours) == sha256(theirs):
                yield f"{theirs[0].name} is the same file in both folders, so nothing quantized was measured in it."
        if cut := [one.sample for one in written if self.generation.stops.isdisjoint(one.float_tokens)]:
            most = self.generation.most_tokens
            yield f"The float model's text was cut at {most} tokens for {len(cut):,} samples, first {cut[0]}."
        if all(len(one.float_tokens) == 1 for one in written):
            yield "Every text ended at its first token, so no later step was measured."
        if self.options.layers not in (None, "off"):
            yield "--layers has no effect on an encoder-decoder."
        if any(not isinstance(one.label, str | None) for one in written):
            yield "Some labels are not texts, so they were left out of the error rates."


@dataclass(frozen=True)
class _Part:
    """The encoder's layers, or the decoder's, by the names that they have in its graph."""

    layers: dict[str, LayerRecord]
    owners: dict[str, str]


def _parts(quantized: Seq2SeqModel, models: dict[Path, ir.Model], record: QuantizationRecord | None) -> list[_Part]:
    left, parts = list(record.layers) if record else [], list[_Part]()
    for graph in (models[path].graph for path in (quantized.graphs.encoder, quantized.graphs.decoder) if record):
        names = {node.name for node in graph.all_nodes()}
        # A decoder's layer with the name of one of the encoder's is recorded with a prefix.
        own = {one.name.removeprefix("decoder/") if parts and one.name not in names else one.name: one for one in left}
        own = {name: layer for name, layer in own.items() if parts or name in names}
        left = [layer for layer in left if layer.name not in own]
        parts.append(_Part(own, layer_owners(graph, own)))
    return parts


def _layers(parts: list[_Part], kernels: list[list[KernelRun]]) -> Iterator[LayerComparison]:
    """With the kernels of the encoder and of the first step, which runs every layer of the decoder."""
    if not parts:
        yield from kernels_as_layers([*kernels[0], *kernels[1]])
    for part, runs in zip(parts, kernels, strict=False):
        owners = {name: part.layers[owner].name for name, owner in part.owners.items()}
        yield from recorded_layers(part.layers.values(), owners, runs)


def _count_weights(before: dict[Path, ir.Model], after: dict[Path, ir.Model]) -> WeightCount | None:
    if len(before) != len(after):
        return None
    counts = list(map(count_weights, before.values(), after.values()))
    in_float = sorted((held for count in counts for held in count.in_float), key=lambda held: -held.count)
    return replace(counts[0], total=sum(count.total for count in counts), in_float=tuple(in_float))
