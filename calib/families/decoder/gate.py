"""How two decoders are driven, for the gate."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np
import onnx_ir as ir

from calib.compare.layers.forms import RecordedLayers
from calib.compare.opened import OpenedModels
from calib.compare.sequences import FORCED_STEPS, Driver, SequenceComparer, Workload
from calib.data.dataset import Dataset, Sample
from calib.decoding.driver import Continuation, Decoder, TextSoFar
from calib.decoding.interface import read_interface
from calib.decoding.passages import Passage, PassageReader, passages_of
from calib.errors import InputError
from calib.families.family import Measured
from calib.files import total_size
from calib.folders.layout import ModelFolder, read_json
from calib.folders.tokenizer import Tokens
from calib.graph.files import load_model
from calib.job import Job
from calib.objective.expected import Array, Outputs
from calib.objective.tasks.next_token import PROMPT, SCORED, STEPPED, WRITTEN, NextToken
from calib.output.destination import QuantizedModel
from calib.record import QuantizationRecord
from calib.runtime.workers import map_threads
from calib.strategies.float_model import FloatModel

# Decoding is slow, so of one draw only this many passages are continued, and just far enough for a loop to show.
_CONTINUED_PASSAGES, _STEPS = 32, 24
# One in so many is continued from its middle, where the cache is long.
_LONG_PROMPTS = 4
# The prompts of a batch have at most so many passages' logits, which is less than a thread holds to score one.
_BATCHED_CONTEXTS, _TRIAL_TOKENS = 2, 3
_TIMED_TOKENS, _TIMED_STEPS = 128, 8
# Enough for a token to have some context, in the check of batches and in the tracing of layers.
_SHORT_TOKENS = 48
# A product that the float model lacks, with no more values than this, mixes channels and is no layer.
_MIXER_VALUES = 256 * 256
# Their constants are sines and cosines, not weights.
_ROTARY_OPS = ("GroupQueryAttention", "RotaryEmbedding")
# Each thread holds a passage's logits a few times over. Together they may take this much, and half the model's size.
_THREADS_BYTES, _BYTES_PER_LOGIT = 400_000_000, 12


def compare_decoders(
    source: FloatModel,
    folder: ModelFolder,
    reader: PassageReader,
    job: Job,
    quantized: QuantizedModel,
    text: Dataset,
    record: QuantizationRecord | None,
) -> Measured:
    job.progress("Timing both models", 0, None)
    before, after, own, shown_path = source.take(), load_model(quantized.graph), quantized.folder, quantized.shown_path
    configs = own if own and (own.config or own.genai) else folder
    reference, candidate = (
        Decoder.of(path, shown, read_interface(described, shown, model.graph), job.machine.provider)
        for path, shown, described, model in (
            (source.path, source.path, folder, before),
            (quantized.graph, shown_path, configs, after),
        )
    )
    opened = _opened(OpenedModels.of(folder.root, {source.path: before}, shown_path, {quantized.graph: after}), before)
    layers = RecordedLayers(record, [after.graph])
    del before, after
    ends = read_json(folder.root / "generation_config.json").get("eos_token_id", folder.setting("eos_token_id"))
    task = NextToken(reference.interface.logits, job.thresholds, reader.tokenizer.decode)
    longest = max((passage.tokens for passage in passages_of(text)), key=len)
    driver = DecoderDriver(reference, candidate, task, ends if isinstance(ends, list) else [ends], reader, longest)
    room = (_THREADS_BYTES + total_size(source.files) // 2) // (_BYTES_PER_LOGIT * driver.vocabulary * len(longest))
    machine = replace(job.machine, threads=min(job.machine.threads, max(1, room)))
    comparer = SequenceComparer(driver, job.thresholds, job.compare_options, machine, job.progress)
    return Measured(*comparer.compare(opened, layers, text)[:2])


def _opened(opened: OpenedModels, original: ir.Model) -> OpenedModels:
    assert opened.weights is not None
    names = {node.name for node in original.graph.all_nodes()}
    in_float = (held for held in opened.weights.in_float if held.node in names or held.count > _MIXER_VALUES)
    weights = replace(opened.weights, in_float=tuple(held for held in in_float if held.op_type not in _ROTARY_OPS))
    return replace(opened, weights=weights)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Continued(Passage):
    wanted: Continuation
    """What the float model writes after the prompt."""


class DecoderDriver(Driver):
    timed_work = "token"

    def __init__(
        self,
        reference: Decoder,
        candidate: Decoder,
        task: NextToken,
        stops: Collection[int],
        reader: PassageReader,
        longest: Tokens,
    ) -> None:
        self._reference, self._candidate, self.task, self.logits = reference, candidate, task, task.output
        self._stops, self._context, self._timed = stops, reader.context, longest[:_TIMED_TOKENS]
        shapes = [TextSoFar(decoder).step(longest[:2]).shape for decoder in (reference, candidate)]
        self.vocabulary = shapes[0][1]
        if shapes[1][1] != self.vocabulary:
            cause = f"it scores {shapes[1][1]:,} tokens, and the float model {self.vocabulary:,}"
            raise InputError(candidate.shown_path, cause, "Give a quantized form of the same model.")
        # Even a float model may give other logits in steps than in a prompt, so both are run alike.
        self._scores = Decoder.scores if all(rows == 2 for rows, _ in shapes) else Decoder.stepped_scores
        is_batched = reference.interface.caches and reference.takes_batches(longest[:_TRIAL_TOKENS])
        self._batched_tokens = _BATCHED_CONTEXTS * len(longest) if is_batched else 0

    def drawn(self, samples: Dataset, threads: int) -> Iterator[Sample]:
        """Some passages come with the float model's continuation.

        A step reads all the weights for one token, so the float model continues prompts of one length together.
        """
        passages, groups = passages_of(samples), dict[int, list[list[Passage]]]()
        for count, one in enumerate(passages[:: -(-len(passages) // _CONTINUED_PASSAGES)], 1):
            is_long = count % _LONG_PROMPTS == 0 and self._candidate.interface.caches
            length = max(one.prompt, one.first_scored if is_long else 0)
            alike = groups.setdefault(length, [])
            if not alike or (len(alike[-1]) + 1) * length > self._batched_tokens:
                alike.append([])
            alike[-1].append(replace(one, prompt=length))

        def continued(batch: list[Passage]) -> list[_Continued]:
            prompts = np.stack([one.tokens[: one.prompt] for one in batch])
            texts = TextSoFar(self._reference).continued(prompts, self._most_steps(prompts[0]), self._stops)
            return [_Continued(**vars(one), wanted=text) for one, text in zip(batch, texts, strict=True)]

        found = map_threads(continued, chain.from_iterable(groups.values()), threads)
        by_feed = {id(one.feed): one for one in chain.from_iterable(found)}
        yield from (by_feed.pop(id(one.feed), one) for one in passages)

    def digest(self, sample: Sample) -> bytes:
        return _tokens(sample).tobytes()

    def outputs(self, sample: Sample) -> tuple[Outputs, Outputs]:
        assert isinstance(sample, Passage)
        tokens, first = sample.tokens, sample.first_scored
        expected = self._scores(self._reference, tokens, first)[:-1].copy()
        if tokens.max() >= expected.shape[1] or not np.isfinite(expected.max(1)).all():
            cause = f"it gives no valid logits for {sample.name}"
            raise InputError(self._reference.shown_path, cause, "Check the model, and that the tokenizer is its own.")
        wanted, got = self._followed(sample) if isinstance(sample, _Continued) else ({}, {})
        return {SCORED: expected, **wanted}, {SCORED: self._scores(self._candidate, tokens, first)[:-1], **got}

    def _most_steps(self, prompt: Tokens) -> int:
        return min(_STEPS, self._context - len(prompt))

    def _followed(self, passage: _Continued) -> tuple[Outputs, Outputs]:
        """The quantized model follows the float one's steps, and goes its own way from its first other pick."""
        prompt, wanted, text = passage.tokens[: passage.prompt], passage.wanted.tokens, TextSoFar(self._candidate)
        outputs, most = {PROMPT: prompt.tolist(), WRITTEN: wanted}, self._most_steps(prompt)
        if not self._candidate.interface.caches:
            return outputs, {WRITTEN: text.continued(prompt[None], most, self._stops)[0].tokens}
        actual, written = [], wanted
        for step, read in enumerate([prompt, *np.array(wanted)[:-1, None]]):
            actual.append(text.step(read)[-1].copy())
            if (pick := int(actual[-1].argmax())) != wanted[step] and written is wanted:
                left = 0 if pick in self._stops else most - step - 1
                written = [
                    *wanted[:step],
                    pick,
                    *replace(text).continued(np.array([[pick]]), left, self._stops)[0].tokens,
                ]
        return {**outputs, STEPPED: np.array(passage.wanted.logits)}, {WRITTEN: written, STEPPED: np.array(actual)}

    def workloads(self, samples: Sequence[Sample]) -> Sequence[Workload]:
        """A step with three quarters of the prompt in the cache, and then the whole prompt."""
        prompt, decoders = self._timed, (self._reference, self._candidate)
        read, steps = len(prompt) * 3 // 4, []
        for so_far in map(TextSoFar, decoders):
            so_far.step(prompt[:read])
            steps.append([[so_far.call(np.array([token]))] for token in prompt[read:][:_TIMED_STEPS]])
        before, after = ([[TextSoFar(decoder).call(prompt)]] for decoder in decoders)
        return Workload(steps[0], steps[1], "Decoding speed"), Workload(before, after, "Prompt speed", len(prompt))

    def forced(self, samples: Sequence[Sample]) -> list[Sample]:
        length = min(_SHORT_TOKENS, *(len(_tokens(one)) for one in samples))
        return [Sample(one.name, {"tokens": _tokens(one)[None, :length]}) for one in samples]

    def forced_logits(self, sample: Sample, *, quantized: bool) -> Array:
        tokens = _tokens(sample)
        first = max(tokens.shape[1] - FORCED_STEPS, 1)
        return (self._candidate if quantized else self._reference).stepped_scores(tokens, first)

    def traced(self, samples: Dataset) -> tuple[ir.Model, ir.Model, Dataset]:
        before, after = (one.runner.source for one in (self._reference, self._candidate))
        assert isinstance(before, Path) and isinstance(after, Path)

        def fed(sample: Sample) -> Sample:
            return replace(TextSoFar(self._reference).call(_tokens(sample)[:_SHORT_TOKENS]).sample, name=sample.name)

        return load_model(before), load_model(after), samples.mapped(fed)


def _tokens(sample: Sample) -> Tokens:
    (tokens,) = sample.feed.values()
    return tokens
