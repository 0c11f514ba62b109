"""What every reader is given, and what it hands back."""

import bisect
import functools
import gzip
import io
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, overload

from calib.data.dataset import Label
from calib.data.options import DataOptions
from calib.data.signature import MAX_SAMPLE_BYTES, TensorSpec, listed
from calib.errors import InputError, unreadable

Opened = TypeVar("Opened")

MAX_UNPACKED_BYTES = 64 * 2**30
_PIECE_BYTES, _SNIFFED_BYTES = 2**22, 2**16

LABEL = "\0label"
"""The key under which a reader passes on a label that it found in the data. No input has such a name."""
PICTURE = "\0picture"
"""The same for the `Picture` that it read."""
PARTIAL = "\0partial"
"""Present if the sample is only part of its file, which the file's transcript does not describe."""

Labeller = Callable[[int, str, Mapping[str, Any]], Label]
"""From a sample's position, its name and what its reader found, to its label."""


@dataclass
class ReadRequest:
    """One opening of one data set."""

    inputs: tuple[TensorSpec, ...]
    """All of the model's inputs, in its order."""
    wanted: tuple[TensorSpec, ...]
    """Those that the data must supply."""
    options: DataOptions
    model: Path = Path()
    outputs: tuple[TensorSpec, ...] = ()
    metadata: Mapping[str, str] = field(default_factory=dict)
    validates: bool = False
    """Whether the pictures are those of a data.yaml, which Ultralytics sizes a little differently."""
    warnings: list[str] = field(default_factory=list)
    _skipped: set[str] = field(default_factory=set)
    _tally_index: int = 0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def label_names(self) -> tuple[str, ...]:
        """The columns or keys that would hold a label."""
        names = (self.options.label_column,) if self.options.label_column else ("label", "labels")
        return tuple(name for name in names if all(name != spec.name for spec in self.inputs))

    def beside_model(self, name: str) -> Path | None:
        return next((folder / name for folder in settings_folders(self.model) if (folder / name).is_file()), None)

    def found(self, look: Callable[[Path], Path | None], samples: str) -> Path | None:
        """The model's own settings file, for a user who named none. It is named, as it might be another model's."""
        file = next(filter(None, map(look, settings_folders(self.model))), None)
        if file is not None:
            self.warn(f"The {samples} are prepared by {file.name} from the model's folder.")
        return file

    def find_input(self, name: str) -> TensorSpec | None:
        return next((spec for spec in self.wanted if spec.name == name), None)

    def only_input(self, subject: object, kind: str, besides: TensorSpec | None = None) -> TensorSpec:
        others = [spec for spec in self.wanted if spec is not besides]
        if len(others) != 1:
            fix = "Fix the others with --input NAME=VALUE or --state OUTPUT=INPUT, or use --loader."
            raise InputError(subject, f"{kind} can fill one input, but the model takes {listed(self.wanted)}", fix)
        return others[0]

    def warn(self, message: str) -> None:
        with self._lock:
            if message not in self.warnings:
                self.warnings.append(message)

    @contextmanager
    def skipping(self) -> Iterator[None]:
        """With `skip_bad`, an InputError in the block is counted and listed instead of raised."""
        try:
            yield
        except InputError as error:
            if not self.options.skip_bad:
                raise
            self._list_skipped(error)

    def _list_skipped(self, error: InputError) -> None:
        with self._lock:
            if error.subject in self._skipped:
                return
            if not self._skipped:
                self._tally_index = len(self.warnings)
                self.warnings.append("")
            self._skipped.add(error.subject)
            self.warnings[self._tally_index] = f"Skipped {counted(len(self._skipped), 'bad sample')}."
            self.warnings.append(f"Skipped {error.subject}: {error.cause.rstrip('.')}.")


@dataclass(frozen=True)
class SampleSource:
    """Samples as a reader finds them: arrays by name, not yet in the model's types."""

    folder: Path
    """What the names are relative to."""
    names: Sequence[str]
    read: Callable[[int], Mapping[str, Any]]
    find_labels: Callable[[], Labeller | None] | None = None
    """For a format that has labels of its own, apart from the samples."""
    options: tuple[str, ...] = ()
    """Those of its reader that these files have a use for."""

    def recording(self, index: int) -> object:
        """Equal for the steps of one stream: the pieces of a file, or else the files of a folder."""
        if isinstance(self.names, Pieces):
            return self.names.locate(index)[0]
        return self.names[index].rpartition("/")[0]


