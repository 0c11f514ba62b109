"""A program's plan: the plans of its graphs in one file, with their rounded weights in another beside it."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from calib.archive import write_archive
from calib.plan.file import rounding_file, rounding_path
from calib.scratch import Scratch
from calib.stored import StoredFile

FORMAT, VERSION = "calib-program-plan", 1


@dataclass(frozen=True)
class _Entry:
    plan: dict[str, Any]
    rounding: int | None = None
    """The number of its array in the rounding file."""
    float16: bool = False
    """Whether the weights that the plan passes over are stored so."""


def save_plans(writers: Mapping[str, Callable[[Path], None]], in_float16: Collection[str], path: Path) -> None:
    """Each of the `writers` saves one graph's plan to a path."""
    entries, roundings = {}, list[Path]()
    with Scratch() as folder:
        for index, (graph, write) in enumerate(writers.items()):
            write(own := folder / f"{index}.json")
            has_rounding = rounding_path(own).exists()
            entries[graph] = {
                "plan": json.loads(own.read_bytes()),
                "rounding": len(roundings) if has_rounding else None,
                "float16": graph in in_float16,
            }
            roundings += [rounding_path(own)] * has_rounding
        if roundings:
            arrays = ((str(index), np.fromfile(file, np.uint8)) for index, file in enumerate(roundings))
            write_archive(rounding_path(path), arrays, level=0)
    document = {"format": FORMAT, "version": VERSION, "graphs": entries}
    path.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")


def unpack_plans(path: Path, folder: Path) -> dict[str, tuple[Path, bool]]:
    """Each graph's plan, as a file in `folder`, and its `float16`."""
    file = StoredFile(path, "a plan for a program", "Write it again with --save-plan.")
    document = file.document(FORMAT, VERSION)
    file.check_keys(document, ("format", "version", "graphs"))
    plans = {}
    for index, (graph, entry) in enumerate(file.check(document.get("graphs"), dict[str, _Entry], "graphs").items()):
        plans[graph] = (own := folder / f"{index}.json"), entry.float16
        if isinstance(named := entry.plan.get("rounding"), dict) and "file" in named:
            named["file"] = rounding_path(own).name
        own.write_text(json.dumps(entry.plan), encoding="utf-8")
        if entry.rounding is not None:
            rounding_path(own).write_bytes(rounding_file(path).member(str(entry.rounding)))
    if not plans:
        raise file.invalid("graphs", "there is none")
    return plans
