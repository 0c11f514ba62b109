"""The side of a cluster job that lives on a Dask worker. The scheduler imports it too, so it stays light."""

import importlib
from collections.abc import Callable
from typing import Any

from distributed import WorkerPlugin, get_worker


class HeldJob(WorkerPlugin):
    """Keeps a job, with its model and sessions, on a worker from one task to the next."""

    def __init__(self, job: Callable[[Any], Any]) -> None:
        self.job = job


class Opaque:
    """Keeps Dask from searching an item's lists and dicts for task references."""

    def __init__(self, item: Any) -> None:
        self._item = item

    def take(self) -> Any:
        return self._item


async def preload(modules: tuple[str, ...]) -> None:
    """A coroutine, because Dask starts only those without waiting for them."""
    for module in modules:
        importlib.import_module(module)


def run_held_job(name: str, take_item: Callable[[], Any]) -> Any:
    held = get_worker().plugins[name]
    assert isinstance(held, HeldJob)
    return held.job(take_item())
