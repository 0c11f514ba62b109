"""From two decoders and a text to a report with a verdict."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from pathlib import Path

from calib.compare.layers.forms import kernels_as_layers, layer_owners, recorded_layers
from calib.compare.results import Comparison, ModelSummary, WeightCount
from calib.compare.serving import serving_notes, timed_threads
from calib.compare.timing import BusyWatch, kernel_uses
from calib.compare.weights import count_weights
from calib.data.sampling import further_draws
from calib.decoding.driver import Decoder
from calib.decoding.interface import read_interface
from calib.decoding.passages import Passage, PassageReader
from calib.errors import InputError
from calib.families.decoder import verdict
from calib.families.decoder.measure import Pair, Scores, score_passages
from calib.families.decoder.speed import measure_speeds, on_threads, profile_step
from calib.files import sha256, total_size
from calib.folders.layout import ModelFolder, read_json
from calib.gate.baseline import Baseline, read_baseline
from calib.gate.verdict import run_gate
from calib.graph.files import load_model, model_files
from calib.jobs.folder_model import FolderModel
from calib.jobs.verify import environment
from calib.language.recipe import check_honoured
from calib.objective.check import needs_more_samples
from calib.objective.options import CompareOptions
from calib.objective.resolve import check_limit_names
from calib.objective.results import Example, TaskResult
from calib.objective.tasks.words import text_example
from calib.objective.thresholds import Thresholds
from calib.progress import Progress
from calib.record import QuantizationRecord
from calib.report.report import Report
from calib.runtime.cluster import check_reachable
from calib.runtime.machine import CPU_PROVIDER, Machine
from calib.runtime.providers import EXTRAS, resolve_provider
from calib.runtime.session import pack

_EXAMPLES, _TITLE_CHARACTERS = 3, 160
# A product that the float model lacks, with no more values than this, mixes channels and is no layer.
_MIXER_VALUES = 256 * 256
# Their constants are sines and cosines, not weights.
_ROTARY_OPS = ("GroupQueryAttention", "RotaryEmbedding")
# Each thread holds a passage's logits a few times over. Together they may take this much, and half the model's size.
_THREADS_BYTES, _BYTES_PER_LOGIT = 400_000_000, 12


@dataclass(frozen=True)
class Text:
    reader: PassageReader
    passages: list[Passage]
    measured_on: str
    spare: Sequence[Passage] = ()
    """Passages that nothing has seen, for a gate that is undecided."""

    def draws(self) -> Iterator[list[Passage]]:
        yield self.passages
        for positions in further_draws(len(self.passages), len(self.spare)):
            yield [self.spare[position] for position in positions]


@dataclass(frozen=True)
class Gate:
    thresholds: Thresholds
    options: CompareOptions
    machine: Machine
    progress: Progress
    notes: Sequence[str]

    def preflight(self) -> None:
        """Refuse, before any long work, a gate that could not be applied."""
        check_honoured(self.thresholds, self.options)
        check_limit_names(self.thresholds)
        self._baseline()
        if resolve_provider(self.machine.provider) in EXTRAS:
            raise InputError(
                "--provider", "a language model runs only on ONNX Runtime's own providers", "Leave it out."
            )
        check_reachable(self.machine)

    def verify(
        self,
        source: FolderModel,
        folder: ModelFolder,
        graph: Path,
        text: Text,
        record: QuantizationRecord | None,
        shown_path: Path,
    ) -> Report:
        """Load both graphs as their user would, measure and judge. `folder` has the configs of the quantized one."""
        self.progress("Timing both models", 0, None)
        candidate, files, weights, owners = self._open(source, folder, graph, shown_path, record)
        reference = Decoder(source.path, source.path, source.interface, self.machine.provider)
        longest = max((passage.tokens for passage in text.passages), key=len)
        vocabulary = reference.scores(longest[:1], 0).shape[1]
        kernels = profile_step(candidate, longest)
        with on_threads((reference, candidate), timed_threads(self.options)):
            watch = BusyWatch()
            prompt, decoding = measure_speeds(reference, candidate, longest)
            was_busy = watch.was_busy() and resolve_provider(self.machine.provider) == CPU_PROVIDER
        room = (_THREADS_BYTES + total_size(source.files) // 2) // (_BYTES_PER_LOGIT * vocabulary * len(longest))
        pair, machine = self._pair(source.folder, text, reference, candidate), self.machine
        machine, passages, scores = replace(machine, threads=min(machine.threads, max(1, room))), [], list[Scores]()
        for more in text.draws():
            passages += more
            scores += score_passages(pair, more, machine, self.progress)
            quality = verdict.assess(scores)
            if not needs_more_samples(accuracy := [*verdict.check_quality(quality, self.thresholds)]):
                break
        examples = tuple(_examples(text.reader, scores))

        reason = "the folder holds a decoder that predicts the next token"
        figures = verdict.figures(quality, prompt, decoding)
        comparison = Comparison(
            float_model=_summary(source.folder.root, source.files, decoding.float_rate),
            quantized_model=_summary(shown_path, files, decoding.rate),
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
            warnings=(),
            tasks=(TaskResult(verdict.TASK, (source.interface.logits,), reason, figures, examples),),
            weights=weights,
            machine_was_busy=was_busy,
            timed_threads=timed_threads(self.options),
            timed_work="token",
        )
        checks = run_gate(comparison, accuracy, self.thresholds, self._baseline())
        return Report(
            checks=checks,
            next_steps=(),
            warnings=tuple(dict.fromkeys([*self.notes, *self._warnings(comparison), *text.reader.warnings])),
            measured_on=text.measured_on,
            comparison=comparison,
            quantization=record,
            thresholds=self.thresholds,
            options=self.options,
            settings={},
            environment=environment(self.machine),
        )

    def _open(
        self, source: FolderModel, folder: ModelFolder, graph: Path, shown_path: Path, record: QuantizationRecord | None
    ) -> tuple[Decoder, list[Path], WeightCount, dict[str, str]]:
        model = load_model(graph)
        interface = read_interface(folder if folder.config or folder.genai else source.folder, shown_path, model.graph)
        original = source.take()
        weights, names = count_weights(original, model), {node.name for node in original.graph.all_nodes()}
        in_float = (held for held in weights.in_float if held.node in names or held.count > _MIXER_VALUES)
        weights = replace(weights, in_float=tuple(held for held in in_float if held.op_type not in _ROTARY_OPS))
        owners = layer_owners(model.graph, {layer.name for layer in record.layers} if record else ())
        return Decoder(graph, shown_path, interface, self.machine.provider), model_files(graph, model), weights, owners

    def _pair(self, folder: ModelFolder, text: Text, reference: Decoder, candidate: Decoder) -> Pair:
        if self.machine.scheduler is not None:
            for decoder in (reference, candidate):
                assert isinstance(decoder.source, Path)
                decoder.source = pack(load_model(decoder.source))
        ends = read_json(folder.root / "generation_config.json").get("eos_token_id", folder.setting("eos_token_id"))
        return Pair(reference, candidate, ends if isinstance(ends, list) else [ends], text.reader.context)

    def _warnings(self, comparison: Comparison) -> Iterator[str]:
        if comparison.float_model.sha256 == comparison.quantized_model.sha256:
            yield "The two graphs are the same file, byte for byte, so nothing quantized was measured."
        if (baseline := self._baseline()) and baseline.samples_sha256 != comparison.samples_sha256:
            yield "The baseline was measured on other text, so a difference may come from the data."
        yield from serving_notes(self.options)
        if self.options.layers not in (None, "off"):
            yield "--layers has no effect on a language model."

    def _baseline(self) -> Baseline | None:
        return read_baseline(Path(self.thresholds.baseline)) if self.thresholds.baseline else None


def _examples(reader: PassageReader, scores: Sequence[Scores]) -> Iterator[Example]:
    """Those whose continuations have least in common."""
    continued = [(one.prompt, one.continuations) for one in scores if one.continuations]
    continued.sort(key=lambda one: SequenceMatcher(None, one[1][0], one[1][1], autojunk=False).ratio())
    for prompt, texts in continued[:_EXAMPLES]:
        title = " ".join(reader.tokenizer.decode(prompt.tolist()).split())
        title = f"...{title[-_TITLE_CHARACTERS:]}" if len(title) > _TITLE_CHARACTERS else title
        yield text_example(title, *map(reader.tokenizer.decode, texts))


def _summary(path: Path, files: list[Path], tokens_a_second: float) -> ModelSummary:
    return ModelSummary(str(path), sha256(files), total_size(files), 1000 / tokens_a_second)
