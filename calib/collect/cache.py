"""Measurements that are kept between runs. A file is named for all that it depends on, so none goes stale."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from calib.archive import DamagedArchive, read_archive, write_archive
from calib.collect.file import load_statistics, save_statistics
from calib.collect.fingerprint import code_fingerprint, fingerprint
from calib.collect.statistics import Statistics
from calib.data.dataset import Dataset
from calib.errors import InputError
from calib.files import sha256, staged
from calib.profile.cpu import cpu_name
from calib.runtime import session
from calib.runtime.saturation import saturates

_LIBRARIES = ("numpy", "numba", "onnx", "onnx-ir")


@dataclass(frozen=True)
class Cache:
    """Without a folder it keeps nothing. A damaged file is measured and written again."""

    folder: Path | None = None
    key: str = ""

    @classmethod
    def open(cls, folder: str | None) -> "Cache":
        if folder is None:
            return cls()
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            cause = f"it cannot be made a folder ({error.strerror})"
            raise InputError(folder, cause, "Give --cache a folder that may be written to.") from error
        code = code_fingerprint(), ort.__version__, [*map(metadata.version, _LIBRARIES)]
        # A folder may be shared by machines whose kernels round differently.
        return cls(Path(folder)).under(code, sha256(map(Path, session.custom_op_libraries())), cpu_name(), saturates())

    def under(self, *facts: object) -> "Cache":
        """For what also depends on all that these hold."""
        return Cache(self.folder, fingerprint((self.key, facts))) if self.folder else self

    def for_samples(self, samples: Dataset) -> "Cache":
        return self.under([(sample.name, sample.sha256()) for sample in samples]) if self.folder else self

    def statistics(self, gather: Callable[[], Statistics]) -> Statistics:
        if self.folder is None:
            return gather()
        path = self.folder / f"{self.key}.stats"
        with suppress(InputError):
            return load_statistics(path)
        save_statistics(found := gather(), path)
        return found

    def arrays(
        self, count: int, dtype: type[np.generic], measure: Callable[[], Sequence[NDArray[Any]]]
    ) -> Sequence[NDArray[Any]]:
        if self.folder is None:
            return measure()
        path, names = self.folder / f"{self.key}.npz", list(map(str, range(count)))
        with suppress(OSError, DamagedArchive), path.open("rb") as file:
            return list(read_archive(file, dict.fromkeys(names, dtype)).values())
        found = measure()
        with staged(path) as draft:
            write_archive(draft, zip(names, found, strict=True), level=0)
        return found
