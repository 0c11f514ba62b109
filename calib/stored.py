"""Reading the JSON and the archives that calib stores, which someone may have edited. Each error names its key."""

import dataclasses
import json
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from calib.archive import DamagedArchive, read_archive
from calib.errors import InputError, suggest, unreadable

Checked = TypeVar("Checked")


@dataclass(frozen=True)
class StoredFile:
    path: Path
    kind: str
    """As in "not a plan"."""
    fix: str
    """How to get a sound one."""
    lenient: bool = False
    """Take "32" for 32, and "true" for true."""

    def document(self, name: str, newest: int) -> dict[str, Any]:
        """The whole file, parsed."""
        try:
            return self.parse(self.path.read_bytes(), name, newest)
        except OSError as error:
            raise unreadable(self.path, error, self.fix) from error

    def arrays(self, types: Mapping[str, type[np.generic]]) -> dict[str, NDArray[Any]]:
        """The named members of a NumPy archive."""
        try:
            with self.path.open("rb") as file:
                return read_archive(file, types)
        except OSError as error:
            raise unreadable(self.path, error, self.fix) from error
        except DamagedArchive as error:
            raise self.damaged(error) from error

    def member(self, name: str) -> bytes:
        """Text or a file that is kept inside an archive."""
        return self.arrays({name: np.uint8})[name].tobytes()

    def parse(self, text: bytes, name: str, newest: int) -> dict[str, Any]:
        """The document, if it has the format `name` in a version that this release reads."""
        try:
            document = json.loads(text, object_pairs_hook=self._object)
        except InputError:
            raise
        except (ValueError, RecursionError) as error:
            raise self.damaged(error) from error
        if not isinstance(document, dict) or document.get("format") != name:
            raise InputError(self.path, f"not {self.kind}", self.fix)
        version = self.check(document.get("version"), int, "version")
        if version > newest:
            cause = f"a newer calib wrote it: its format is version {version}, and this calib reads {newest}"
            raise InputError(self.path, cause, "Upgrade calib.")
        if version < 1:
            raise self.invalid("version", f"there is no version {version}")
        return document | {"version": version}

    def check(self, value: object, kind: type[Checked], key: str = "") -> Checked:
        """`value` as a `kind`. Keys that a dataclass lacks are passed over."""
        try:
            return msgspec.convert(value, kind, strict=not self.lenient)
        except (msgspec.ValidationError, UnicodeError, OverflowError) as error:
            cause, _, inner = str(error).replace("`", "'").partition(" - at ")
            cause = re.sub(r"Object missing required field (.*)", r"the key \1 is missing", cause)
            where = (key + inner.strip("'").removeprefix("$")).removeprefix(".")
            raise self.invalid(where, cause[0].lower() + cause[1:]) from error

    def check_whole(self, value: object, kind: Any, key: str) -> Any:
        """The same for a dataclass that must know every key."""
        self.check_keys(self.check(value, dict[str, Any], key), [item.name for item in dataclasses.fields(kind)], key)
        return self.check(value, kind, key)

    def check_keys(self, keys: Collection[str], known: Collection[str], key: str = "") -> None:
        for name in keys:
            if name not in known:
                raise self.invalid(key, f"the key {name!r} is unknown", suggest(name, known))

    def damaged(self, error: Exception) -> InputError:
        return InputError(self.path, f"not {self.kind}, or a damaged one ({error})", self.fix)

    def invalid(self, key: str, cause: str, fix: str = "") -> InputError:
        return InputError(self.path, f"in {key}, {cause}" if key else cause, fix or self.fix)

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            name = Counter(name for name, _ in pairs).most_common(1)[0][0]
            raise self.invalid("", f"the key {name!r} stands twice in one object", "Remove one.")
        return found
