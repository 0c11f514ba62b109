"""The second moments of what each matrix multiplies, gathered a layer at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from calib.decoding.interface import Interface, Values
from calib.decoding.passages import Passage
from calib.errors import InputError
from calib.language.prepared import PreparedDecoder, measuring_copy
from calib.numerics.weights import Floats
from calib.progress import Progress
from calib.runtime.cluster import map_job
from calib.runtime.machine import Machine
from calib.runtime.session import OnDemand, PackedModel, RuntimeRefusal, Session, pack, unpack
from calib.runtime.stages import stage_session, stages_of

_DECODING_STEPS = 2
_SOURCES_PER_STAGE = 4
# Most of a decoder's calls hold one token, and a sum over a few dozen takes hardly longer.
_CALLS_AT_ONCE = 32
# A first token can be a thousand times the size of the others. It counts for this many times their median at most.
_LOUDEST_TOKEN = 8

Reading = list[Values]
"""A passage between two stages: what is live in its prompt, and in each of its decoding steps."""


def text_hessians(
    decoder: PreparedDecoder, passages: Sequence[Passage], machine: Machine, progress: Progress
) -> Iterator[tuple[str, Floats]]:
    """For each source of a matrix, the sum over all tokens of the products of its channels."""
    return _moments(decoder, [_start(decoder.interface, passage) for passage in passages], machine, progress)


def recorded_hessians(
    decoder: PreparedDecoder, feeds: Sequence[Values], machine: Machine, progress: Progress
) -> Iterator[tuple[str, Floats]]:
    """The same for a program's calls, each of which brings its own caches."""
    size = _CALLS_AT_ONCE if decoder.interface.caches else 1
    readings = [list(feeds[start : start + size]) for start in range(0, len(feeds), size)]
    return _moments(decoder, readings, machine, progress, follows_on=False)


def _moments(
    decoder: PreparedDecoder, readings: list[Reading], machine: Machine, progress: Progress, *, follows_on: bool = True
) -> Iterator[tuple[str, Floats]]:
    interface, done = decoder.interface, 0
    sources = {matrix.source for matrix in decoder.matrices if matrix.product}
    for name in sorted(sources & readings[0][0].keys()):  # no stage makes an input
        rows = (np.concatenate([live[name].reshape(-1, live[name].shape[-1]) for live in one]) for one in readings)
        yield name, reduce(np.add, map(_moment, rows))
        sources.remove(name)
    model = measuring_copy(decoder, caches=True) if interface.logits else decoder.model
    for stage in stages_of(model, sources, _SOURCES_PER_STAGE, machine.provider):
        job = _StageJob(
            OnDemand(stage.session), machine.provider, interface, stage.inputs, stage.hooks, stage.carried, follows_on
        )
        job = job if machine.scheduler is None else replace(job, packed=pack(stage.model))
        totals: dict[str, Floats] = {}
        try:
            for index, (reading, moments) in enumerate(map_job(job, iter(readings), machine)):
                readings[index] = reading
                for name, moment in moments.items():
                    totals[name] = np.add(moment, totals.get(name, 0), out=moment if moment.flags.writeable else None)
        except RuntimeRefusal as refusal:
            fix = "Check that the tokenizer is the model's own, and that --max-length is within its context."
            raise InputError(decoder.path, f"it fails on the text ({refusal})", fix) from refusal
        del stage, job
        for name, total in totals.items():
            if not np.isfinite(total).all():
                raise InputError(decoder.path, f"{name} holds NaN or infinity on this text", "Export it in float32.")
            yield name, total
        done += len(totals)
        progress("Collecting", done, len(sources))
        if done == len(sources):
            break


def _start(interface: Interface, passage: Passage) -> Reading:
    """A step's caches stay blank until their layer has read the tokens before it: till then only their size is read."""
    tokens, steps = passage.tokens[None], _DECODING_STEPS if interface.caches else 0
    ends = range(tokens.shape[1] - steps, tokens.shape[1] + 1)
    return [
        interface.feed(tokens[:, start:end], start) | interface.blank_caches(1, start)
        for start, end in zip([0, *ends], ends, strict=False)
    ]


@dataclass
class _StageJob:
    session: OnDemand[Session]
    provider: str
    interface: Interface
    inputs: tuple[str, ...]
    hooks: tuple[str, ...]
    carried: frozenset[str]
    follows_on: bool
    """Whether each step reads the caches that the one before it filled."""

    packed: PackedModel | None = None
    """For a cluster's worker."""

    def _load(self) -> Session:
        assert self.packed is not None
        return stage_session(unpack(self.packed), self.provider)

    def __call__(self, reading: Reading) -> tuple[Reading, dict[str, Floats]]:
        session = self.session.get(self._load)
        kept = self.carried - {self.interface.logits, *(cache.present for cache in self.interface.caches)}
        after, caches, seen = [], Values(), []
        for live in reading:
            outputs = session.run({name: caches.get(name, live[name]) for name in self.inputs})
            caches = self.interface.filled_caches(outputs) if self.follows_on else {}
            after.append({name: value for name, value in (live | outputs).items() if name in kept})
            seen.append([outputs[name].reshape(-1, outputs[name].shape[-1]) for name in self.hooks])
        return after, {name: _moment(np.concatenate(rows)) for name, *rows in zip(self.hooks, *seen, strict=True)}


def _moment(rows: Floats) -> Floats:
    sizes = np.linalg.norm(rows, axis=1)
    most = _LOUDEST_TOKEN * np.median(sizes) if len(rows) else 0  # an expert may have been given no token
    if most > 0:
        rows *= (most / np.maximum(sizes, most))[:, None]
    return rows.T @ rows
