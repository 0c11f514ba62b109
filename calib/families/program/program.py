"""The two kinds of program: a command, and a function in calib's own process."""

import bisect
import copy
import importlib
import itertools
import math
import os
import re
import shutil
import signal
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from calib.data.source import counted
from calib.errors import InputError, ProgramError
from calib.families.program import hook
from calib.families.program.answers import Answer, from_files, from_text, from_value
from calib.families.program.process import STDERR, Hang, WorkFolder

ProgramSource = Sequence[str | os.PathLike[str]] | Callable[[list[Path]], Iterable[Any]]
FILES, FILE, OUT = "{files}", "{file}", "{out}"
DEFAULT_TIMEOUT = 300.0
# Under what each system allows for a command line.
_MOST_CHARACTERS = 30_000 if sys.platform == "win32" else 100_000
_TAIL_LINES, _TAIL_BYTES = 12, 2000
_TRY_IT = "Run it by hand on one of the files, and mend that first."


@dataclass(frozen=True)
class Result:
    """Of one run."""

    answers: Sequence[Callable[[], Answer]]
    """For each file. Pictures and sounds are read only when they are compared."""
    file_at: Callable[[int], int]
    """From the position that the hook noted for a call, to the file whose answer came next."""
    error_output: str = ""


class Program(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def starts_for_each_file(self) -> bool: ...

    def runs(self, files: Sequence[Path]) -> Iterator[Sequence[Path]]:
        """The files of each run."""

    def run(self, files: Sequence[Path], folder: Path, work_folder: WorkFolder) -> Result:
        """`folder` has the hook's settings."""

    def pointed_at(self, folder: Path, in_place_of: Path) -> "Program | None":
        """The same program on another model folder. None if it is not told which folder to use."""


def open_program(given: ProgramSource, timeout: float | None) -> Program:
    if callable(given):
        if timeout is not None:
            raise InputError("timeout", "a function in calib's own process cannot be stopped", "Leave it out.")
        return Function(given)
    if isinstance(given, str) or not given:
        example = f'["python", "app.py", "{FILES}"]'
        raise InputError("program", "it is neither a list of words nor a function", f"Give one such as {example}.")
    if timeout is not None and not (math.isfinite(timeout) and timeout > 0):
        raise InputError("--timeout", f"{timeout:g} is not a time", "Give seconds, as in --timeout 600.")
    return Command(tuple(os.fspath(word) for word in given), timeout or DEFAULT_TIMEOUT)


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]
    timeout: float

    def __post_init__(self) -> None:
        if self._has(FILES) == self._has(FILE):
            cause = f"its command has {'both' if self._has(FILE) else 'neither of'} {FILES} and {FILE}"
            fix = f"Write {FILES} where it takes many data files, or {FILE} where it takes one."
            raise InputError(self.name, cause, fix)
        if any(FILES in word and word != FILES for word in self.words):
            cause = f"{FILES} is part of a longer word, and no shell is there to split it"
            raise InputError(self.name, cause, f"Give it as a word of its own, or use {FILE}.")
        if any(mark in self.words[0] for mark in (FILES, FILE, OUT)) or not shutil.which(self.words[0]):
            fix = "Check its path. A script starts with its Python, as in `-- python app.py {files}`."
            raise InputError(self.words[0], "there is no such program, or it may not be run", fix)

    @property
    def name(self) -> str:
        return next((word for word in self.words if word.endswith(".py")), self.words[0])

    @property
    def starts_for_each_file(self) -> bool:
        return self._has(FILE)

    def _has(self, mark: str) -> bool:
        return any(mark in word for word in self.words)

    def runs(self, files: Sequence[Path]) -> Iterator[Sequence[Path]]:
        most = 1 if self._has(FILE) else max(_MOST_CHARACTERS // max(len(os.fsencode(one)) + 3 for one in files), 1)
        return (files[start : start + most] for start in range(0, len(files), most))

    def pointed_at(self, folder: Path, in_place_of: Path) -> "Command | None":
        def moved(word: str) -> str:
            flag, sign, value = word.partition("=") if "=" in word and not os.path.lexists(word) else ("", "", word)
            path, root = Path(value), in_place_of.resolve()
            if not value or not os.path.exists(value):  # noqa: PTH110 (Path.exists raises for a very long word)
                return word
            for real in (Path(os.path.normpath(path.parent.resolve() / path.name)), path.resolve()):
                if real.is_relative_to(root):
                    return flag + sign + str(folder / real.relative_to(root)) + os.sep * value.endswith(os.sep)
            return word

        words = (self.words[0], *map(moved, self.words[1:]))
        return replace(self, words=words) if words != self.words else None

    def run(self, files: Sequence[Path], folder: Path, work_folder: WorkFolder) -> Result:
        shutil.copyfile(hook.__file__, folder / "sitecustomize.py")
        (written := folder / "written").mkdir()
        marks = {FILE: str(files[0]), OUT: str(written / "answer" if self._has(FILE) else written)}
        words: list[str] = []
        for word in self.words:
            filled = re.sub(r"\{(file|out)\}", lambda mark: marks[mark[0]], word)
            words += map(str, files) if word == FILES else [filled]
        paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
        env = {"PYTHONIOENCODING": "utf-8", **os.environ, "PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"}
        on = files[0].name if len(files) == 1 else f"{len(files):,} files"

        def failure(cause: str, fix: str) -> ProgramError:
            return ProgramError(self.name, cause, fix, _tail(folder / STDERR))

        try:
            code = work_folder.run(words, env, folder, self.timeout, self.timeout * (len(files) + 1))
        except OSError as error:
            raise InputError(self.words[0], f"it cannot be started ({error.strerror})", _TRY_IT) from error
        except Hang as hang:
            fix = "If it needs longer, raise --timeout. It gets no keyboard input."
            raise failure(f"it hangs on {on}: {hang}", fix) from hang
        if code:
            ending = f" If it takes a format from the name's ending, write one, as in {OUT}.png." * (OUT in self.words)
            raise failure(f"it fails on {on}, {_ending(code)}", _TRY_IT + ending)
        printed = (folder / hook.STDOUT).read_bytes()
        if self._has(OUT):
            result = _written(files, written, failure, is_folder=self._has(FILES))
        elif self._has(FILE):
            result = Result([partial(from_text, printed.decode(errors="replace"))], lambda position: 0)
        else:
            result = _lines(files, printed, failure)
        return replace(result, error_output=_tail(folder / STDERR))


Failure = Callable[[str, str], ProgramError]


def _lines(files: Sequence[Path], printed: bytes, failure: Failure) -> Result:
    found = list(re.finditer(rb"[^\n]*\n|[^\n]+", printed))
    found = found if len(found) == len(files) else [line for line in found if line[0].strip()]
    if len(found) != len(files):
        cause = f"its lines do not match the files: it printed {counted(len(found), 'line')} for {len(files):,}"
        raise failure(cause, f"Print one line for each file, and all else as error output. Or use {FILE}.")
    lines, ends = [line[0].decode(errors="replace") for line in found], [line.end() for line in found]
    owners = _owners(files, lines)
    answers = [partial(from_text, line) for _, line in sorted(zip(owners, lines, strict=True))]
    return Result(answers, lambda position: owners[min(bisect.bisect_right(ends, position), len(files) - 1)])


def _owners(files: Sequence[Path], lines: Sequence[str]) -> list[int]:
    """Each line's file. They are in order, unless each line names another, as those of a pool of workers may."""
    for names in ([str(file) for file in files], [file.name for file in files]):
        places = {name: index for index, name in enumerate(names)}
        pattern = re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))))
        named = [places[found[0]] for line in lines if (found := pattern.search(line))]
        if sorted(named) == list(range(len(files))):
            return named
    return list(range(len(files)))


