"""Array file formats, opened so that an array can be read whole or a row at a time."""

import functools
import io
import math
import re
import shutil
import threading
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np
import onnx
from numpy.typing import NDArray

from calib.data.conform import UNNAMED
from calib.data.source import MAX_UNPACKED_BYTES, check_size, decoding, read_text, suffix
from calib.data.spool import check_room
from calib.errors import InputError, import_extra
from calib.scratch import Scratch

_KEPT_IN_MEMORY_BYTES = 32 * 2**20
_DECIMAL_TEXT = re.compile(rb"(\xef\xbb\xbf)?\s*[-+.0-9][-+.0-9eE]*\s[-+.,0-9eEinfaINFA\s]*")


class Stored(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    def whole(self) -> NDArray[Any]: ...
    def row(self, index: int) -> NDArray[Any]: ...


@dataclass(frozen=True)
class Loaded:
    array: NDArray[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    def whole(self) -> NDArray[Any]:
        return self.array

    def row(self, index: int) -> NDArray[Any]:
        return np.array(self.array[index])


@dataclass(frozen=True)
class Flat:
    """Values that lie in a file one after another. Plain reads keep memory flat, which a memory map would not."""

    path: Path
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran: bool = False

    def whole(self) -> NDArray[Any]:
        return self._read(self.offset, self.shape)

    def row(self, index: int) -> NDArray[Any]:
        if self.fortran:  # a row is scattered across the whole file
            with decoding(self.path, "an array"):
                return np.array(np.memmap(self.path, self.dtype, "r", self.offset, self.shape, "F")[index])
        return self._read(self.offset + index * _byte_count(self.dtype, self.shape[1:]), self.shape[1:])

    def _read(self, offset: int, shape: tuple[int, ...]) -> NDArray[Any]:
        check_size(self.path, _byte_count(self.dtype, shape))
        with decoding(self.path, "an array"):
            values = np.fromfile(self.path, self.dtype, math.prod(shape), offset=offset)
            return values.reshape(shape, order="F" if self.fortran else "C")


class Zipped:
    """One array of a .npz file. Nothing is read until it is asked for, so other keys cost nothing."""

    def __init__(self, path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
        self._path, self._archive, self._member = path, archive, member
        self._rows: Stored | None = None
        self._lock = threading.Lock()

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout().shape

    def whole(self) -> NDArray[Any]:
        check_size(self._path, self._member.file_size)
        with decoding(self._path, "a .npz file"), self._archive.open(self._member) as stream:
            layout = _npy_layout(stream, self._path, self._member.file_size)
            values = np.frombuffer(stream.read(_byte_count(layout.dtype, layout.shape)), layout.dtype)
            return values.reshape(layout.shape, order="F" if layout.fortran else "C").copy()

    def row(self, index: int) -> NDArray[Any]:
        with self._lock:
            if self._rows is None:
                self._rows = (
                    Loaded(self.whole()) if self._member.file_size <= _KEPT_IN_MEMORY_BYTES else self._on_disk()
                )
        return self._rows.row(index)

    def _layout(self) -> Flat:
        check_size(self._path, self._member.file_size, MAX_UNPACKED_BYTES)
        with decoding(self._path, "a .npz file"), self._archive.open(self._member) as stream:
            return _npy_layout(stream, self._path, self._member.file_size)

    def _on_disk(self) -> Flat:
        layout = self._layout()
        self._scratch = Scratch()
        check_room(self._scratch, self._path, self._member.file_size)
        unpacked = self._scratch.path / "unpacked.npy"
        with (
            decoding(self._path, "a .npz file"),
            self._archive.open(self._member) as stream,
            unpacked.open("wb") as file,
        ):
            shutil.copyfileobj(stream, file)
        return Flat(unpacked, layout.offset, layout.dtype, layout.shape, layout.fortran)


@dataclass(frozen=True)
class Safetensor:
    path: Path
    file: Any
    key: str

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.file.get_slice(self.key).get_shape())

    def whole(self) -> NDArray[Any]:
        return self._read(self.shape, lambda: self.file.get_tensor(self.key))

    def row(self, index: int) -> NDArray[Any]:
        return self._read(self.shape[1:], lambda: self.file.get_slice(self.key)[index : index + 1][0])

    def _read(self, shape: tuple[int, ...], read: Callable[[], Any]) -> NDArray[Any]:
        bits = re.search(r"\d+", self.file.get_slice(self.key).get_dtype())
        check_size(self.path, math.prod(shape) * (int(bits[0]) if bits else 8) // 8)
        with decoding(self.path, "a .safetensors file"):
            return np.asarray(read())


def is_headerless(path: Path) -> bool:
    return suffix(path.name) not in _OPENERS


def open_arrays(path: Path) -> dict[str, Stored]:
    """The arrays of a file that states their types and shapes."""
    with decoding(path, f"a .{suffix(path.name)} file"):
        return _OPENERS[suffix(path.name)](path)


def open_headerless(path: Path, dtype: np.dtype[Any]) -> Flat | Loaded:
    """A flat run of values: little-endian `dtype`, or decimal text as ArmnnQuantizer reads it."""
    with decoding(path, "a tensor"), path.open("rb") as file:
        start, size = file.read(4096), path.stat().st_size
    if suffix(path.name) not in ("raw", "bin") or _DECIMAL_TEXT.fullmatch(start):
        words = read_text(path).split()
        with decoding(path, "a tensor of decimal numbers with spaces between them"):
            whole_numbers = dtype.kind in "iu" and all(word.lstrip("+-").isdigit() for word in words)
            return Loaded(np.array(words, np.int64 if whole_numbers else np.float64))
    if dtype.kind == "O" or size % dtype.itemsize:
        cause = f"its {size:,} bytes are not a whole number of {dtype.name} values"
        raise InputError(path, cause, "Write the values in the model's type, with no header.")
    return Flat(path, 0, dtype.newbyteorder("<"), (size // dtype.itemsize,))


def _open_npy(path: Path) -> dict[str, Stored]:
    with path.open("rb") as file:
        return {UNNAMED: _npy_layout(file, path, path.stat().st_size)}


def _open_npz(path: Path) -> dict[str, Stored]:
    archive = zipfile.ZipFile(path)  # closed when the last of its arrays is dropped
    return {member.filename.removesuffix(".npy"): Zipped(path, archive, member) for member in archive.infolist()}


def _open_safetensors(path: Path) -> dict[str, Stored]:
    file = import_extra("safetensors", "safetensors").safe_open(path, framework="numpy")
    return {key: Safetensor(path, file, key) for key in file.keys()}  # noqa: SIM118 (it is not a dict)


def _open_pb(path: Path) -> dict[str, Stored]:
    check_size(path, path.stat().st_size)
    tensor = onnx.load_tensor(path, format="protobuf")
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise InputError(path, "keeps its values in another file", "Save the tensor with its data inside.")
    return {tensor.name or UNNAMED: Loaded(onnx.numpy_helper.to_array(tensor).copy())}


_OPENERS = {"npy": _open_npy, "npz": _open_npz, "safetensors": _open_safetensors, "pb": _open_pb}


def _npy_layout(stream: IO[bytes], path: Path, size: int) -> Flat:
    major, _ = np.lib.format.read_magic(stream)
    length = stream.read(2 if major == 1 else 4)
    header = length + stream.read(min(int.from_bytes(length, "little"), 2**16))
    shape, fortran, dtype = _parse_header(major, header)
    if dtype.hasobject:
        fix = "Save plain numeric arrays: one for each input with np.savez, and one file for each shape."
        raise InputError(path, "holds pickled Python objects, which could run code and are never loaded", fix)
    offset = np.lib.format.MAGIC_LEN + len(header)
    if min(shape, default=0) < 0 or offset + _byte_count(dtype, shape) > size:
        cause = f"truncated: its header promises {_byte_count(dtype, shape):,} bytes, and {size - offset:,} follow"
        raise InputError(path, cause, "Copy or save it again, or pass --skip-bad.")
    return Flat(path, offset, dtype, shape, fortran)


@functools.lru_cache(maxsize=1024)
def _parse_header(major: int, header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Cached because parsing costs more than reading a small array, and most files of a set share one header."""
    parse = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    return parse(io.BytesIO(header))


def _byte_count(dtype: np.dtype[Any], shape: tuple[int, ...]) -> int:
    return dtype.itemsize * math.prod(shape)
