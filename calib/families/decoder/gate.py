"""Measuring two decoders on a text."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from pathlib import Path

from calib.compare.layers.forms import kernels_as_layers, layer_owners, recorded_layers
from calib.compare.models import summary_of
from calib.compare.results import Comparison, WeightCount
from calib.compare.serving import serving_notes, timed_threads
from calib.compare.timing import BusyWatch, kernel_uses
from calib.compare.weights import count_weights
from calib.data.dataset import Dataset
from calib.decoding.driver import Decoder
from calib.decoding.interface import Interface, read_interface
from calib.decoding.passages import Passage, PassageReader, passages_of
from calib.families.decoder import verdict
from calib.families.decoder.measure import Pair, Scores, score_passages
from calib.families.decoder.speed import measure_speeds, on_threads, profile_step
from calib.families.family import Measured
from calib.files import total_size
from calib.folders.layout import ModelFolder, read_json
from calib.graph.files import load_model, model_files
from calib.job import Job
from calib.objective.check import needs_more_samples
from calib.objective.results import Example, TaskResult
from calib.objective.tasks.words import text_example
from calib.output.destination import QuantizedModel
from calib.record import QuantizationRecord
from calib.runtime.machine import CPU_PROVIDER
from calib.runtime.providers import resolve_provider
from calib.runtime.session import pack
from calib.strategies.float_model import FloatModel

_SAME_FILE = "The two graphs are the same file, byte for byte, so nothing quantized was measured."
_EXAMPLES, _TITLE_CHARACTERS = 3, 160
# A product that the float model lacks, with no more values than this, mixes channels and is no layer.
_MIXER_VALUES = 256 * 256
# Their constants are sines and cosines, not weights.
_ROTARY_OPS = ("GroupQueryAttention", "RotaryEmbedding")
# Each thread holds a passage's logits a few times over. Together they may take this much, and half the model's size.
_THREADS_BYTES, _BYTES_PER_LOGIT = 400_000_000, 12


@dataclass(frozen=True)
class DecoderGate:
    source: FloatModel
    folder: ModelFolder
    interface: Interface
    reader: PassageReader
    job: Job

    def measure(self, quantized: QuantizedModel, text: Dataset, record: QuantizationRecord | None) -> Measured:
        source, machine, options = self.source, self.job.machine, self.job.compare_options
        self.job.progress("Timing both models", 0, None)
        candidate, files, weights, owners = self._open(quantized, record)
        reference = Decoder(source.path, source.path, self.interface, machine.provider)
        longest = max((passage.tokens for passage in passages_of(text)), key=len)
        vocabulary = reference.scores(longest[:1], 0).shape[1]
        kernels = profile_step(candidate, longest)
        with on_threads((reference, candidate), timed_threads(options)):
            watch = BusyWatch()
            prompt, decoding = measure_speeds(reference, candidate, longest)
            was_busy = watch.was_busy() and resolve_provider(machine.provider) == CPU_PROVIDER
        room = (_THREADS_BYTES + total_size(source.files) // 2) // (_BYTES_PER_LOGIT * vocabulary * len(longest))
        pair, machine = self._pair(reference, candidate), replace(machine, threads=min(machine.threads, max(1, room)))
        passages, scores = list[Passage](), list[Scores]()
        for more in map(passages_of, text.draws()):
            passages += more
            scores += score_passages(pair, more, machine, self.job.progress)
            quality = verdict.assess(scores)
            if not needs_more_samples(checks := [*verdict.check_quality(quality, self.job.thresholds)]):
                break
        reason, examples = "the folder holds a decoder that predicts the next token", _examples(self.reader, scores)
        figures = verdict.figures(quality, prompt, decoding)
        before = summary_of(self.folder.root, source.files, 1000 / decoding.float_rate)
        after = summary_of(quantized.shown_path, files, 1000 / decoding.rate)
        comparison = Comparison(
            float_model=before,
            quantized_model=after,
            speedup=decoding.speedup,
            samples=len(passages),
            samples_sha256=hashlib.sha256(b"".join(passage.tokens.tobytes() for passage in passages)).hexdigest(),
            outputs=(),
            accuracy=None,
            metric=None,
            ports=(),
            kernels=kernel_uses(kernels),
            layers=tuple(recorded_layers(record.layers, owners, kernels) if record else kernels_as_layers(kernels)),
            layers_note="A language model is judged by its predictions, so its layers' errors are not traced.",
            warnings=(*[_SAME_FILE] * (before.sha256 == after.sha256), *serving_notes(options)),
            tasks=(TaskResult(verdict.TASK, (self.interface.logits,), reason, figures, tuple(examples)),),
            weights=weights,
            machine_was_busy=was_busy,
            timed_threads=timed_threads(options),
            timed_work="token",
        )
        return Measured(comparison, checks)

    def _open(
        self, quantized: QuantizedModel, record: QuantizationRecord | None
    ) -> tuple[Decoder, list[Path], WeightCount, dict[str, str]]:
        graph, shown_path, own = quantized.graph, quantized.shown_path, quantized.folder
        model, original = load_model(graph), self.source.take()
        interface = read_interface(own if own and (own.config or own.genai) else self.folder, shown_path, model.graph)
        weights, names = count_weights(original, model), {node.name for node in original.graph.all_nodes()}
        in_float = (held for held in weights.in_float if held.node in names or held.count > _MIXER_VALUES)
        weights = replace(weights, in_float=tuple(held for held in in_float if held.op_type not in _ROTARY_OPS))
        owners = layer_owners(model.graph, {layer.name for layer in record.layers} if record else ())
        return (
            Decoder(graph, shown_path, interface, self.job.machine.provider),
            model_files(graph, model),
            weights,
            owners,
        )

    def _pair(self, reference: Decoder, candidate: Decoder) -> Pair:
        if self.job.machine.scheduler is not None:
            for decoder in (reference, candidate):
                assert isinstance(decoder.source, Path)
                decoder.source = pack(load_model(decoder.source))
        folder = self.folder
        ends = read_json(folder.root / "generation_config.json").get("eos_token_id", folder.setting("eos_token_id"))
        return Pair(reference, candidate, ends if isinstance(ends, list) else [ends], self.reader.context)


def _examples(reader: PassageReader, scores: Sequence[Scores]) -> Iterator[Example]:
    """Those whose continuations have least in common."""
    continued = [(one.prompt, one.continuations) for one in scores if one.continuations]
    continued.sort(key=lambda one: SequenceMatcher(None, one[1][0], one[1][1], autojunk=False).ratio())
    for prompt, texts in continued[:_EXAMPLES]:
        title = " ".join(reader.tokenizer.decode(prompt.tolist()).split())
        title = f"...{title[-_TITLE_CHARACTERS:]}" if len(title) > _TITLE_CHARACTERS else title
        yield text_example(title, *map(reader.tokenizer.decode, texts))