class Pieces(Sequence[str]):
    """The names of samples from files that each hold several, made on demand because there may be millions."""

    def __init__(self, counts: Sequence[int], name: Callable[[int, int], str]) -> None:
        self._starts = [0, *itertools.accumulate(counts)]
        self._name = name

    @classmethod
    def indexed(cls, files: Sequence[str], counts: Sequence[int]) -> "Pieces":
        return cls(counts, lambda file, piece: files[file] if counts[file] == 1 else f"{files[file]}[{piece}]")

    def locate(self, index: int) -> tuple[int, int]:
        """Which file, and which piece of it."""
        index = range(len(self))[index]
        file = bisect.bisect_right(self._starts, index) - 1
        return file, index - self._starts[file]

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        return self._name(*self.locate(index))


def shared_cache(size: int) -> Callable[[Callable[[int], Opened]], Callable[[int], Opened]]:
    """Keep the last few files open. Threads that want the same one wait for it, and do not each decode a copy."""

    def decorate(open_file: Callable[[int], Opened]) -> Callable[[int], Opened]:
        cached, lock = functools.lru_cache(size)(open_file), threading.Lock()

        def locked(file: int) -> Opened:
            with lock:
                return cached(file)

        return locked

    return decorate


def settings_folders(model: Path) -> list[Path]:
    """Hugging Face repositories keep their graphs in onnx/, below their settings."""
    folder = model.absolute().parent
    return [folder, folder.parent] if folder.name == "onnx" else [folder]


def suffix(name: str) -> str:
    """In lower case and without its dot. A compressed file keeps both of its suffixes, as in `csv.gz`."""
    _, *endings = name.rpartition("/")[2].lower().split(".")
    return ".".join(endings[-2:] if endings[-1:] == ["gz"] and len(endings) > 1 else endings[-1:])


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def check_size(subject: object, size: int, limit: int = MAX_SAMPLE_BYTES) -> None:
    if size > limit:
        cause = f"would take {size / 2**30:,.1f} GiB once read, and the limit is {limit // 2**30} GiB"
        raise InputError(subject, cause, "Split it into smaller files.")


@contextmanager
def decoding(path: object, kind: str) -> Iterator[None]:
    """Blame the file for what its decoder raises. Decoders of damaged input fail in too many ways to list."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.filename is not None:
            raise unreadable(path, error, "Check the path and its permissions.") from error
        if isinstance(error, UnicodeDecodeError) and error.encoding == "utf-8" and kind == "text":
            line = error.object.count(b"\n", 0, error.start) + 1
            raise InputError(f"{path}:{line}", "is not UTF-8 text", "Save the file as UTF-8.") from error
        cause = f"is damaged, or is not {kind} ({' '.join(str(error).split())[:160] or type(error).__name__})"
        raise InputError(path, cause, "Replace or remove it. For a sample, --skip-bad goes on without it.") from error


def plain_suffix(path: Path) -> str:
    """Of what the file holds once it is unpacked."""
    return suffix(path.name).removesuffix(".gz")


def read_text(path: Path) -> str:
    """The file's text, with every kind of line ending as a newline."""
    with decoding(path, "text"), _open_bytes(path) as file:
        check_size(path, path.stat().st_size)
        content = io.BytesIO()
        while piece := file.read(_PIECE_BYTES):  # a packed file does not say how large it is
            check_size(path, content.tell() + len(piece))
            content.write(piece)
        content.seek(0)
        text = io.TextIOWrapper(content, encoding="utf-8-sig").read()
    if "\0" in text:
        raise InputError(path, "holds NUL bytes, so it is not UTF-8 text", "Save the file as UTF-8.")
    return text


def first_lines(path: Path) -> list[str]:
    """Enough to tell what kind of text the file holds. A last line that is cut short is cut at a separator."""
    with decoding(path, "text"), _open_bytes(path) as file:
        start = file.read(_SNIFFED_BYTES)
    if len(start) == _SNIFFED_BYTES:
        start = start[: start.rfind(b"\n") if b"\n" in start else max(map(start.rfind, b" ,;\t"))]
    return start.decode("utf-8-sig", errors="replace").splitlines()


def _open_bytes(path: Path) -> io.BufferedIOBase:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")
