"""Writing files so that nothing is lost or left half written."""

import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from calib.errors import InputError
from calib.landing import move, remove, update_folder
from calib.scratch import Scratch, keeping

_WRITTEN_SUFFIXES = {".onnx", ".data", ".stats", ".checkpoint", ".rounding", ".json", ".md", ".xml", ".html"}


def check_outputs(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Refuse, before any long work, a path that cannot be written or that would replace an input."""
    sources = [path for path in inputs if path.exists()]
    seen: set[Path] = set()
    for path in outputs:
        try:
            if path.is_dir():
                raise _is_folder(path)
            if path.exists() and any(_is_part_of(path, source) for source in sources):
                raise InputError(path, "writing here would replace an input", "Choose another name.")
            if path.exists() and not path.is_file():
                raise InputError(path, "this is not a regular file", "Give the name of a file to write.")
            if path.resolve() in seen:
                raise InputError(path, "two outputs have this name", "Give each its own.")
            seen.add(path.resolve())
            tempfile.TemporaryFile(dir=path.parent).close()
        except OSError as error:
            raise _unwritable(path, error) from error


def check_output_folder(path: Path, inputs: Iterable[Path]) -> None:
    """The same for a folder. It may exist, but may hold no input."""
    try:
        if os.path.lexists(path) and not path.is_dir():
            raise InputError(path, "this is not a folder", "Give the name of a folder to write.")
        places = (place for source in inputs for place in (source, source.parent))  # a link lies apart from its file
        if any(place.resolve().is_relative_to(path.resolve()) for place in places):
            raise InputError(path, "writing here could replace an input", "Choose another folder.")
        tempfile.TemporaryFile(dir=path if path.exists() else path.parent).close()
    except OSError as error:
        raise _unwritable(path, error) from error


def is_plain_file(path: Path) -> bool:
    """calib makes no links, so a link is always the user's."""
    return path.is_file() and not path.is_symlink()


def not_ours(files: Sequence[Path], fate: str = "be replaced") -> InputError:
    """The refusal to touch files that the user did not name, and that are not as calib wrote them."""
    it, was = ("it", "it was") if len(files) == 1 else ("them", "they were")
    cause = f"calib did not write {it}, or {was} changed since, and {'it' if len(files) == 1 else 'they'} would {fate}"
    return InputError(", ".join(map(str, files)), cause, f"Move or delete {it}, or give the output another name.")


def _is_part_of(path: Path, source: Path) -> bool:
    """A folder of samples may also hold what an earlier run wrote."""
    in_folder = source.is_dir() and path.resolve().is_relative_to(source.resolve())
    return path.samefile(source) or (in_folder and path.suffix.lower() not in _WRITTEN_SUFFIXES)


@dataclass(frozen=True)
class _Draft:
    scratch: Scratch
    home: Path
    """The folder that the scratch folder's files move to."""
    path: Path
    earlier: list[Path] = field(default_factory=list)


class Outputs:
    """Files and folders that land together when the `with` block succeeds. Otherwise the earlier files stay.

    Write to the drafts that `file` and `folder` give. Errors about a draft are reworded to name its real path.
    """

    def __init__(self) -> None:
        self._drafts: list[_Draft] = []

    def file(self, path: Path) -> Path:
        """The draft has the same name, and any file written beside it lands beside `path`."""
        return self._draft(path, path.parent) / path.name

    def folder(self, path: Path) -> Path:
        """An empty folder. If `path` exists, files of the same name are replaced and its other files are kept.

        Its update cannot be undone, so give one such folder at most.
        """
        if path.is_dir():  # it may be a mounted volume, into which nothing can be moved from outside
            return self._draft(path, path)
        draft = self.file(path)
        draft.mkdir()
        return draft

    def supersede(self, path: Path, earlier: Iterable[Path]) -> None:
        """These files of an earlier run go when the last draft of `path` lands. Those of a folder are inside it."""
        next(draft for draft in reversed(self._drafts) if draft.path == path).earlier.extend(earlier)

    def _draft(self, path: Path, home: Path) -> Path:
        try:
            self._drafts.append(_Draft(Scratch(home), home, path))
        except OSError as error:
            raise _unwritable(path, error) from error
        return self._drafts[-1].scratch.path

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None:
                self._land()
            elif isinstance(error, OSError) and self._drafts:
                raise _unwritable(self._real(error.filename) or self._drafts[-1].path, error) from error
            elif isinstance(error, InputError) and (real := self._real(error.subject)):
                raise InputError(real, error.cause, error.fix) from error
        finally:
            for draft in self._drafts:
                draft.scratch.close()

    def _real(self, subject: object) -> Path | None:
        file = Path(str(subject))
        draft = next((draft for draft in self._drafts if file.is_relative_to(draft.scratch.path)), None)
        return draft.home / file.relative_to(draft.scratch.path) if draft else None

    def _land(self) -> None:
        with keeping, ExitStack() as undo:
            # The update of a folder cannot be undone, so it comes last.
            for draft in sorted(self._drafts, key=lambda draft: draft.home == draft.path):
                try:
                    _land(draft, undo)
                except OSError as error:
                    raise _unwritable(draft.path, error) from error
            undo.pop_all()


def _land(draft: _Draft, undo: ExitStack) -> None:
    files, home = draft.scratch.path, draft.home
    if home == draft.path:
        update_folder(home, Path(*files.parts[-2:]), [file.relative_to(home) for file in draft.earlier])
        return
    # The main file goes last, so that it never names a companion that is not there yet.
    for file in sorted(files.iterdir(), key=lambda file: file.name == draft.path.name):
        if (home / file.name).is_dir():
            raise _is_folder(home / file.name)
        move(file, home / file.name, files.parent, undo)
    for file in draft.earlier:
        remove(file, files.parent, undo)


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a draft of `path`. It, and any file written beside it, moves into place if the block succeeds."""
    with Outputs() as outputs:
        yield outputs.file(path)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically."""
    with staged(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def total_size(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def sha256(files: Iterable[Path]) -> str:
    """The digest of the files' bytes, one after another."""
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def _is_folder(path: Path) -> InputError:
    return InputError(path, "this is a folder", "Give the name of a file to write.")


def _unwritable(path: Path, error: OSError) -> InputError:
    cause = f"cannot be written ({os.strerror(error.errno) if error.errno else error})"
    return InputError(path, cause, "Choose a folder that exists, has room and may be written to.")
