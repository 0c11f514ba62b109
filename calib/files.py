"""Writing files so that nothing is lost or left half written."""

import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from calib.errors import InputError

_WRITTEN_SUFFIXES = {".onnx", ".data", ".stats", ".checkpoint", ".rounding", ".json", ".md", ".xml", ".html"}


def check_outputs(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Refuse, before any long work, a path that cannot be written or that would replace an input."""
    sources = [path for path in inputs if path.exists()]
    seen: set[Path] = set()
    for path in outputs:
        try:
            if path.is_dir():
                raise InputError(path, "this is a folder", "Give the name of a file to write.")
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


def _is_part_of(path: Path, source: Path) -> bool:
    """A folder of samples may also hold what an earlier run wrote."""
    in_folder = source.is_dir() and path.resolve().is_relative_to(source.resolve())
    return path.samefile(source) or (in_folder and path.suffix.lower() not in _WRITTEN_SUFFIXES)


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a stand-in for `path`. It, and any file written beside it, moves into place if the block succeeds."""
    try:
        folder = tempfile.TemporaryDirectory(dir=path.parent, prefix=".calib-")
    except OSError as error:
        raise _unwritable(path, error) from error
    with folder:
        draft = Path(folder.name) / path.name
        try:
            yield draft
            # The main file goes last, so that it never names a companion that is not there yet.
            for file in sorted(draft.parent.iterdir(), key=lambda file: file == draft):
                file.replace(path.with_name(file.name))
        except OSError as error:
            raise _unwritable(path, error) from error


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


def _unwritable(path: Path, error: OSError) -> InputError:
    cause = f"cannot be written ({os.strerror(error.errno) if error.errno else error})"
    return InputError(path, cause, "Choose a folder that exists, has room and may be written to.")
