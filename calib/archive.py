"""NumPy archives whose bytes depend on nothing but their arrays."""

import io
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray


class DamagedArchive(Exception):
    """The caller knows what the file should have been."""


def write_archive(file: Path | IO[bytes], arrays: Iterable[tuple[str, NDArray[Any]]], level: int) -> None:
    """Not np.savez: a fixed date makes equal arrays equal files, and a low `level` is several times quicker."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays:
            member = io.BytesIO()
            np.save(member, array, allow_pickle=False)
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), member.getvalue(), zipfile.ZIP_DEFLATED, level)


def read_archive(file: IO[bytes], types: Mapping[str, type[np.generic]] | None) -> dict[str, NDArray[Any]]:
    """The named arrays, each in its type. With None, all as they are."""
    try:
        with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            if types is None:
                return dict(archive)
            return {name: archive[name].astype(dtype, casting="safe", copy=False) for name, dtype in types.items()}
    except Exception as error:  # zipfile, its codecs and NumPy's header parser fail in too many ways to list
        raise DamagedArchive(str(error)[:160] or type(error).__name__) from error
