"""Measurements that are kept between runs. A file is named for all that it depends on, so none goes stale."""

import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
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
from calib.files import not_ours, sha256, staged
from calib.profile.cpu import cpu_name
from calib.runtime import session
from calib.runtime.saturation import saturates
from calib.scratch import SCRATCH_PREFIX

_LIBRARIES = ("numpy", "numba", "onnx", "onnx-ir")
_KEPT_NAME = re.compile(rf"[0-9a-f]{{64}}\.npz|{re.escape(SCRATCH_PREFIX)}.*")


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
        if (found := self.load(count, dtype)) is None:
            self.save(found := measure())
        return found

    def load(self, count: int = 0, dtype: type[np.generic] | None = None) -> Sequence[NDArray[Any]] | None:
        """So many arrays of that type, or with no type all that were saved."""
        if self.folder is not None:
            with suppress(OSError, DamagedArchive), (self.folder / f"{self.key}.npz").open("rb") as file:
                types = None if dtype is None else dict.fromkeys(map(str, range(count)), dtype)
                return list(read_archive(file, types).values())
        return None

    def save(self, arrays: Sequence[NDArray[Any]]) -> None:
        if self.folder is not None:
            with staged(self.folder / f"{self.key}.npz") as draft:
                write_archive(draft, ((str(index), array) for index, array in enumerate(arrays)), level=0)


@contextmanager
def checkpoint(folder: Path, *, resume: bool) -> Iterator[Cache]:
    """A cache that outlasts only a run that is cut short."""
    if os.path.lexists(folder):
        is_folder = folder.is_dir() and not folder.is_symlink()
        if not (is_folder and all(_KEPT_NAME.fullmatch(file.name) for file in folder.iterdir())):
            raise not_ours([folder])
        if not resume:
            shutil.rmtree(folder)
    try:
        yield Cache.open(str(folder))
    except InputError:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    shutil.rmtree(folder, ignore_errors=True)
