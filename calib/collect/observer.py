"""Running batches through the hooked model."""

import threading
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from calib.collect.batches import Group, describe, stack
from calib.collect.statistics import BatchSummary, Origin, Statistics, in_order
from calib.collect.subgraphs import expose_inner_tensors
from calib.data.dataset import Feed
from calib.graph.topology import Topology
from calib.graph.walk import name_of
from calib.runtime.session import RuntimeRefusal, pack, unpack
from calib.runtime.stages import StagedModel

if TYPE_CHECKING:
    from calib.collect.accumulator import Accumulator


def accumulator_class() -> "type[Accumulator]":
    """Imported late: its kernels take most of a second to load, and a cluster's client never runs them."""
    from calib.collect.accumulator import Accumulator

    return Accumulator


class Observer:
    """The hooked model. Called with batches it returns their statistics, which makes it a job for a cluster."""

    def __init__(self, topology: Topology, origin: Origin, provider: str) -> None:
        self.origin, self._provider = origin, provider
        layouts = {name: topology.channels.get(value) for name, value in topology.hooks.items()}
        self._model = topology.model
        carriers: dict[str, str] = {}
        inner = [name for name, value in topology.hooks.items() if value.graph is not topology.model.graph]
        if inner:
            self._model = topology.model.clone()
            carriers = expose_inner_tensors(self._model, layouts)
            layouts |= {name: replace(layout, axis=-1) for name in inner if (layout := layouts[name])}
        self.names = list(layouts)
        self.layouts = {carriers.get(name, name): layout for name, layout in layouts.items()}
        """In the order of `names`, and by the name that each tensor has at the top level."""
        self._inputs = tuple(name for value in self._model.graph.inputs if (name := name_of(value)) in layouts)
        self._staged: StagedModel | None = None
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_model": pack(self._model), "_staged": None, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        model: ir.Model = unpack(state["_model"])
        vars(self).update(state, _model=model, _lock=threading.Lock())

    def __call__(self, groups: Iterable[Group]) -> Statistics:
        tally = ThreadObserver(self)
        tally.observe(groups)
        return tally.statistics()

    def staged(self) -> StagedModel:
        with self._lock:
            if self._staged is None:
                self._staged = StagedModel(self._model, self.layouts, provider=self._provider)
            return self._staged

    def run(self, feed: Feed, accumulator: "Accumulator", half: int) -> None:
        accumulator.add(self._inputs, feed, half)
        for stage, values in self.staged().steps(feed):
            accumulator.add(stage.hooks, values, half)


class ThreadObserver:
    """One thread's share of a pass."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._accumulator = accumulator_class()(observer.layouts)
        self._batches: list[BatchSummary] = []
        self._ranges: list[NDArray[np.float32]] = []

    def observe(self, groups: Iterable[Group]) -> None:
        for group in groups:
            batch = describe(group)
            try:
                self._observer.run(stack(group), self._accumulator, batch.position.bit_count() % 2)
            except RuntimeRefusal as refusal:
                raise refusal.of_sample(batch.name) from refusal
            self._batches.append(batch)
            self._ranges.append(self._accumulator.end_batch())

    def statistics(self) -> Statistics:
        table = np.array(self._ranges, np.float32).reshape(len(self._batches), len(self._observer.layouts), 2)
        tensors = dict(zip(self._observer.names, self._accumulator.totals().values(), strict=True))
        return in_order(Statistics(self._observer.origin, tensors, tuple(self._batches), table))
