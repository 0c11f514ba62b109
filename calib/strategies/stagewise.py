"""The strategy for a model that is too large to run for each candidate: Hessians stage by stage, and a greedy fit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx_ir as ir
import onnxruntime as ort
from threadpoolctl import threadpool_limits

from calib.collect.summary import Summary
from calib.data.dataset import Dataset
from calib.decoding.passages import Passage, passages_of, shuffled, within
from calib.errors import InputError
from calib.files import sha256
from calib.folders.layout import ModelFolder
from calib.job import Job, because
from calib.language.encode import Weights, worth_rotating
from calib.language.hessians import text_hessians
from calib.language.matrices import Matrix
from calib.language.plan import Plan, load_plan, save_plan
from calib.language.planner import Measurements, Planner, describe
from calib.language.prepared import PreparedDecoder, checked, prepare_decoder
from calib.language.recipe import EFFORTS, USUAL_BLOCK, Effort, check_honoured, in_blocks
from calib.language.rewrite import rewrite
from calib.language.sensitivity import measure_sensitivity
from calib.language.statistics import (
    Source,
    Statistics,
    digests,
    keep_hessians,
    load_statistics,
    save_statistics,
    summarize,
)
from calib.plan.model import LayerPlan
from calib.progress import Progress, silent
from calib.record import LayerRecord, QuantizationRecord
from calib.runtime.machine import Machine, usable_cores
from calib.scratch import Scratch
from calib.strategies.float_model import FloatModel
from calib.strategies.samples import Samples
from calib.strategies.strategy import Planned

REFUSALS = {
    **because("each token gets its range at run time, so none is chosen", "method", "ranges", "scheme", "activations"),
    **because("one scale for a whole matrix spoils a language model", "per_tensor"),
    **because("its inputs are tokens, and its attention needs floats", "io", "integer_only"),
    **because("only ONNX Runtime's own ops multiply its weights quickly", "standard_ops"),
    **because("its weights are always safe on x86 without VNNI", "portable"),
    **because("its Hessians are sums over all tokens, so there are no batches", "batch_size"),
    **because("no candidate is run, so there is no search to steer", "aim", "optimize", "profile", "cache"),
    **because("no checkpoint is kept of its Hessians", "resume", fix="Collect in shards instead."),
    **because("calib cannot write a language model in float16", "float_type"),
}


class Stagewise:
    """`size_of` gives the bytes that some graphs take once they are written."""

    def __init__(
        self, source: FloatModel, folder: ModelFolder, job: Job, size_of: Callable[[Mapping[Path, ir.Model]], int]
    ) -> None:
        job.refuse(REFUSALS)
        check_honoured(job.options)
        self._source, self._folder, self._job, self._size_of = source, folder, job, size_of

    def search(self, samples: Samples) -> Planned:
        job, decoder = self._job, self.prepared()
        planner, effort = self._planner(decoder), EFFORTS[job.options.effort]
        _check_runtime(planner)
        tokens = effort.calibration_tokens // (1 if planner.may_use_4_bits else 2)
        passages = within(passages_of(samples.calibration), tokens, job.data_options.limit)
        with Scratch(job.output and job.output.parent) as scratch:
            blocked, probed = planner.blocked, planner.undecided
            measured = gather(decoder, passages, blocked, probed, effort, scratch, job.machine, job.progress)
            plan = planner.plan(self._identity(), measured, job.machine.threads, job.progress)
        return _planned(decoder, plan, samples, len(passages))

    def follow(self, plan: Path, samples: Samples | None) -> Planned:
        decoder = self.prepared()
        return _planned(decoder, load_plan(plan, self._identity(), decoder.matrices), samples, 0)

    def from_statistics(self, path: Path) -> Planned:
        collected, identity, most = load_statistics(path), self._identity(), self._job.thresholds.max_size
        collected.model.check(identity, path)
        decoder = self.prepared()
        if _widths(decoder) != collected.widths:
            raise InputError(path, "it lacks tensors that this model needs", "Make it again with `calib collect`.")
        planner = self._planner(decoder)
        with threadpool_limits(1):
            worth = worth_rotating(planner.blocked, collected.moments, usable_cores(), silent)
        measured = Measurements(collected.moments, worth, collected.sensitivity)
        planned = _planned(decoder, planner.plan(identity, measured, usable_cores(), silent), None, 0)
        if most is not None and (size := self._size_of(planned.build())) > most:
            cause = f"with these options the model takes at least {size:,} bytes"
            raise InputError("--max-size", cause, "Allow that much, or exclude fewer layers.")
        return planned

    def collect(self, samples: Dataset, output: Path, shard: tuple[int, int]) -> Summary:
        job, effort, (index, count) = self._job, EFFORTS["default"], shard
        passages = within(shuffled(passages_of(samples)), effort.calibration_tokens, job.data_options.limit)
        if len(passages) < count:
            raise InputError("--shard", f"the data has only {len(passages):,} passages", "Use fewer shards.")
        passages, effort = passages[index::count], replace(effort, probed_tokens=effort.probed_tokens // count)
        decoder = self.prepared()
        with Scratch(output.parent) as scratch:
            matrices = decoder.matrices
            found = gather(decoder, passages, matrices, matrices, effort, scratch, job.machine, job.progress)
            assert found.sensitivity is not None
            statistics = Statistics(
                self._identity(), digests(passages), _widths(decoder), found.moments, found.sensitivity
            )
            save_statistics(statistics, output)
            return summarize(statistics)

    def prepared(self) -> PreparedDecoder:
        return checked(prepare_decoder(self._folder, self._source.path, self._source.take()))

    def _planner(self, decoder: PreparedDecoder) -> Planner:
        def size_with(weights: Weights) -> int:
            return self._size_of(_built(decoder, weights))

        return Planner(decoder.matrices, self._job.options, self._job.thresholds.max_size, size_with)

    def _identity(self) -> Source:
        return Source(self._source.path.name, sha256(self._source.files))


def _built(decoder: PreparedDecoder, weights: Weights) -> dict[Path, ir.Model]:
    return {decoder.path: rewrite(decoder, weights)}


def _planned(decoder: PreparedDecoder, plan: Plan, samples: Samples | None, used: int) -> Planned:
    """The first `used` passages were calibrated on, and the gate may draw on the others."""
    layers = {
        name: LayerPlan(choice.form, "qasymmu8", choice.weights, choice.block_size, reason=choice.reason)
        for name, choice in plan.layers.items()
    }
    record = layer_records(plan, {matrix.name: matrix.nodes[0].op_type for matrix in decoder.matrices}, used)
    gated = samples.thinned(range(used), range(used, len(samples.calibration))).gated if samples else None
    return Planned(
        partial(_built, decoder, plan.weights), partial(save_plan, plan), layers, record.notes, record, gated
    )


def gather(
    decoder: PreparedDecoder,
    passages: Sequence[Passage],
    blocked: list[Matrix],
    probed: list[Matrix],
    effort: Effort,
    scratch: Path,
    machine: Machine,
    progress: Progress,
) -> Measurements:
    """`blocked` are the matrices to try a rotation for, and `probed` those to measure the sensitivity of."""
    tokens, sensitivity = sum(len(passage.tokens) for passage in passages), None
    with threadpool_limits(1):
        moments = keep_hessians(text_hessians(decoder, passages, machine, progress), tokens, scratch)
        worth = worth_rotating(blocked, moments, machine.threads, progress)
        if probed:
            formats, tokens = {m.name: in_blocks(m, 4, USUAL_BLOCK) for m in probed}, effort.probed_tokens
            sensitivity = measure_sensitivity(decoder, formats, worth, moments, passages, tokens, machine, progress)
    return Measurements(moments, worth, sensitivity)


def layer_records(plan: Plan, op_types: dict[str, str], passages: int) -> QuantizationRecord:
    layers = []
    for name, choice in plan.layers.items():
        rounded = plan.weights.rounded.get(name)
        reason = "; ".join(filter(None, [str(rounded.format) if rounded else "", choice.reason]))
        layers.append(LayerRecord(name, op_types[name], choice.form.value, reason))
    return QuantizationRecord(
        layers=tuple(layers),
        tensors=(),
        calibration_samples=passages,
        batch_count=passages,
        batch_names={},
        outliers=(),
        method="gptq",
        failure=None,
        notes=(*plan.notes, *describe(plan)),
    )


def _check_runtime(planner: Planner) -> None:
    """The gate would only find out after all the work."""
    if planner.needs_newer_kernels and tuple(map(int, ort.__version__.split(".")[:2])) < (1, 23):
        cause = f"version {ort.__version__} cannot run 8-bit weights in blocks"
        raise InputError("onnxruntime", cause, "Install 1.23 or newer, or leave out --max-size and --block-size.")


def _widths(decoder: PreparedDecoder) -> dict[str, int]:
    return {matrix.source: matrix.shape[1] for matrix in decoder.matrices if matrix.product}
