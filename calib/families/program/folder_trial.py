"""Showing that the new folder replaces the float one, by running the program on it.

Python tells which files it opens, and native libraries do not. So if the program misses something, trials on parts of
what was left out find the files that it needs.
"""

import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from calib.errors import ProgramError, some_of
from calib.families.program.findings import Findings
from calib.families.program.gate import ProgramGate, failure
from calib.families.program.output import ProgramFolder
from calib.families.program.recording import Recorder, Recording
from calib.objective.check import finding

FOLDER = "new folder"
"""The kind of the check."""
# Each trial costs the program's start-up. One needed file among a thousand takes about twenty.
_MOST_TRIALS = 100


@dataclass(frozen=True)
class _Outcome:
    problem: str | None = None
    error_output: str = ""
    recording: Recording | None = None


def add_files_read(folder: ProgramFolder, recordings: Iterable[Recording]) -> None:
    """A hidden file, such as .env, has to prove that it is needed."""
    folder.add(name for name in folder.files_read(recordings) if not any(one[0] == "." for one in name.parts))


class FolderTrial:
    def __init__(self, folder: ProgramFolder, recorder: Recorder, gate: ProgramGate) -> None:
        self._folder, self._recorder, self._gate, self._trials = folder, recorder, gate, 0

    def prove(self) -> Findings:
        """After the gate has run the quantized graphs. It adds the files that turn out to be needed."""
        folder, notes = self._folder, list[str]()
        if self._recorder.program.pointed_at(folder.path, folder.root) is None:
            return self._unproven("calib cannot point the program at another folder, as no word of a command names it")
        outcome, rest = self._try([]), list(folder.left_out())
        if outcome.problem and rest and not self._try(rest).problem:
            needed = self._needed(rest, [], [])
            if self._trials < _MOST_TRIALS:
                folder.add(needed)
                notes += [f"Also copied, since the program fails or differs without: {_listed(needed)}."] * bool(needed)
                outcome = self._try([])
        if outcome.recording is None or outcome.problem:
            hint = f". Copy what it needs of these: {_listed(rest)}" * bool(rest)
            return failure(FOLDER, f"when it is given the new folder, {outcome.problem}{hint}", outcome.error_output)
        if outcome.recording.foreign - self._gate.first.foreign or folder.files_read([outcome.recording]):
            return self._unproven("The program reads the float folder even when its command names the new one")
        return Findings(
            (finding(FOLDER, None, True, "it gives the same answers from the new folder"),), notes=(*notes,)
        )

    def _unproven(self, cause: str) -> Findings:
        if not (rest := list(self._folder.left_out())):
            return Findings()
        note = (
            f"Try the program on the new folder before you ship it. {cause}. A native library may read a file unseen,"
            f" so copy any of these that it needs: {_listed(rest)}."
        )
        return Findings(notes=(note,))

    def _needed(self, suspects: Sequence[Path], given: Sequence[Path], folders: Sequence[Path]) -> list[Path]:
        """The files among `suspects` that it cannot do without, where it works with them and those `given`."""
        if not suspects or self._trials >= _MOST_TRIALS or not self._try(given, folders).problem:
            return []
        if len(suspects) > 1:
            first, second = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
            found = self._needed(first, [*given, *second], folders)
            return found + self._needed(second, [*given, *found], folders)
        (name,) = suspects
        if (self._folder.root / name).is_dir():
            return self._needed(list(self._folder.left_out(name)), given, [*folders, name])
        return [name]

    def _try(self, extra: Sequence[Path], folders: Sequence[Path] = ()) -> _Outcome:
        """On a stand-in of links, so that what the program writes there is not published. `folders` are made empty."""
        recorder, root, self._trials = self._recorder, self._folder.root, self._trials + 1
        place = recorder.work_folder.new_folder() / self._folder.path.resolve().name
        for name in folders:
            (place / name).mkdir(parents=True, exist_ok=True)
        for name, target in ({name: root / name for name in extra} | self._folder.written).items():
            _link(place / name, target.resolve())
        program = recorder.program.pointed_at(place, root)
        assert program is not None
        paths = {name: place / name for name in recorder.graphs.paths if (place / name).exists()}
        try:
            recording, changed = self._gate.run_again(
                replace(recorder, program=program, graphs=replace(recorder.graphs, paths=paths))
            )
        except ProgramError as error:
            return _Outcome(error.cause, error.error_output)
        if recording.foreign - self._gate.first.foreign:  # it opened the float graphs, so its answers say nothing
            changed = []
        return _Outcome(f"its answers change in {some_of(changed)}" if changed else None, "", recording)


def _link(link: Path, target: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    try:
        link.symlink_to(target, target.is_dir())
    except OSError:  # Windows lets few users make links
        (shutil.copytree if target.is_dir() else shutil.copyfile)(target, link)


def _listed(names: Iterable[Path]) -> str:
    return some_of([name.as_posix() for name in names], 10)
