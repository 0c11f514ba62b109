"""The strategy for a model that is too large to run for each candidate: Hessians stage by stage, and a greedy fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from threadpoolctl import threadpool_limits

from calib.collect.cache import Cache, checkpoint
from calib.collect.hessian_file import MatrixStatistics, digests, load_statistics, save_statistics, summarize
from calib.collect.hessians import Runs, count_holding
from calib.collect.statistics import Origin
from calib.collect.summary import Summary
from calib.collect.validation import AGAIN
from calib.data.dataset import Dataset, Feed, Sample
from calib.errors import InputError
from calib.files import sha256
from calib.graph.matrices import MatrixGraph
from calib.job import Job, because
from calib.numerics.weights import FLOAT16
from calib.plan.matrix_plan import load_plan
from calib.plan.server import Server
from calib.scratch import Scratch
from calib.search.greedy import GreedyFit, SizeOf
from calib.search.measurements import Measurements
from calib.search.steering import first_plan, steered
from calib.strategies.float_model import FloatModel, check_origin
from calib.strategies.matrix_record import planned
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
        _check_honoured(job)
        self._source, self._prepare, self._job, self._size_of = source, prepare, job, size_of

    def search(self, samples: Samples) -> Planned:
        job, runnable, options = self._job, self._prepare(), self._job.options
        fit = GreedyFit(runnable.graph, self._origin, job, self._size_of)
        is_narrow = fit.must_mix or options.optimize == "size" or any(form.bits < 8 for form in fit.usual.values())
        chosen = self._first(samples.calibration, runnable, _SUMMED_ROWS[options.effort] // (1 if is_narrow else 2))
        cache = Cache.open(options.cache)
        # The threads are ours, and one BLAS thread gives the same sums on any number of cores.
        with Scratch(job.output and job.output.parent) as scratch, threadpool_limits(1):
            cache = cache if cache.folder else Cache(scratch)
            plan = steered(fit, self._measurements(runnable, chosen, _PROBED_ROWS[options.effort], cache))
        return planned(runnable.graph, plan.noting(*fit.server.notes), len(chosen), samples)

    def follow(self, plan: Path, samples: Samples | None) -> Planned:
        graph, check = self._prepare().graph, partial(check_origin, own=self._origin, path=plan)
        return planned(graph, load_plan(plan, graph.matrices, check), 0, samples)

    def from_statistics(self, path: Path) -> Planned:
        job, collected = self._job, load_statistics(path)
        check_origin(collected.origin, self._origin, path)
        if job.options.float_type == FLOAT16.name:
            cause = "these statistics do not tell which products would overflow float16"
            raise InputError("--float-type", cause, "Use `calib run`, with --cache to try several sizes.")
        graph = self._prepare().graph
        if graph.widths != collected.widths:
            raise InputError(path, "it lacks tensors that this model needs", AGAIN)
        fit = GreedyFit(graph, self._origin, job, self._size_of)
        with threadpool_limits(1):
            plan = first_plan(fit, collected.hessians, lambda matrices: collected.sensitivity)
        # There is no gate to say so.
        costs = zip(("--max-size", "--max-memory"), fit.measured(plan), fit.limits, strict=True)
        for flag, size in ((flag, size) for flag, size, most in costs if size > most):
            cause = f"with these options the model takes at least {size:,} bytes"
            raise InputError(flag, cause, "Allow that much, or exclude fewer layers.")
        return planned(graph, plan.noting(*fit.server.named * bool(job.options.profile)), 0)

    def collect(self, samples: Dataset, output: Path, shard: tuple[int, int]) -> Summary:
        """What has been measured waits in the folder OUTPUT.checkpoint."""
        runnable, (index, count) = self._prepare(), shard
        graph, chosen = runnable.graph, self._first(samples, runnable, _SUMMED_ROWS["default"])
        if len(chosen) < count:
            raise InputError("--shard", f"the data has only {len(chosen):,} passages", "Use fewer shards.")
        chosen = chosen[index::count]
        with checkpoint(Path(f"{output}.checkpoint"), resume=self._job.resume) as cache, threadpool_limits(1):
            measured = self._measurements(runnable, chosen, _PROBED_ROWS["default"] // count, cache)
            sensitivity = measured.sensitivity([matrix for matrix in graph.matrices if not matrix.picker])
            found = MatrixStatistics(self._origin, digests(chosen), graph.widths, measured.hessians, sensitivity)
            save_statistics(found, output)
            return summarize(found)

    @cached_property
    def _origin(self) -> Origin:
        return Origin(self._source.path.name, sha256(self._source.files), simplified=False)

    def _first(self, samples: Dataset, runnable: Runnable, rows: int) -> list[Sample]:
        """As many as --limit says, or else those that hold so many rows between them."""
        every, limit = list(samples), self._job.data_options.limit
        return every[
            : count_holding(rows, (runnable.rows(one.feed) for one in every)) if limit is None else limit or None
        ]

    def _measurements(self, runnable: Runnable, samples: list[Sample], probed_rows: int, cache: Cache) -> Measurements:
        job, feeds = self._job, [sample.feed for sample in samples]
        cache = cache.under(self._origin.sha256, feeds, job.machine.provider)
        return Measurements(runnable.runs(feeds, probed_rows), cache, job.machine, job.progress)


def _check_honoured(job: Job) -> None:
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
