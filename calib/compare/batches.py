"""Running several samples at once, as a server does. Ranges found at run time are then shared among them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from calib.compare.reference import Reference
from calib.compare.results import BatchComparison
from calib.data.dataset import Run, Sample
from calib.errors import InputError
from calib.objective.expected import Expected, Outputs
from calib.objective.intervals import decibels
from calib.objective.loss import Loss
from calib.objective.objective import Objective
from calib.prepare.prepared import same_values
from calib.runtime.workers import map_threads

# A usual size for a server. By then a batch has met the loudest kind of sample.
_MOST_ROWS = 32
# Activations grow with the input. This is four photographs of the usual size.
_MOST_BYTES = 5 * 2**19
# Kernels round differently for another shape, which moves the loss by far less than this.
_CLEARLY_WORSE_DB = 1.0
# With ten times the noise, the figures for single samples no longer describe the model.
_FAR_WORSE_DB = 10.0


@dataclass(frozen=True, eq=False)
class Batch:
    members: Sequence[Expected]
    inputs: tuple[str, ...] = ()
    """Those that are stacked. The members agree in all others."""

    @property
    def sample(self) -> Sample:
        first = self.members[0].sample
        if len(self.members) == 1:
            return first
        stacked = {name: np.concatenate([one.sample.feed[name] for one in self.members]) for name in self.inputs}
        return Sample(f"a batch that starts with {first.name}", {**first.feed, **stacked})

    def split(self, outputs: Outputs) -> list[Outputs]:
        """Each member's rows. An output that has no such rows is given whole, and so has the wrong shape."""
        count = len(self.members)
        parts = {
            name: np.split(value, count) if count > 1 and _has_rows(value, count) else [value] * count
            for name, value in outputs.items()
        }
        return [{name: values[index] for name, values in parts.items()} for index in range(count)]


def _has_rows(value: object, count: int) -> bool:
    return isinstance(value, np.ndarray) and value.ndim > 0 and len(value) % count == 0


def singles(expected: Sequence[Expected]) -> list[Batch]:
    return [Batch([one]) for one in expected]


def form_batches(reference: Reference, expected: Sequence[Expected]) -> list[Batch]:
    """Samples of one shape together, if the float model gives the same for them that way. Otherwise each alone."""
    inputs = reference.batched_inputs
    if not inputs or reference.runner.is_pinned:
        return singles(expected)
    return stack_samples(reference.runner, inputs, expected)


def stack_samples(run_float: Run, inputs: tuple[str, ...], expected: Sequence[Expected]) -> list[Batch]:
    """`inputs` are those whose first axis is open."""
    groups: list[list[Expected]] = []
    filling: dict[object, list[Expected]] = {}
    for one in expected:
        feed = one.sample.feed
        key = tuple((name, array.shape if name in inputs else array.tobytes()) for name, array in sorted(feed.items()))
        rows = max((len(feed[name]) for name in inputs if name in feed and feed[name].ndim), default=_MOST_ROWS)
        count = len(filling.get(key, ())) + 1
        if key not in filling or count * rows > _MOST_ROWS or (count > 2 and count * one.sample.nbytes > _MOST_BYTES):
            groups.append([])
            filling[key] = groups[-1]
        filling[key].append(one)
    pair = next((Batch(group[:2], inputs) for group in groups if len(group) > 1), None)
    return [Batch(group, inputs) for group in groups] if pair and _is_rowwise(run_float, pair) else singles(expected)


def _is_rowwise(run_float: Run, batch: Batch) -> bool:
    try:
        parts = batch.split(run_float(batch.sample))
    except (InputError, ValueError):  # the open axis is something else, such as time
        return False
    pairs = zip(batch.members, parts, strict=True)
    return all(same_values(value, part[name]) for one, part in pairs for name, value in one.outputs.items())


def compare_in_batches(
    objective: Objective,
    loss: Loss,
    batches: Sequence[Batch],
    alone: Callable[[Expected], Outputs],
    run: Run,
    threads: int,
) -> BatchComparison:
    """The checks that the same samples pass one at a time and fail together."""
    members, largest = [one for batch in batches for one in batch.members], max(len(b.members) for b in batches)
    single = list(map(alone, members))
    single_db = decibels(1, loss.worst(list(map(loss.errors, members, single))))
    try:
        together = [part for parts in map_threads(lambda b: b.split(run(b.sample)), batches, threads) for part in parts]
    except InputError as error:
        return BatchComparison(len(members), largest, single_db, None, (error.cause,))
    batched_db, failures = decibels(1, loss.worst(list(map(loss.errors, members, together)))), []
    if batched_db < single_db - _CLEARLY_WORSE_DB:
        before, after = (
            objective.checks(objective.assess(map(objective.observe, members, s))) for s in (single, together)
        )
        missed = {check.name for check in before if check.misses}
        failures = [f"{check.name} is {check.detail}" for check in after if check.misses and check.name not in missed]
    if not failures and batched_db < min(single_db - _FAR_WORSE_DB, loss.aim_db):
        failures = [f"the loss is {batched_db:.1f} dB, against {single_db:.1f} dB one at a time"]
    return BatchComparison(len(members), largest, single_db, batched_db, tuple(failures))
