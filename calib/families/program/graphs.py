"""The graphs that a program may open."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from calib.errors import InputError, check_exists


@dataclass(frozen=True)
class ProgramGraphs:
    given: Path
    """A folder, or one graph."""
    paths: Mapping[str, Path]
    """By their names in the folder."""

    @classmethod
    def under(cls, model: Path) -> "ProgramGraphs":
        check_exists(model, "Give the folder that the program opens its graphs in.")
        if not model.is_dir():
            return cls(model, {model.name: model})
        graphs = (file for file in _visible_files(model) if file.suffix.lower() == ".onnx")
        if paths := {file.relative_to(model).as_posix(): file for file in graphs}:
            return cls(model, paths)
        raise InputError(model, "there is no .onnx file in this folder", "Give the one that has the program's graphs.")

    def counterparts(self, quantized: Path, needed: Iterable[str] = ()) -> dict[str, Path]:
        """Each graph's twin of the same name, where there is one."""
        check_exists(quantized)
        if quantized.is_dir() != self.given.is_dir():
            raise InputError(quantized, f"it is not of the same kind as {self.given}", "Give two folders or two files.")
        twins = {name: quantized / name if quantized.is_dir() else quantized for name in self.paths}
        for name in (name for name in needed if not twins[name].is_file()):
            fix = "The quantized folder must have the float one's file names."
            raise InputError(twins[name], "there is no such file, and the program opens this graph", fix)
        return {name: path for name, path in twins.items() if path.is_file()}


def _visible_files(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    for path in sorted(folder.glob("[!.]*")):
        if path.is_file():
            yield path
        elif path.is_dir() and path.name != "__pycache__" and path.resolve() not in above:  # a link may lead back up
            yield from _visible_files(path, above | {Path(os.path.realpath(folder))})
