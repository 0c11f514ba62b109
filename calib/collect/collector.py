"""One pass over the samples, on local threads or on a cluster."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence

from calib.collect.batches import Group, can_stack, read_groups, stack, windows
from calib.collect.observer import Observer, ThreadObserver, accumulator_class
from calib.collect.statistics import Origin, Statistics, combine
from calib.data.dataset import Dataset
from calib.errors import InputError
from calib.graph.topology import Topology
from calib.progress import Progress, silent
from calib.runtime.cluster import cluster_threads, map_job, preload_on_workers
from calib.runtime.machine import Machine
from calib.runtime.session import RuntimeRefusal
from calib.runtime.workers import map_threads, start

CHECKPOINT_SECONDS = 5.0
STAGE = "Collecting statistics"
# A task for a cluster is large enough to outweigh its statistics, and small enough to share out and to redo.
_TASK_BYTES, _TASK_BATCHES, _LEAST_TASK_BATCHES = 1 << 25, 256, 4
_TASKS_PER_THREAD = 2


def warm_up(machine: Machine) -> None:
    """Load the kernels while the caller prepares the model."""
    if machine.scheduler is None:
        start(accumulator_class, machine.threads)
    else:
        preload_on_workers(machine.scheduler, "calib.collect.observer", "calib.collect.accumulator")


def gather(
    topology: Topology,
    origin: Origin,
    samples: Dataset,
    machine: Machine,
    *,
    batch_size: int = 1,
    shard: tuple[int, int] = (0, 1),
    earlier: Statistics | None = None,
    checkpoint: Callable[[Statistics], None] | None = None,
    progress: Progress = silent,
    observer: Observer | None = None,
) -> Statistics:
    """Statistics of one shard of the samples. What `earlier` holds is kept, and not run again."""
    if batch_size < 1:
        raise InputError("--batch-size", f"{batch_size} is not a number of samples", "Give 1 or more.")
    observer = observer or Observer(topology, origin, machine.provider)
    if batch_size > 1 and not (can_stack(topology.model) and _stacks(observer, samples, batch_size)):
        samples.warnings.append("The model takes no stacked samples, so --batch-size has no effect.")
        batch_size = 1
    done = {batch.position for batch in earlier.batches} if earlier else set()
    runs = [run for run in windows(len(samples), batch_size)[shard[0] :: shard[1]] if done.isdisjoint(run)]
    return observe_all(observer, samples, machine, runs, earlier, checkpoint, progress)


def observe_all(
    observer: Observer,
    samples: Dataset,
    machine: Machine,
    runs: Sequence[range] | None = None,
    earlier: Statistics | None = None,
    checkpoint: Callable[[Statistics], None] | None = None,
    progress: Progress = silent,
) -> Statistics:
    runs = windows(len(samples), 1) if runs is None else runs
    total = earlier
    started = time.monotonic()
    spread = _on_threads if machine.scheduler is None else _on_cluster
    for parts in spread(observer, samples, runs, machine, progress):
        total = combine([total, *parts] if total else parts)
        if checkpoint is not None and time.monotonic() - started >= CHECKPOINT_SECONDS:
            checkpoint(total)
    return total or ThreadObserver(observer).statistics()


def _stacks(observer: Observer, samples: Dataset, batch_size: int) -> bool:
    """A model can declare an open batch axis and still fix it inside."""
    sample = next(iter(samples))
    if not all(array.ndim for array in sample.feed.values()):
        return False
    try:
        observer.staged().finish(stack([(0, sample)] * min(batch_size, 3)))
    except RuntimeRefusal:
        return False
    return True


def _counted(runs: Sequence[range], progress: Progress) -> Iterator[range]:
    for done, window in enumerate(runs):
        progress(STAGE, done, len(runs))
        yield window


def _on_threads(
    observer: Observer, samples: Dataset, runs: Sequence[range], machine: Machine, progress: Progress
) -> Iterator[Sequence[Statistics]]:
    """Each thread reads and runs whole batches on one core, so the result does not depend on how many there are."""
    tallies: dict[int, ThreadObserver] = {}
    pending = _counted(runs, progress)

    def observe(window: range) -> None:
        thread = threading.get_ident()
        if thread not in tallies:
            tallies[thread] = ThreadObserver(observer)
        tallies[thread].observe(read_groups(samples, window))

    def until(deadline: float) -> Iterator[range]:
        for window in pending:
            yield window
            if time.monotonic() > deadline:
                return

    seconds = CHECKPOINT_SECONDS
    while sum(1 for _ in map_threads(observe, until(time.monotonic() + seconds), machine.threads)):
        paused_at = time.monotonic()
        yield [tallies.pop(thread).statistics() for thread in list(tallies)]
        seconds = _next_interval(paused_at)


def _on_cluster(
    observer: Observer, samples: Dataset, runs: Sequence[range], machine: Machine, progress: Progress
) -> Iterator[Sequence[Statistics]]:
    total: Statistics | None = None
    deadline = time.monotonic() + CHECKPOINT_SECONDS
    tasks = _tasks(samples, _counted(runs, progress), len(runs), cluster_threads(machine))
    for part in map_job(observer, tasks, machine):
        total = combine([total, part]) if total else part
        if time.monotonic() > deadline:
            paused_at = time.monotonic()
            yield [total]
            total, deadline = None, time.monotonic() + _next_interval(paused_at)
    if total:
        yield [total]


def _next_interval(paused_at: float) -> float:
    """Saving gets slower as the table grows, and must stay a small share of the time."""
    return max(CHECKPOINT_SECONDS, 30 * (time.monotonic() - paused_at))


def _tasks(samples: Dataset, pending: Iterator[range], count: int, threads: int) -> Iterator[list[Group]]:
    """Tasks shrink as the `count` windows run out, so that the workers end together."""
    task: list[Group] = []
    size = 0
    for done, window in enumerate(pending, 1):
        groups = read_groups(samples, window)
        task += groups
        size += sum(sample.nbytes for group in groups for _, sample in group)
        share = (count - done) / (_TASKS_PER_THREAD * threads)
        if len(task) >= min(_TASK_BATCHES, max(_LEAST_TASK_BATCHES, share)) or size >= _TASK_BYTES:
            yield task
            task, size = [], 0
    if task:
        yield task
