"""Writing files so that nothing is lost or left half written."""

import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from calib.errors import InputError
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
        if path.exists() and not path.is_dir():
            raise InputError(path, "this is not a folder", "Give the name of a folder to write.")
        places = (place for source in inputs for place in (source, source.parent))  # a link lies apart from its file
        if any(place.resolve().is_relative_to(path.resolve()) for place in places):
            raise InputError(path, "writing here could replace an input", "Choose another folder.")
        tempfile.TemporaryFile(dir=path if path.exists() else path.parent).close()
    except OSError as error:
        raise _unwritable(path, error) from error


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
        """An empty folder. If `path` exists, files of the same name are replaced and its other files are kept."""
        if path.is_dir():  # it may be a mounted volume, into which nothing can be moved from outside
            return self._draft(path, path)
        draft = self.file(path)
        draft.mkdir()
        return draft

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
            for draft in self._drafts:
                # The main file goes last, so that it never names a companion that is not there yet.
                for file in sorted(draft.scratch.path.iterdir(), key=lambda file: file.name == draft.path.name):
                    _move(file, draft.home / file.name, draft.scratch.path.parent, undo)
            undo.pop_all()


def _move(draft: Path, path: Path, attic: Path, undo: ExitStack) -> None:
    """What it replaces is kept in `attic`, and `undo` learns how to put it back."""
    try:
        if path.is_dir():
            if not draft.is_dir():
                raise _is_folder(path)
            for inner in sorted(draft.iterdir()):
                _move(inner, path / inner.name, attic, undo)
            return
        if os.path.lexists(path):
            earlier = Path(tempfile.mkdtemp(dir=attic)) / "earlier"
            undo.callback(_put_back, earlier, path)
            try:
                os.link(path, earlier, follow_symlinks=False)  # so that a reader never finds the name missing
            except (OSError, NotImplementedError):
                path.rename(earlier)
        else:
            undo.callback(_put_back, path, draft)
        draft.replace(path)
    except OSError as error:
        raise _unwritable(path, error) from error


def _put_back(moved: Path, path: Path) -> None:
    with suppress(OSError):  # the move itself may be what failed
        moved.replace(path)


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
