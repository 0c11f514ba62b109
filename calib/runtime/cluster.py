"""Doing one job on many pieces of data, wherever the machine says."""

import logging
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from calib.errors import InputError, import_extra
from calib.runtime.machine import Machine
from calib.runtime.providers import resolve_provider
from calib.runtime.workers import Item, Result, map_threads

_CONNECT_SECONDS = 5
_FIRST_WORKER_SECONDS = 30
# Enough queued work that no worker waits for the next item to arrive.
_ITEMS_PER_THREAD = 3


def map_job(job: Callable[[Item], Result], items: Iterable[Item], machine: Machine) -> Iterator[Result]:
    """`job` of each item, in the items' order. The job must be thread-safe, and picklable for a cluster."""
    if machine.scheduler is None:
        return map_threads(job, items, machine.threads)
    return _map_cluster(job, items, machine.scheduler)


def check_reachable(machine: Machine) -> None:
    """Refuse, before any long work, a provider or a cluster that is not there."""
    resolve_provider(machine.provider)
    if machine.scheduler is not None:
        _connect(machine.scheduler).close()


def preload_on_workers(address: str, *modules: str) -> None:
    """Have the workers import modules while the caller goes on. A worker that cannot will say so in its first task."""
    with _connect(address) as client:
        from calib.runtime.worker_plugin import preload

        client.run(preload, modules, wait=False, on_error="ignore")


def cluster_threads(machine: Machine) -> int:
    """How many tasks the machine's cluster runs at once, just now."""
    assert machine.scheduler is not None
    with _connect(machine.scheduler) as client:
        return _threads(client)


def _threads(client: Any) -> int:
    return max(1, sum(client.nthreads().values()))


def _connect(address: str) -> Any:
    """A client of a scheduler that has at least one worker."""
    distributed = import_extra("distributed", "cluster")
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        fix = "Start one with `dask scheduler`, and give the address that it prints."
        raise InputError(address, "no Dask scheduler answers here", fix) from error
    try:
        _await_worker(client, address)
    except BaseException:
        client.close()
        raise
    return client


def _await_worker(client: Any, address: str) -> None:
    try:
        client.wait_for_workers(1, timeout=_FIRST_WORKER_SECONDS)
    except TimeoutError as error:
        cause = f"the scheduler has had no worker for {_FIRST_WORKER_SECONDS} seconds"
        raise InputError(address, cause, f"Start one with `dask worker {address}`.") from error


def _map_cluster(job: Callable[[Item], Result], items: Iterable[Item], address: str) -> Iterator[Result]:
    with _connect(address) as client:
        from calib.runtime.worker_plugin import HeldJob, Opaque, run_held_job

        # The scheduler keeps a plugin and gives it once to each worker, also to one that joins or restarts later.
        name = f"calib-{uuid.uuid4().hex}"
        pending: deque[Any] = deque()
        try:
            client.register_plugin(HeldJob(job), name=name)
            for item in items:
                with warnings.catch_warnings():
                    # Items travel inside their tasks on purpose: the scheduler can then rerun them on any worker.
                    warnings.filterwarnings("ignore", "Sending large graph")
                    pending.append(client.submit(run_held_job, name, Opaque(item).take, pure=False))
                while len(pending) >= _ITEMS_PER_THREAD * _threads(client):
                    yield _result(pending.popleft(), client, address)
            while pending:
                yield _result(pending.popleft(), client, address)
        except (OSError, import_extra("distributed.client", "cluster").FutureCancelledError) as error:
            raise InputError(address, "the scheduler stopped answering", "Restart it and run again.") from error
        finally:
            with suppress(OSError, RuntimeError, ValueError):
                if client.status == "running":
                    client.unregister_worker_plugin(name)


def _result(future: Any, client: Any, address: str) -> Any:
    while True:
        try:
            return future.result(timeout=_CONNECT_SECONDS)
        except TimeoutError:
            _await_worker(client, address)
