"""The side of a cluster job that lives on a Dask worker."""

from collections.abc import Callable
from typing import Any

from distributed import WorkerPlugin, get_worker


class HeldJob(WorkerPlugin):
    """Keeps a job, with its model and sessions, on a worker from one task to the next."""

    def __init__(self, job: Callable[[Any], Any]) -> None:
        self.job = job


def run_held_job(name: str, take_item: Callable[[], Any]) -> Any:
    held = get_worker().plugins[name]
    assert isinstance(held, HeldJob)
    return held.job(take_item())
