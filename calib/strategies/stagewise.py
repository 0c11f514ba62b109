"""The strategy for a model that is too large to run for each candidate: Hessians stage by stage, and a greedy fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort
from threadpoolctl import threadpool_limits

from calib.collect.hessian_file import (
    MatrixStatistics,
    digests,
    keep_hessians,
    load_statistics,
    save_statistics,
    summarize,
)
from calib.collect.hessians import Runs, collect_hessians
from calib.collect.statistics import Origin
from calib.collect.summary import Summary
from calib.data.dataset import Dataset, Feed, Sample
from calib.errors import InputError
from calib.files import sha256
from calib.graph.matrices import MatrixGraph
from calib.job import Job, because
from calib.plan.matrix_plan import MatrixPlan, load_plan, save_plan
from calib.progress import silent
from calib.rewrite.matrices import with_matrices
from calib.runtime.machine import usable_cores
from calib.scratch import Scratch
from calib.search.divergence import measure_sensitivity
from calib.search.greedy import GreedyFit, SizeOf
from calib.strategies.float_model import FloatModel, check_origin
from calib.strategies.matrix_record import layer_plan, record_of
from calib.strategies.samples import Samples
from calib.strategies.strategy import Planned
from calib.targets.table import TARGETS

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
# By effort: the rows that Hessians are summed over, of which 8 bits need only half, and those that are probed.
_SUMMED_ROWS = {"fast": 4096, "default": 16384, "max": 65536}
_PROBED_ROWS = {"fast": 192, "default": 384, "max": 1536}


@dataclass(frozen=True)
class Runnable:
    """A prepared graph, and all that the strategy knows of how it is called."""

    graph: MatrixGraph
    rows: Callable[[Feed], int]
    """How many a sample brings."""
    runs: Callable[[Sequence[Feed], int], Runs]
    """For some samples, with about so many rows in its probes."""


class Stagewise:
    def __init__(self, source: FloatModel, prepare: Callable[[], Runnable], job: Job, size_of: SizeOf) -> None:
        check_honoured(job)
        self._source, self._prepare, self._job, self._size_of = source, prepare, job, size_of

    def search(self, samples: Samples) -> Planned:
        runnable = self._prepare()
        fit = self._fit(runnable.graph, origin_of(self._source))
        _check_runtime(fit)
        is_narrow = fit.must_mix or any(form.bits < 8 for form in fit.usual.values())
        rows = _SUMMED_ROWS[self._job.options.effort] // (1 if is_narrow else 2)
        feeds = [sample.feed for sample in self._first(samples.calibration, runnable, rows)]
        return planned(runnable.graph, fitted(fit, runnable, feeds, self._job), len(feeds), samples)

    def follow(self, plan: Path, samples: Samples | None) -> Planned:
        graph, check = self._prepare().graph, partial(check_origin, own=origin_of(self._source), path=plan)
        return planned(graph, load_plan(plan, graph.matrices, check), 0, samples)

    def from_statistics(self, path: Path) -> Planned:
        collected, origin, most = load_statistics(path), origin_of(self._source), self._job.thresholds.max_size
        check_origin(collected.origin, origin, path)
        graph = self._prepare().graph
        if _widths(graph) != collected.widths:
            raise InputError(path, "it lacks tensors that this model needs", "Make it again with `calib collect`.")
        with threadpool_limits(1):
            plan = self._fit(graph, origin).plan(
                collected.hessians, lambda _: collected.sensitivity, usable_cores(), silent
            )
        result = planned(graph, plan, 0)
        if most is not None and (size := self._size_of(result.build())) > most:
            cause = f"with these options the model takes at least {size:,} bytes"
            raise InputError("--max-size", cause, "Allow that much, or exclude fewer layers.")
        return result

    def collect(self, samples: Dataset, output: Path, shard: tuple[int, int]) -> Summary:
        job, runnable, (index, count) = self._job, self._prepare(), shard
        graph, chosen = runnable.graph, self._first(samples, runnable, _SUMMED_ROWS["default"])
        if len(chosen) < count:
            raise InputError("--shard", f"the data has only {len(chosen):,} passages", "Use fewer shards.")
        chosen = chosen[index::count]
        runs = runnable.runs([sample.feed for sample in chosen], _PROBED_ROWS["default"] // count)
        with Scratch(output.parent) as scratch, threadpool_limits(1):
            hessians = keep_hessians(collect_hessians(graph, runs, job.machine, job.progress), runs.rows, scratch)
            sensitivity = measure_sensitivity(graph, runs, hessians, job.machine, job.progress, graph.matrices)
            found = MatrixStatistics(origin_of(self._source), digests(chosen), _widths(graph), hessians, sensitivity)
            save_statistics(found, output)
            return summarize(found)

    def _fit(self, graph: MatrixGraph, origin: Origin) -> GreedyFit:
        return GreedyFit(graph, origin, self._job.options, self._job.thresholds, self._size_of)

    def _first(self, samples: Dataset, runnable: Runnable, rows: int) -> list[Sample]:
        """As many as --limit says, or else those that hold so many rows between them."""
        every, limit = list(samples), self._job.data_options.limit
        enough = int(np.searchsorted(np.cumsum([runnable.rows(sample.feed) for sample in every]), rows)) + 1
        return every[: enough if limit is None else limit or None]


def fitted(fit: GreedyFit, runnable: Runnable, feeds: Sequence[Feed], job: Job) -> MatrixPlan:
    graph, runs = runnable.graph, runnable.runs(feeds, _PROBED_ROWS[job.options.effort])
    # The threads are ours, and one BLAS thread gives the same sums on any number of cores.
    with Scratch(job.output and job.output.parent) as scratch, threadpool_limits(1):
        hessians = keep_hessians(collect_hessians(graph, runs, job.machine, job.progress), runs.rows, scratch)
        sensitivity_of = partial(measure_sensitivity, graph, runs, hessians, job.machine, job.progress)
        return fit.plan(hessians, sensitivity_of, job.machine.threads, job.progress)


def planned(graph: MatrixGraph, plan: MatrixPlan, used: int, samples: Samples | None = None) -> Planned:
    """The first `used` samples were calibrated on, and the gate may draw on the others."""
    layers, record = {name: layer_plan(plan, name) for name in plan.reasons}, record_of(plan, graph.matrices, used)
    gated = samples.thinned(range(used), range(used, len(samples.calibration))).gated if samples else None
    return Planned(
        lambda: {graph.path: with_matrices(graph, plan)}, partial(save_plan, plan), layers, record.notes, record, gated
    )


def origin_of(source: FloatModel) -> Origin:
    return Origin(source.path.name, sha256(source.files), simplified=False)


def check_honoured(job: Job) -> None:
    job.refuse(REFUSALS)
    options = job.options
    for weights in {options.weights, *(rule.weights for rule in options.rules)} - {None, "int8", "int4"}:
        raise InputError("--weights", f"a language model cannot have {weights}", "Choose int8 or int4.")
    if not TARGETS[options.target].has_runtime_ops:
        cause = f"language models are written with ONNX Runtime's own ops, which {options.target} lacks"
        fix = f"Choose from {', '.join(name for name, target in TARGETS.items() if target.has_runtime_ops)}."
        raise InputError("--target", cause, fix)


def _check_runtime(fit: GreedyFit) -> None:
    """The gate would only find out after all the work."""
    is_old = tuple(map(int, ort.__version__.split(".")[:2])) < (1, 23)
    if is_old and any(form.scales_blocks and form.bits == 8 for form in fit.usual.values()):
        cause = f"version {ort.__version__} cannot run 8-bit weights in blocks"
        raise InputError("onnxruntime", cause, "Install 1.23 or newer, or leave out --block-size.")


def _widths(graph: MatrixGraph) -> dict[str, int]:
    return {matrix.source: matrix.shape[1] for matrix in graph.matrices if matrix.product}
