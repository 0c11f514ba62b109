"""Feeding a streaming model its own state from step to step."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from calib.data.conform import conform
from calib.data.dataset import Dataset, Feed
from calib.data.spool import Spool
from calib.data.supplied import Supplied
from calib.errors import InputError, suggest
from calib.progress import Progress
from calib.runtime.session import RuntimeRefusal, Session


def with_state(
    steps: Dataset,
    recording: Callable[[int], object],
    chosen: Sequence[int],
    model: Path,
    links: Sequence[tuple[str, str]],
    supplied: Supplied,
    progress: Progress,
) -> Dataset:
    """The chosen steps, each with the state that the float model reached on all earlier steps of its recording."""
    try:
        session = Session(model)
    except RuntimeRefusal as error:
        raise error.of_model(model) from error
    for output, _ in links:
        if output not in session.outputs:
            raise InputError("--state", f"the model has no output {output!r}", suggest(output, session.outputs))
    specs = {spec.name: spec for spec in supplied.inputs}
    outputs = sorted({output for output, _ in links})
    spool, done = Spool(), 0
    for key, group in itertools.groupby(chosen, recording):
        kept = set(group)
        start = min(kept)
        while start and recording(start - 1) == key:
            start -= 1
        state: Feed = {}
        for index in range(start, max(kept) + 1):
            sample = steps.read(index)
            if sample is None:
                continue
            feed = supplied.complete(sample.feed | state)
            if index in kept:
                spool.add(replace(sample, feed=feed))
                done += 1
                progress("Carrying state", done, len(chosen))
            try:
                results = session.run(feed, outputs)
            except RuntimeRefusal as error:
                fix = "Check --state, --input and, for audio, --window."
                raise InputError(sample.name, f"the model cannot run this step: {error}", fix) from error
            state = {name: conform(results[output], specs[name], f"--state {output}={name}") for output, name in links}
    return spool.dataset(steps.labelled, steps.warnings)
