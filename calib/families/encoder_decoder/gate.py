"""How two encoder-decoders are driven, for the gate."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from calib.compare.accuracy import Measurement
from calib.compare.layers.forms import RecordedLayers
from calib.compare.opened import OpenedModels
from calib.compare.sequences import FORCED_STEPS, Driver, SequenceComparer, Workload
from calib.compare.shipping import Shipping
from calib.data.dataset import Dataset, Sample
from calib.families.encoder_decoder.generation import Generation
from calib.families.encoder_decoder.joined import CLASH_PREFIX, force_tokens, join_files
from calib.families.encoder_decoder.model import Seq2SeqModel
from calib.families.encoder_decoder.search import range_for_each_token
from calib.families.encoder_decoder.system import System
from calib.families.family import Measured
from calib.folders.tokenizer import Tokenizer
from calib.job import Job
from calib.objective.checks import check_metric
from calib.objective.expected import Array, Outputs
from calib.objective.metric import Metric, Prediction
from calib.objective.results import MetricResult
from calib.objective.tasks.generated_text import FOLLOWED, TEXT, GeneratedText, WrittenTexts
from calib.record import QuantizationRecord


def compare_systems(
    source: Seq2SeqModel,
    generation: Generation,
    tokenizer: Tokenizer,
    job: Job,
    quantized: Seq2SeqModel,
    shown_path: Path,
    samples: Dataset,
    record: QuantizationRecord | None,
) -> Measured:
    """The generation config and the tokenizer are the float folder's, so that only the graphs differ."""
    job.progress("Timing both models", 0, None)
    graphs, options = quantized.take(), job.compare_options
    opened = OpenedModels.of(source.folder.root, source.take(), shown_path, graphs)
    layers = RecordedLayers(record, [model.graph for model in graphs.values()][:2], CLASH_PREFIX)
    reference, plain = (model.system(generation, job.machine.provider) for model in (source, quantized))
    encoder, *decoders = (Shipping(*one).runner for one in zip(graphs.values(), plain.runners, strict=True))
    del graphs
    task = GeneratedText(job.thresholds, partial(_text, tokenizer, generation))
    driver = SystemDriver(reference, replace(plain, encoder=encoder, decoders=decoders), task)
    comparer = SequenceComparer(driver, job.thresholds, options, job.machine, job.progress)
    comparison, checks, found = comparer.compare(opened, layers, samples)
    (written,) = found.assessment.notes
    metric = _metric(Metric(options.metric), found, written) if options.metric else None
    warnings = (*generation.notes, *comparison.warnings, *_warnings(generation, written))
    checks += tuple(check_metric(metric, job.thresholds)) if metric else ()
    return Measured(replace(comparison, metric=metric, warnings=warnings), checks)


class SystemDriver(Driver):
    timed_work = "text"

    def __init__(self, reference: System, candidate: System, task: GeneratedText) -> None:
        self._reference, self._candidate, self.task = reference, candidate, task
        self.logits = reference.wirings[0].interface.logits

    def outputs(self, sample: Sample) -> tuple[Outputs, Outputs]:
        wanted, free = list(self._reference.valid_steps(sample)), list(self._candidate.steps(sample))
        is_same = [step.read for step in wanted] == [step.read for step in free]
        followed = free if is_same else list(self._candidate.steps(sample, wanted))
        is_valid = all(one.token is not None and one.scores.shape == wanted[0].scores.shape for one in free + followed)
        before, after = ([step.token for step in steps if step.token is not None] for steps in (wanted, free))
        expected = {TEXT: before, FOLLOWED: np.array([step.scores for step in wanted])}
        return expected, {TEXT: after, FOLLOWED: np.array([step.scores for step in followed]) if is_valid else None}

    def workloads(self, samples: Sequence[Sample]) -> Sequence[Workload]:
        return [text_workload(self._reference, self._candidate, samples)]

    def forced(self, samples: Sequence[Sample]) -> list[Sample]:
        """Inputs are padded with zeros, which a mask takes for padding too."""
        shapes = {name: np.max([one.feed[name].shape for one in samples], 0) for name in samples[0].feed}

        def padded(name: str, array: Array) -> Array:
            return np.pad(array, [(0, more) for more in shapes[name] - array.shape]) if array.ndim else array

        alike = (Sample(one.name, {name: padded(name, array) for name, array in one.feed.items()}) for one in samples)
        return [self._reference.with_own_tokens(sample, FORCED_STEPS) for sample in alike]

    def forced_logits(self, sample: Sample, *, quantized: bool) -> Array:
        return (self._candidate if quantized else self._reference).forced_logits(sample)

    def traced(self, samples: Dataset) -> tuple[ir.Model, ir.Model, Dataset]:
        before, after = map(join_files, (self._reference, self._candidate))
        range_for_each_token(after.model, after.stepped)
        fed = samples.mapped(lambda one: before.fed(one, force_tokens(self._reference, one).read))
        return before.model, after.model, fed


def text_workload(reference: System, candidate: System, samples: Sequence[Sample]) -> Workload:
    """Both are timed for texts as long as the float system's."""
    lengths = [sum(1 for _ in reference.steps(sample)) for sample in samples]
    before, after = (list(map(system.typical_calls, samples, lengths)) for system in (reference, candidate))
    return Workload(before, after)


def _text(tokenizer: Tokenizer, generation: Generation, tokens: list[int]) -> str:
    return tokenizer.decode([token for token in tokens if token not in generation.stops], special=False).strip()


def _metric(metric: Metric, found: Measurement, written: Sequence[WrittenTexts]) -> MetricResult:
    def prediction(sample: Sample, one: WrittenTexts, *, quantized: bool) -> Prediction:
        before, after = ({TEXT: np.array(text, object)} for text in (one.float_text, one.quantized_text))
        return Prediction.of(sample, after if quantized else before, partial(dict, before))

    scores = (metric.score(map(partial(prediction, quantized=side), found.drawn, written)) for side in (False, True))
    return MetricResult(metric.name, *scores)


def _warnings(generation: Generation, written: Sequence[WrittenTexts]) -> Iterator[str]:
    if cut := [one.sample for one in written if generation.stops.isdisjoint(one.float_tokens)]:
        most = generation.most_tokens
        yield f"The float model's text was cut at {most} tokens for {len(cut):,} samples, first {cut[0]}."
    if all(len(one.float_tokens) == 1 for one in written):
        yield "Every text ended at its first token, so no later step was measured."
    if any(not isinstance(one.label, str | None) for one in written):
        yield "Some labels are not texts, so they were left out of the error rates."
