"""The data files that a program is given, and their labels."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from calib.data.dataset import Dataset, Sample
from calib.data.files.labels import LabelFile, name_key, read_label_file
from calib.data.label_values import LabelSpace
from calib.data.labels import labels_by_name
from calib.data.options import DataOptions
from calib.data.readers.folders import walk
from calib.data.sampling import choose, left_out
from calib.data.source import ReadRequest, counted, read_text
from calib.errors import InputError, check_exists, unreadable
from calib.files import sha256

_PATH = "path"
_ANY_LABEL = LabelSpace(None, frozenset({1}), takes_text=True)


def open_files(data: object, options: DataOptions, others: Iterable[Path], *, labelled: bool) -> Dataset:
    """A sample for each file. `others` are files that may lie among them, such as reports, and are no data."""
    if options.label_column and not options.labels:
        raise InputError("--label-column", "a program's files have no columns", "Give a table as --labels too.")
    found, warnings = _listed(data, others), list[str]()
    chosen = set(choose(len(found), options.limit))
    if len(chosen) < len(found):
        warnings.append(left_out(len(chosen), len(found)))
    distinct: dict[str, tuple[str, Path]] = {}
    for name, path in (item for index, item in enumerate(found) if index in chosen):
        try:
            distinct.setdefault(sha256([path]), (name, path))
        except OSError as error:
            raise unreadable(path, error, "Check its permissions, or remove it.") from error
    if copies := len(chosen) - len(distinct):
        warnings.append(f"Left out {counted(copies, 'file')} with the same content as another.")
    names, request = [name for name, _ in distinct.values()], ReadRequest((), (), options, warnings=warnings)
    label_of, samples = None, list[Sample]()
    if labelled and options.labels:
        table = Path(options.labels)
        label_of = labels_by_name(_label_file(table, options.label_column, names), names, table, request)
    for index, (digest, (name, path)) in enumerate(distinct.items()):
        with request.skipping():
            label = label_of(index, name, {}) if label_of else None
            samples.append(Sample(name, {_PATH: np.array(str(path))}, label, stretch=digest))
    if not samples:
        raise InputError(options.labels, "has a label for none of the files", "Give rows of `file,label`.")
    return Dataset([sample.name for sample in samples], samples.__getitem__, label_of is not None, warnings)


def path_of(sample: Sample) -> Path:
    """It is absolute, so that no name reads as a flag."""
    return Path(sample.feed[_PATH].item())


def _listed(data: object, others: Iterable[Path]) -> list[tuple[str, Path]]:
    if data is None:
        raise InputError("--data", "the program needs files to run on", "Give their folder.")
    if not isinstance(data, str | Path):
        given = list(data) if isinstance(data, Iterable) else [data]
        if not given or not all(isinstance(item, str | Path) for item in given):
            raise InputError("data", "a program takes files", "Give their folder, or a list of their paths.")
        return [(str(item), Path(str(item)).absolute()) for item in given]
    root, apart = Path(data).absolute(), {path.resolve() for path in others}
    check_exists(Path(data))
    files = [(name, root / name) for name in sorted(walk(root))] if root.is_dir() else [(root.name, root)]
    if files := [(name, path) for name, path in files if apart.isdisjoint([path.resolve(), *path.resolve().parents])]:
        return files
    raise InputError(data, "holds no data files", "Give a folder with one file for each sample.")


def _label_file(path: Path, column: str | None, names: Sequence[str]) -> LabelFile:
    """A program may answer with a class's name, so a label need not be an index."""
    if path.suffix.lower() == ".json":
        with suppress(json.JSONDecodeError, RecursionError):
            table = json.loads(read_text(path))
            if isinstance(table, dict) and all(isinstance(label, str) for label in table.values()):
                return LabelFile({name_key(name): label for name, label in table.items()})
    try:
        found = read_label_file(path, column, _ANY_LABEL, names)
    except InputError:
        for usual in () if column else ("label", "class", "target", "answer"):
            with suppress(InputError):
                return read_label_file(path, usual, _ANY_LABEL, names)
        raise
    if found.in_order:
        raise InputError(path, "does not say which file each label is for", "Give rows of `file,label`.")
    return found
