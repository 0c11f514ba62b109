"""The strategy for a model that is too large to run for each candidate: Hessians stage by stage, and a greedy fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from calib.collect.cache import Cache
from calib.collect.hessian_file import (
    MatrixStatistics,
    digests,
    load_statistics,
    save_statistics,
    summarize,
)
from calib.collect.hessians import Runs
from calib.collect.statistics import Origin
from calib.collect.summary import Summary
from calib.data.dataset import Dataset, Feed, Sample
from calib.errors import InputError
from calib.files import sha256
from calib.graph.held import held_bytes
from calib.graph.matrices import MatrixGraph
from calib.job import Job, because
from calib.numerics.weights import FLOAT16
from calib.plan.matrix_plan import MatrixPlan, load_plan, save_plan
from calib.plan.server import Server
from calib.rewrite.matrices import with_matrices
from calib.scratch import Scratch
from calib.search.divergence import Probes
from calib.search.greedy import GreedyFit, SizeOf
from calib.search.measurements import Measurements, checkpoint
from calib.search.steering import aim_of, encoded, steered
from calib.strategies.float_model import FloatModel, check_origin
from calib.strategies.matrix_record import layer_plan, record_of
from calib.strategies.samples import Samples
from calib.strategies.strategy import Planned
from calib.targets.table import TARGETS

REFUSALS = {
    **because("each token gets its range at run time, so none is chosen", "method", "ranges", "scheme", "activations"),
    **because("its kernels take a scale for each row or block at no cost, and lose much with fewer", "per_tensor"),
    **because("its inputs are tokens, and its attention needs floats", "io", "integer_only"),
    **because("its Hessians are sums over all tokens, so there are no batches", "batch_size"),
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
        runnable, options = self._prepare(), self._job.options
        fit = self._fit(runnable.graph, origin_of(self._source))
        is_narrow = fit.must_mix or options.optimize == "size" or any(form.bits < 8 for form in fit.usual.values())
        rows = _SUMMED_ROWS[options.effort] // (1 if is_narrow else 2)
        feeds = [sample.feed for sample in self._first(samples.calibration, runnable, rows)]
        return planned(runnable.graph, fitted(fit, runnable, feeds, self._job), len(feeds), samples)

    def follow(self, plan: Path, samples: Samples | None) -> Planned:
        graph, check = self._prepare().graph, partial(check_origin, own=origin_of(self._source), path=plan)
        return planned(graph, load_plan(plan, graph.matrices, check), 0, samples)

    def from_statistics(self, path: Path) -> Planned:
        job, collected, origin = self._job, load_statistics(path), origin_of(self._source)
        check_origin(collected.origin, origin, path)
        if job.options.float_type == FLOAT16.name:
            cause = "these statistics do not tell which products would overflow float16"
            raise InputError("--float-type", cause, "Use `calib run`, with --cache to try several sizes.")
        graph = self._prepare().graph
        if _widths(graph) != collected.widths:
            raise InputError(path, "it lacks tensors that this model needs", "Make it again with `calib collect`.")
        fit, aim = self._fit(graph, origin), aim_of(job.options)
        sensitivity = collected.sensitivity if fit.must_mix or aim else None
        formats = fit.choose(sensitivity, aim) if sensitivity else fit.usual
        with threadpool_limits(1):
            plan = encoded(fit, graph, formats, collected.hessians, sensitivity, job)
        result = planned(graph, replace(plan, notes=(*plan.notes, *fit.server.named * bool(job.options.profile))), 0)
        # There is no gate to say so.
        for flag, most, measure in (
            ("--max-size", job.thresholds.max_size, self._size_of),
            ("--max-memory", job.thresholds.max_memory, lambda models: held_bytes(models[graph.path])),
        ):
            if most is not None and (size := measure(result.build())) > most:
                cause = f"with these options the model takes at least {size:,} bytes"
                raise InputError(flag, cause, "Allow that much, or exclude fewer layers.")
        return result

    def collect(self, samples: Dataset, output: Path, shard: tuple[int, int]) -> Summary:
        """What has been measured waits in the folder OUTPUT.checkpoint."""
        job, runnable, (index, count) = self._job, self._prepare(), shard
        graph, chosen = runnable.graph, self._first(samples, runnable, _SUMMED_ROWS["default"])
        if len(chosen) < count:
            raise InputError("--shard", f"the data has only {len(chosen):,} passages", "Use fewer shards.")
        chosen = chosen[index::count]
        origin, feeds = origin_of(self._source), [sample.feed for sample in chosen]
        runs = runnable.runs(feeds, _PROBED_ROWS["default"] // count)
        with checkpoint(Path(f"{output}.checkpoint"), resume=job.resume) as cache, threadpool_limits(1):
            measured = Measurements(graph, runs, cache.under(origin.sha256, feeds), job.machine, job.progress)
            sensitivity = measured.sensitivity([matrix for matrix in graph.matrices if not matrix.picker])
            found = MatrixStatistics(origin, digests(chosen), _widths(graph), measured.hessians, sensitivity)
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
    graph, runs, options = runnable.graph, runnable.runs(feeds, _PROBED_ROWS[job.options.effort]), job.options
    cache = Cache.open(options.cache).under(fit.empty.origin.sha256, feeds)
    # The threads are ours, and one BLAS thread gives the same sums on any number of cores.
    with Scratch(job.output and job.output.parent) as scratch, threadpool_limits(1):
        measured = Measurements(graph, runs, cache if cache.folder else Cache(scratch), job.machine, job.progress)
        probes = Probes(graph, runs, job.machine)
        plan = steered(fit, measured, probes, job)
    if options.float_type == FLOAT16.name:
        plan = replace(plan, in_half=probes.fitting_half(plan))
        note = f"{len(plan.in_half)} of {len(graph.ranks)} products fit float16. All else stays in float32."
        plan = replace(plan, notes=(*plan.notes, note))
    return replace(plan, notes=(*plan.notes, *fit.server.notes))


def planned(graph: MatrixGraph, plan: MatrixPlan, used: int, samples: Samples | None = None) -> Planned:
    """The first `used` samples were calibrated on, and the gate may draw on the others."""
    layers, record = {one.name: layer_plan(plan, one) for one in graph.matrices}, record_of(plan, graph.matrices, used)
    gated = samples.thinned(range(used), range(used, len(samples.calibration))).gated if samples else None
    return Planned(
        lambda: {graph.path: with_matrices(graph, plan)}, partial(save_plan, plan), layers, record.notes, record, gated
    )


def origin_of(source: FloatModel) -> Origin:
    return Origin(source.path.name, sha256(source.files), simplified=False)


def check_honoured(job: Job) -> None:
    job.refuse(REFUSALS)
    options = job.options
    if FLOAT16.name in (options.weights, *(rule.weights for rule in options.rules)):
        cause = "its matrices are rounded to integers, since 8 bits lose next to nothing at half the size of float16"
        raise InputError("--weights", cause, "Leave it out. For a GPU, add --float-type float16.")
    Server(options)
    if not TARGETS[options.target].has_runtime_ops:
        cause = f"each token gets its range at run time, and {options.target} has no kernel for that"
        fix = f"Choose from {', '.join(name for name, target in TARGETS.items() if target.has_runtime_ops)}."
        raise InputError("--target", cause, fix)


def _widths(graph: MatrixGraph) -> dict[str, int]:
    return {matrix.source: matrix.shape[1] for matrix in graph.matrices if matrix.product}
