"""Finding each sample's label: in a labels file, in the data itself, or in its folder's name."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from calib.data.dataset import Label, Objects
from calib.data.files.coco import CocoFile, read_coco
from calib.data.files.labels import LabelFile, name_key, read_label_file
from calib.data.label_values import LabelSpace, class_index
from calib.data.signature import TensorSpec
from calib.data.source import LABEL, PICTURE, Labeller, Pieces, ReadRequest, counted, plain_suffix
from calib.errors import InputError


def choose_labeller(
    names: Sequence[str] | None, first: Mapping[str, Any], scores: Sequence[TensorSpec], request: ReadRequest
) -> Labeller | None:
    """None if the data has no labels. `names` is None for a stream, and `first` is its first sample as read.

    Labels that nobody asked for never stop a run: where they are in doubt, there is a warning and no label.
    """
    options = request.options
    space = LabelSpace.of(scores)
    if options.labels is not None:
        if PICTURE in first and plain_suffix(options.labels) == "json" and (coco := read_coco(options.labels, request)):
            return _from_coco(coco, names or [], options.labels, request)
        file = read_label_file(options.labels, None if LABEL in first else options.label_column, space, names or ())
        _check_range(file, space, options.labels)
        if file.in_order:
            return _in_order(file, names, options.labels)
        if LABEL in first and name_key(str(_single(first[LABEL]))) in file.by_name:
            return _from_data(file.by_name, space, request, asked=True)
        return labels_by_name(file, names or [], options.labels, request)
    if options.label_column is not None:
        if LABEL not in first:
            raise InputError("--label-column", f"the data has no {options.label_column!r}", "Check its spelling.")
        if space.takes_text and space.number(first[LABEL]) is None:
            return lambda index, name, arrays: str(_single(arrays.get(LABEL, ""))).strip()
        return _from_data({}, space, request, asked=True)
    if not scores:
        return None
    if LABEL in first:
        labeller = _from_data({}, space, request, asked=False)
        return None if labeller(0, "the first sample", first) is None else labeller
    return None if names is None or isinstance(names, Pieces) else _from_folders(names, space.classes, request)


def _from_data(class_names: Mapping[str, Label], space: LabelSpace, request: ReadRequest, *, asked: bool) -> Labeller:
    def label(index: int, name: str, arrays: Mapping[str, Any]) -> Label:
        value = _single(arrays.get(LABEL, ""))
        found = class_names.get(name_key(str(value)), space.number(value))
        if space.holds(found):
            return found
        fix = "For class names, pass --labels with a file that lists them in the model's order."
        if asked:
            raise InputError(name, f"the label {str(value)[:40]!r} is not {space}", fix)
        request.warn(f"Labels that are not {space} are left out. {fix}")
        return None

    return label


def _from_folders(names: Sequence[str], classes: int | None, request: ReadRequest) -> Labeller | None:
    folders = {name.partition("/")[0] for name in names if "/" in name}
    if len(folders) < 2:
        return None
    indices = {class_index(folder) for folder in folders}
    # Folders 1 to 9 might count from 1, and 0 to 3 might be shards. Only one for each class leaves no doubt.
    if indices == set(range(classes or len(folders))) and all("/" in name for name in names):
        return lambda index, name, arrays: class_index(name.partition("/")[0])
    request.warn(
        f"The folder names ({', '.join(sorted(folders)[:3])}...) are not used as labels, since their class indices "
        "would be a guess. For top-1, pass --labels with the class names in the model's order."
    )
    return None


def _in_order(file: LabelFile, names: Sequence[str] | None, path: Path) -> Labeller:
    def miscount(count: str) -> InputError:
        cause = f"has {counted(len(file.in_order), 'label')} for {count} samples"
        return InputError(path, cause, "Give one for each sample in order, or rows of `file,class index`.")

    if names is not None and len(names) != len(file.in_order):
        raise miscount(f"{len(names):,}")

    def label(index: int, name: str, arrays: Mapping[str, Any]) -> Label:
        if index >= len(file.in_order):
            raise miscount("more")
        return file.in_order[index]

    return label


def labels_by_name(file: LabelFile, names: Sequence[str], path: Path, request: ReadRequest) -> Labeller:
    # The file may have been written from a parent folder, so the end of a path serves where it has one meaning.
    endings: dict[str, set[Label]] = {}
    for key, found in file.by_name.items():
        parts = key.split("/")
        for start in range(len(parts)):
            endings.setdefault("/".join(parts[start:]), set()).add(found)
    known = {key: found.pop() for key, found in endings.items() if len(found) == 1} | file.by_name

    def label(index: int, name: str, arrays: Mapping[str, Any]) -> Label:
        paths, parts = _keys(name)
        matches = [known[key] for key in paths if key in known]
        # dog/1.jpg may be listed as 1.jpg, but must not take the label of cat/1.jpg.
        found = next(iter(matches or [file.by_name[key] for key in parts if key in file.by_name]), None)
        if found is None:
            cause = f"has no label in {path}, whose names look like {next(iter(file.by_name), '')!r}"
            raise InputError(name, cause, "Add a row for the file or its folder, or pass --skip-bad.")
        return found

    if not request.options.skip_bad:  # better now than after the calibration
        for index, name in enumerate(names):
            label(index, name, {})
    return label


def _from_coco(coco: CocoFile, names: Sequence[str], path: Path, request: ReadRequest) -> Labeller:
    find = labels_by_name(LabelFile(dict(coco.objects)), names, path, request)

    def label(index: int, name: str, arrays: Mapping[str, Any]) -> Label:
        objects, size = find(index, name, arrays), arrays[PICTURE].size
        if isinstance(objects, Objects) and (stated := coco.sizes.get(objects, size)) != size:
            cause = f"is {size[0]} wide and {size[1]} high, but its boxes in {path} are for {stated[0]} by {stated[1]}"
            raise InputError(name, cause, "Use the pictures that were labelled.")
        return objects

    return label


def _keys(name: str) -> tuple[list[str], list[str]]:
    """What a labels file might call this sample, the most exact first: whole paths, and parts of the path."""
    file = name_key(re.sub(r"(\[\d+\]|:\d+)$", "", name))
    *folders, base = file.split("/")
    paths = [name_key(name), file, file.rpartition(".")[0]]
    return paths, [base, "/".join(folders), *reversed(folders), base.rpartition(".")[0]]


def _single(value: Any) -> Any:
    values = np.array(value, object)
    return values.item() if values.size == 1 else value


def _check_range(file: LabelFile, space: LabelSpace, path: Path) -> None:
    for label in (*file.by_name.values(), *file.in_order):
        if not space.holds(label):
            raise InputError(path, f"{label} is not {space}", "Use this model's classes, counted from 0.")
