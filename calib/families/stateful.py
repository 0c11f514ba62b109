"""A graph with state: its samples are the steps of recordings, and --state feeds some outputs back at each step."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from calib.data.conform import conform
from calib.data.dataset import Dataset, Feed, Run, Sample
from calib.data.open import DataSource, ReadData, read_data
from calib.data.options import DataOptions
from calib.data.spool import Spool
from calib.errors import InputError, suggest
from calib.families.family import Family, Source
from calib.families.one_graph import OneGraphFamily
from calib.graph.flow import downstream
from calib.job import Job, because
from calib.objective.resolve import Request
from calib.plan.observed import ObservedTensors
from calib.plan.planner import Planner
from calib.plan.settings import Settings
from calib.progress import Progress
from calib.runtime.session import RuntimeRefusal, Session
from calib.strategies.searched import Searched
from calib.strategies.strategy import Strategy

# Fewer recordings than this give the gate too wide an interval, so they are cut into this many stretches in all.
_LEAST_STRETCHES = 8


def recognize(source: Source, job: Job) -> Family | None:
    return StatefulFamily(source, job) if job.data_options.state else None


class StatefulFamily(OneGraphFamily):
    refusals = OneGraphFamily.refusals | because(
        "each step needs the state of the one before, so no batch is tried", "batches"
    )

    def open(self, data: DataSource, options: DataOptions, *, labels: bool) -> Dataset:
        model, progress = self.source.graph, self.job.progress
        steps = read_data(data, model.path, options, model.graph, labels=labels, progress=progress)
        return Recordings(steps, options.state).following(model.path, progress)

    @cached_property
    def request(self) -> Request:
        """A state is judged by what it does to the other outputs."""
        model, job = self.source.graph, self.job
        options, states = replace(job.compare_options, batches=False), (name for name, _ in job.data_options.state)
        return Request.of(model.path, model.graph, job.thresholds, options, states)

    def strategy(self) -> Strategy:
        return _StatefulSearch(self.source.graph, self.job, lambda: self.request)


class _StatefulSearch(Searched):
    def planner(self, settings: Settings, observed: ObservedTensors) -> Planner:
        states = {name for _, name in self.job.data_options.state}
        observed.may_grow = downstream(value for value in observed.topology.model.graph.inputs if value.name in states)
        return super().planner(settings, observed)


@dataclass(frozen=True)
class Recordings:
    steps: ReadData
    links: Sequence[tuple[str, str]]
    """Each output that holds a state, with the input that takes it."""

    def following(self, model: Path, progress: Progress) -> Dataset:
        """The chosen steps, each with the state that the float model reached on all earlier steps of its recording."""
        try:
            session = Session(model)
        except RuntimeRefusal as error:
            raise error.of_model(model) from error
        for output, _ in self.links:
            if output not in session.outputs:
                raise InputError("--state", f"the model has no output {output!r}", suggest(output, session.outputs))
        specs, outputs = {spec.name: spec for spec in self.steps.supplied.inputs}, sorted(dict(self.links))

        def next_state(sample: Sample) -> Feed:
            try:
                results = session.run(sample.feed, outputs)
            except RuntimeRefusal as error:
                fix = "Check --state, --input and, for audio, --window."
                raise InputError(sample.name, f"the model cannot run this step: {error}", fix) from error
            return {name: conform(results[out], specs[name], f"--state {out}={name}") for out, name in self.links}

        spool, steps, chosen = Spool(), self.steps.samples, self.steps.chosen
        for done, sample in enumerate(self._carried(next_state, chosen), 1):
            spool.add(sample)
            progress("Carrying state", done, len(chosen))
        return replace(spool.dataset(steps.labelled, steps.warnings), ignores=steps.ignores, run_freely=self.free)

    def free(self, samples: Dataset, run: Run) -> Dataset:
        """Runs another model through the recordings, and gives each of these steps the state that it reached there."""

        def next_state(sample: Sample) -> Feed:
            results = run(sample)
            return {name: _like(sample.feed[name], results[output]) for output, name in self.links}

        spool, places = Spool(), dict[int | None, int]()
        for sample in self._carried(next_state, sorted(one.step for one in samples if one.step is not None)):
            places[sample.step] = spool.add(Sample(sample.name, {name: sample.feed[name] for _, name in self.links}))
        states = spool.dataset(False, [])

        def with_own_state(sample: Sample) -> Sample:
            own = states.read(places[sample.step])
            assert own is not None
            return replace(sample, own_state=own.feed)

        return samples.mapped(with_own_state)

    def _carried(self, next_state: Callable[[Sample], Feed], chosen: Sequence[int]) -> Iterator[Sample]:
        for start, group in itertools.groupby(chosen, lambda step: self._span(step).start):
            kept, state = set(group), Feed()
            for step in range(start, max(kept) + 1):
                if (sample := self.steps.samples.read(step)) is None:
                    continue
                sample = replace(sample, feed=self.steps.supplied.complete(sample.feed | state))
                if step in kept:
                    span, parts = self._span(step), math.ceil(_LEAST_STRETCHES / (len(self._starts) - 1))
                    yield replace(sample, step=step, stretch=(start, (step - start) * parts // len(span)))
                state = next_state(sample)

    def _span(self, step: int) -> range:
        after = int(np.searchsorted(self._starts, step, "right"))
        return range(self._starts[after - 1], self._starts[after])

    @cached_property
    def _starts(self) -> Any:
        """Each recording's first step, and then the number of steps."""
        count = len(self.steps.samples)
        recordings = itertools.groupby(range(count), self.steps.recording)
        return np.array([*(next(steps) for _, steps in recordings), count])


def _like(fed: Any, given: Any) -> Any:
    """Unchecked, since a state that has gone wrong is for the gate to find."""
    state = np.asarray(given).astype(fed.dtype)
    return state.reshape(fed.shape) if state.size == fed.size else state
