"""Writing NumPy archives whose bytes depend on nothing but their arrays."""

import io
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray


def write_archive(file: Path | IO[bytes], arrays: Iterable[tuple[str, NDArray[Any]]], level: int) -> None:
    """Not np.savez: a fixed date makes equal arrays equal files, and a low `level` is several times quicker."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays:
            member = io.BytesIO()
            np.save(member, array, allow_pickle=False)
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), member.getvalue(), zipfile.ZIP_DEFLATED, level)
