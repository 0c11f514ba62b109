"""One pass of a program over some files: its answers, its calls of each graph, and a sample of their feeds."""

import json
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from calib.data.dataset import Dataset, Feed, Sample
from calib.errors import ProgramError
from calib.families.program.answers import Answer
from calib.families.program.files import path_of
from calib.families.program.graphs import ProgramGraphs
from calib.families.program.hook import EVENTS, SETTINGS
from calib.families.program.process import WorkFolder
from calib.families.program.program import Program
from calib.progress import Progress

MOST_BYTES, MOST_CALLS = 512 << 20, 256
"""Of one graph in one pass. Its calls with an empty input, such as a decoder's prompts, get as much again."""
SLOW_SECONDS = 0.5
"""A call at start-up that takes longer is worth keeping the result of."""


@dataclass(frozen=True)
class RecordedCall:
    graph: str
    digest: str
    """Of its feed. Empty if that could not be read."""
    file: int
    """The place of the file whose answer came next."""
    is_early: bool
    """Whether its run had given no answer yet."""
    start: float
    seconds: float
    overhead: float
    """The seconds that the hook added."""

    @property
    def end(self) -> float:
        return self.start + self.overhead + self.seconds


@dataclass(frozen=True)
class ProgramRun:
    """From the program's start to its end."""

    files: range
    calls: Sequence[RecordedCall]
    seconds: float


@dataclass
class Recording:
    files: Sequence[Sample]
    graphs: ProgramGraphs
    folder: Path
    starts_each_time: bool
    """Whether the program starts anew for each file, so that its start-up is part of a file's time."""
    answers: list[Callable[[], Answer]] = field(default_factory=list)
    runs: list[ProgramRun] = field(default_factory=list)
    opened: set[str] = field(default_factory=set)
    foreign: set[str] = field(default_factory=set)
    """The models that it opened outside the given folder."""
    outputs: dict[str, set[str]] = field(default_factory=dict)
    """Those that it asked each graph for."""
    unrecorded: dict[str, str] = field(default_factory=dict)
    """Why calls of a graph could not be recorded."""
    threads: set[int] = field(default_factory=set)
    read: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    """The names in the model's folder that Python opened for reading, and for writing."""
    error_output: str = ""

    @property
    def called(self) -> list[str]:
        return [name for name in self.graphs.paths if name in self.outputs]

    def calls(self, graph: str | None = None) -> list[RecordedCall]:
        return [call for run in self.runs for call in run.calls if graph in (None, call.graph)]

    def kept(self, graph: str) -> list[tuple[RecordedCall, Path]]:
        """In order, and each feed once."""
        index = list(self.graphs.paths).index(graph)
        files = {file.stem: file for file in self.folder.glob(f"{index}-*/*.npz")}
        return [(call, files.pop(call.digest)) for call in self.calls(graph) if call.digest in files]

    def first_feed(self, graph: str) -> Feed:
        """Empty if none was kept."""
        return next((read_feed(file) for _, file in self.kept(graph)), {})

    def add_run(self, events: Path, files: range, file_at: Callable[[int], int], seconds: float) -> None:
        calls = []
        for event in map(json.loads, events.read_bytes().split(b"\n")[:-1]):
            match event:
                case {"call": [graph, digest, position, *times]}:
                    calls.append(RecordedCall(graph, digest, files[file_at(position)], not position, *times))
                case {"opened": graph}:
                    self.opened.add(graph)
                case {"foreign": source}:
                    self.foreign.add(source)
                case {"asked": graph, "outputs": outputs}:
                    self.outputs.setdefault(graph, set()).update(outputs)
                case {"unrecorded": graph, "why": why}:
                    self.unrecorded[graph] = why
                case {"read": name}:
                    self.read.add(name)
                case {"wrote": name}:
                    self.written.add(name)
                case {"threads": threads}:
                    self.threads.add(threads)
        self.runs.append(ProgramRun(files, calls, seconds))


def read_feed(file: Path) -> Feed:
    with np.load(file, allow_pickle=False) as stored:
        arrays = {str(name): stored[f"arr_{index}"] for index, name in enumerate(stored["names"])}
    return {name: array.astype(object) if array.dtype.kind == "U" else array for name, array in arrays.items()}


