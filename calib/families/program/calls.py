"""What recordings tell: a graph's calls as samples for the usual stages, and the answers."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from pathlib import Path

import numpy as np

from calib.compare.batches import form_batches
from calib.compare.reference import Reference
from calib.data.dataset import Dataset, Feed, Sample
from calib.errors import InputError
from calib.families.program.answers import Answer
from calib.families.program.fields import without_names
from calib.families.program.files import path_of
from calib.families.program.recording import Recorder, Recording, read_feed

# Files are the samples, so more calls of each add little. A call at start-up may hold any number of rows.
_CALLS_PER_FILE, _MOST_ROWS = 16, 64
# Enough for a time or a sampled word to differ in one of them.
_REPEATED_FILES = 4


def calls_of(recordings: Sequence[Recording], graph: str, *, by_file: bool, title: str = "") -> Dataset:
    """Each feed once, named after its file or by `title`. With `by_file`, one file's calls count as one sample."""
    found: dict[str, tuple[str, Path, object]] = {}
    for recording in recordings:
        of_file: dict[int, list[tuple[str, Path]]] = {}
        for call, file in recording.kept(graph):
            of_file.setdefault(call.file, []).append((call.digest, file))
        for index, kept in of_file.items():
            owner, count = recording.files[index], min(len(kept), _CALLS_PER_FILE) if by_file else len(kept)
            for place in (step * len(kept) // count for step in range(count)):
                name = (title or owner.name) + f" (call {place + 1})" * (len(kept) > 1)
                found.setdefault(kept[place][0], (name, kept[place][1], owner.stretch if by_file else None))
    calls = list(found.values())

    def read(index: int) -> Sample:
        name, file, stretch = calls[index]
        return Sample(name, read_feed(file), stretch=stretch)

    return Dataset([name for name, *_ in calls], read)


def in_rows(calls: Dataset, reference: Reference, most: int = _MOST_ROWS) -> tuple[Dataset, int] | None:
    """Some rows of the calls, each as a sample, and how many there are. None unless the graph takes rows apart."""
    inputs = reference.batched_inputs
    sizes = [row_count(sample.feed, inputs) for sample in calls]
    if max(sizes, default=0) < 2 or 0 in sizes:
        return None
    places = [(index, row) for index, size in enumerate(sizes) for row in range(size)]
    whole = lru_cache(1)(calls.read)

    def read(place: int) -> Sample:
        index, row = places[place]
        call = whole(index)
        assert call is not None
        part = {name: np.array(call.feed[name][row : row + 1]) for name in inputs}
        return replace(call, name=rows.names[place], feed=call.feed | part)

    rows = Dataset([f"{calls.names[index]}[{row}]" for index, row in places], read)
    first = next(place for place, (_, row) in enumerate(places) if row == 1)
    try:
        is_rowwise = len(form_batches(reference, [reference(read(place)) for place in (first - 1, first)])) == 1
    except InputError:
        return None
    return (rows.spread(most), len(rows)) if is_rowwise else None


def row_count(feed: Feed, inputs: Collection[str]) -> int:
    """The size of these inputs' first axis, or 0 if they have none in common."""
    sizes = {len(array) if (array := feed.get(name)) is not None and array.ndim else 0 for name in inputs}
    return sizes.pop() if len(sizes) == 1 else 0


def start_up_graphs(recordings: Sequence[Recording]) -> set[str]:
    """Those that run only before the first answer, on the same feeds whichever file is first. Never all graphs."""
    runs = [(one.files[run.files[0]].stretch, run) for one in recordings for run in one.runs]
    graphs = {call.graph for _, run in runs for call in run.calls}

    def is_fixed(graph: str) -> bool:
        own = [[call for call in run.calls if call.graph == graph] for _, run in runs]
        is_early = all(call.digest and call.is_early for calls in own for call in calls)
        return is_early and len({frozenset(call.digest for call in calls) for calls in own}) == 1

    fixed = set(filter(is_fixed, graphs)) if len({first for first, _ in runs}) > 1 else set()
    return fixed if fixed != graphs else set()


def tells_files_apart(recording: Recording) -> bool:
    """False for a program that batches its files, or holds its answers back, so that a call may be for any."""
    return len({call.file for call in recording.calls()}) >= 0.75 * len(recording.files)


def answers_of(recordings: Sequence[Recording], most: int | None = None) -> list[Answer]:
    pairs = (pair for recording in recordings for pair in zip(recording.answers, recording.files, strict=True))
    return [without_names(read(), path_of(file)) for read, file in islice(pairs, most)]


def repeated(recorder: Recorder, recording: Recording) -> Recording:
    """In float again. It takes the first files, or all of a batch, since an answer may depend on the others."""
    is_batched = len(recording.runs) < len(recording.files) and not tells_files_apart(recording)
    count = len(recording.runs[0].files) if is_batched else _REPEATED_FILES
    return recorder.repeat(recording.files[:count], "Running it in float again")