def _written(files: Sequence[Path], folder: Path, failure: Failure, *, is_folder: bool) -> Result:
    found = sorted(path for path in folder.rglob("*") if path.is_file())
    groups: list[list[Path]] = [[] for _ in files]
    for path in found:
        stems = [index for index, file in enumerate(files) if not is_folder or path.name.startswith(file.stem)]
        if stems:
            groups[max(stems, key=lambda index: len(files[index].stem))].append(path)
    for file in itertools.compress(files, (not group for group in groups)):
        fix = f"With {FILES}, {OUT} is a folder, and each answer's name must start as its data file's does."
        raise failure(f"it wrote nothing to {OUT} for {file.name}", fix if is_folder else "Have it write a file there.")
    return Result([partial(from_files, group) for group in groups], lambda position: 0)


def _ending(code: int) -> str:
    return f"with exit code {code}" if code > 0 else f"ended by signal {-code} ({signal.strsignal(-code)})"


def _tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
        return _last_lines(file.read().decode(errors="replace"))


def _last_lines(text: str) -> str:
    return "\n".join(text.strip().splitlines()[-_TAIL_LINES:])


@dataclass(frozen=True)
class Function:
    """It takes a list of paths, and gives an answer for each."""

    function: Callable[[list[Path]], Iterable[Any]]
    starts_for_each_file: bool = False

    @property
    def name(self) -> str:
        return str(getattr(self.function, "__name__", "program"))

    def runs(self, files: Sequence[Path]) -> Iterator[Sequence[Path]]:
        yield files

    def pointed_at(self, folder: Path, in_place_of: Path) -> None:
        return None

    def run(self, files: Sequence[Path], folder: Path, work_folder: WorkFolder) -> Result:
        values: list[Any] = []
        fix = "Make it take a list of paths, and yield one answer for each."
        watch = hook.Watch(folder, values.__len__, is_temporary=True)
        watch.install(importlib.import_module(hook.SESSIONS))
        try:
            given = self.function(list(files))
            for value in [given] if isinstance(given, str | bytes | Mapping) else given:
                values.append(copy.deepcopy(value))  # it may fill one buffer again and again
        except (Exception, SystemExit) as error:  # the caller's own code may raise anything
            cause = f"it fails on {counted(len(files), 'file')}, with {type(error).__name__}"
            raise ProgramError(self.name, cause, fix, _last_lines(traceback.format_exc())) from error
        finally:
            watch.remove()
        if len(values) != len(files):
            cause = f"its answers do not match the files: it gave {len(values):,} for {len(files):,}"
            raise ProgramError(self.name, cause, fix)
        return Result([partial(from_value, value) for value in values], partial(min, len(files) - 1))