@dataclass(frozen=True)
class Recorder:
    program: Program
    graphs: ProgramGraphs
    work_folder: WorkFolder
    progress: Progress
    reused: set[str] = field(default_factory=set)
    """The graphs for which a slow call at start-up may be answered from an earlier run."""

    def record(self, files: Sequence[Sample], stage: str, *, one_by_one: bool = False) -> Recording:
        """In float, with the feeds."""
        with _in_float():
            return self._pass(files, stage, {}, keeps_feeds=True, one_by_one=one_by_one)

    def repeat(self, files: Sequence[Sample], stage: str) -> Recording:
        with _in_float():
            return self.rerun(files, stage, {})

    def rerun(self, files: Sequence[Sample], stage: str, swaps: Mapping[str, Path]) -> Recording:
        """`swaps` are opened in the place of the graphs of these names."""
        return self._pass(files, stage, swaps, keeps_feeds=False, one_by_one=False)

    def _pass(
        self, files: Sequence[Sample], stage: str, swaps: Mapping[str, Path], *, keeps_feeds: bool, one_by_one: bool
    ) -> Recording:
        recording = Recording(files, self.graphs, self.work_folder.new_folder(), self.program.starts_for_each_file)
        paths = [*map(path_of, files)]
        settings = {
            "root": os.path.abspath(self.graphs.given),  # noqa: PTH100 (as the hook spells paths)
            "graphs": {name: str(path.absolute()) for name, path in self.graphs.paths.items()},
            "swaps": {name: str(path.absolute()) for name, path in swaps.items()},
            "calls": str(recording.folder) if keeps_feeds else None,
            "most_bytes": MOST_BYTES,
            "most_calls": MOST_CALLS,
            "results": str(self.work_folder.results),
            "reused": sorted(self.reused),
            "slow": SLOW_SECONDS,
        }
        for some in ([path] for path in paths) if one_by_one else self.program.runs(paths):
            self.progress(stage, done := len(recording.answers), len(files))
            folder = self.work_folder.new_folder()
            (folder / SETTINGS).write_text(json.dumps(settings), encoding="utf-8")
            (folder / EVENTS).touch()
            start = time.perf_counter()
            result = self.program.run(some, folder, self.work_folder)
            recording.add_run(
                folder / EVENTS, range(done, done + len(some)), result.file_at, time.perf_counter() - start
            )
            recording.answers += result.answers
            recording.error_output = result.error_output
        return recording

    def reuse(self, start_up: set[str]) -> None:
        """From now on, spare these graphs' slow calls, unless the start-up is part of each file's time."""
        if not self.program.starts_for_each_file:
            self.reused.update(start_up)

    def without_bad(self, files: Dataset) -> Dataset:
        """Without the files that the float program fails on. If it fails on all, the fault is the program's."""
        samples, errors = list(files), dict[int, ProgramError]()

        def try_out(places: range) -> None:
            try:
                self.repeat([samples[place] for place in places], "Looking for files that it fails on")
            except ProgramError as error:
                if len(places) == 1:
                    errors[places[0]] = error
                for half in (places[: len(places) // 2], places[len(places) // 2 :]) if len(places) > 1 else ():
                    try_out(half)

        for places in (
            [range(at, at + 1) for at in range(len(files))]
            if self.program.starts_for_each_file
            else [range(len(files))]
        ):
            try_out(places)
        if len(errors) == len(files):
            raise errors[0]
        files.warnings.extend(f"Skipped {files.names[place]}: {error.cause}." for place, error in errors.items())
        return files.subset(place for place in range(len(files)) if place not in errors)

    def check_called(self, recording: Recording) -> None:
        if recording.called:
            return
        cause = f"it opened none of the graphs in {self.graphs.given}"
        if recording.opened:
            cause = f"it opened {', '.join(sorted(recording.opened))}, but ran none of the graphs"
            fix = "Give files that it has work for, and turn off any cache of its answers."
        elif recording.foreign:
            cause += f", but {', '.join(sorted(recording.foreign)[:3])}"
            fix = "Point it at the float graphs, and have it open them as they are."
        else:
            fix = (
                "calib sees only what Python's onnxruntime package opens. It cannot see a runtime that is built into a"
                " library or a program, as with sherpa-onnx or Rust, nor a Python that ignores PYTHONPATH."
            )
        raise ProgramError(self.program.name, cause, fix, recording.error_output)


@contextmanager
def _in_float() -> Iterator[None]:
    try:
        yield
    except ProgramError as error:
        cause = f"with the float graphs, {error.cause}"
        raise ProgramError(error.subject, cause, error.fix, error.error_output) from error.__cause__
