"""The strategy for a model that is too large to run for each candidate: Hessians stage by stage, and a greedy fit."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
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
from calib.job import Job, because, plan_files
from calib.numerics.weights import FLOAT16
from calib.plan.matrix_plan import load_plan, save_plan
from calib.plan.server import Server
from calib.progress import silent
from calib.record import CandidateRecord, QuantizationRecord
from calib.scratch import Scratch
from calib.search.greedy import GreedyFit, SizeOf
from calib.search.measurements import Measurements
from calib.search.steering import alternatives, first_plan, steered
from calib.strategies.float_model import FloatModel, check_origin
from calib.strategies.matrix_record import candidate_record, planned
from calib.strategies.samples import Samples
from calib.strategies.strategy import Miss, Planned, SavePlan
from calib.targets.table import TARGETS

REFUSALS = {
    **because("each token gets its range at run time, so none is chosen", "method", "ranges", "scheme", "activations"),
    **because("its kernels take a scale for each row or block at no cost, and lose much with fewer", "per_tensor"),
    **because("its inputs are tokens, and its attention needs floats", "io", "integer_only"),
    **because("its Hessians are sums over all tokens, so there are no batches", "batch_size"),
}
# By effort: the rows that Hessians are summed over, and those that are probed. 8 bits leave little error to
# compensate: twice their default gave no lower a divergence on held-back text.
_SUMMED_ROWS = {"fast": 4096, "default": 16384, "max": 65536}
_SUMMED_ROWS_AT_8_BITS = {"fast": 2048, "default": 4096, "max": 32768}
_PROBED_ROWS = {"fast": 192, "default": 384, "max": 1536}
_RETRYING = "Trying other plans"
_OUT_OF_REACH = "No mix of the formats that the options leave open was clearly accurate enough on the calibration text."


@dataclass(frozen=True)
class Runnable:
    """A prepared graph, and all that the strategy knows of how it is called."""

    graph: MatrixGraph
    rows: Callable[[Feed], int]
    """How many a sample brings."""
    runs: Callable[[Sequence[Feed], int], Runs]
    """For some samples, with about so many rows in its probes."""


class Stagewise:
    """With `resources` that last as long as the job, it keeps its Hessians there, to try other plans after the gate."""

    def __init__(
        self,
        source: FloatModel,
        prepare: Callable[[], Runnable],
        job: Job,
        size_of: SizeOf,
        resources: ExitStack | None = None,
    ) -> None:
        _check_honoured(job)
        self._source, self._prepare, self._job, self._size_of = source, prepare, job, size_of
        self._resources = resources

    def search(self, samples: Samples) -> Planned:
        job, runnable, options = self._job, self._prepare(), self._job.options
        fit = GreedyFit(runnable.graph, self._origin, job, self._size_of)
        may_narrow = fit.must_mix or options.optimize == "size" or options.aim is not None
        rows = (
            _SUMMED_ROWS if may_narrow or any(form.bits < 8 for form in fit.usual.values()) else _SUMMED_ROWS_AT_8_BITS
        )
        chosen = self._first(samples.calibration, runnable, rows[options.effort])
        # The threads are ours, and one BLAS thread gives the same sums on any number of cores.
        with ExitStack() as own, threadpool_limits(1):
            scratch = (self._resources or own).enter_context(Scratch(job.output and job.output.parent))
            cache = Cache.open(options.cache) if options.cache else Cache(scratch)
            plan = steered(fit, self._measurements(runnable, chosen, _PROBED_ROWS[options.effort], cache, job))
        retry = partial(self._retry, chosen, cache, scratch) if self._resources and options.effort != "fast" else None
        return replace(planned(runnable.graph, plan.noting(*fit.server.notes), len(chosen), samples), retry=retry)

    def follow(self, plan: Path, samples: Samples | None) -> Planned:
        graph, check = self._prepare().graph, partial(self._source.check_origin, stored_in=plan)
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
            measured = self._measurements(runnable, chosen, _PROBED_ROWS["default"] // count, cache, self._job)
            measured = replace(measured, resumable=True)
            sensitivity = measured.sensitivity([matrix for matrix in graph.matrices if not matrix.picker])
            found = MatrixStatistics(self._origin, digests(chosen), graph.widths, measured.hessians, sensitivity)
            save_statistics(found, output)
            return summarize(found)

    def _retry(
        self, samples: list[Sample], cache: Cache, scratch: Path, record: QuantizationRecord, miss: Miss
    ) -> tuple[QuantizationRecord, list[SavePlan]]:
        """The float model is prepared again, since the gate needed its memory. Each plan waits on disk."""
        candidates, savers = list[CandidateRecord](), list[SavePlan]()
        self._job.progress(_RETRYING, 0, None)
        job, runnable = replace(self._job, progress=silent), self._prepare()
        fit = GreedyFit(runnable.graph, self._origin, job, self._size_of)
        measured = self._measurements(runnable, samples, _PROBED_ROWS[job.options.effort], cache, job)
        with threadpool_limits(1):
            for index, tried in enumerate(alternatives(fit, measured, miss.gain_db, miss.speed_factor)):
                save_plan(tried.plan, path := scratch / f"{index}.json")
                savers.append(partial(_copy_plan, path))
                candidates.append(candidate_record(fit, tried, chosen=not index))
                self._job.progress(_RETRYING, index + 1, None)
        gain = max(one.fidelity_db for one in candidates) - candidates[0].fidelity_db
        failure = _OUT_OF_REACH if miss.gain_db is not None and gain < miss.gain_db else None
        return replace(record, candidates=tuple(candidates), failure=failure), savers

    @cached_property
    def _origin(self) -> Origin:
        return Origin(self._source.path.name, sha256(self._source.files), simplified=False)

    def _first(self, samples: Dataset, runnable: Runnable, rows: int) -> list[Sample]:
        """As many as --limit says, or else those that hold so many rows between them."""
        every, limit = list(samples), self._job.data_options.limit
        return every[
            : count_holding(rows, (runnable.rows(one.feed) for one in every)) if limit is None else limit or None
        ]

    def _measurements(
        self, runnable: Runnable, samples: list[Sample], probed_rows: int, cache: Cache, job: Job
    ) -> Measurements:
        feeds = [sample.feed for sample in samples]
        cache = cache.under(self._origin.sha256, feeds, job.machine.provider)
        return Measurements(runnable.runs(feeds, probed_rows), cache, job.machine, job.progress)


def _copy_plan(kept: Path, path: Path) -> None:
    for source, copy in zip(plan_files(kept), plan_files(path), strict=True):
        shutil.copyfile(source, copy)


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
