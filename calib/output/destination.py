"""What a job asks of the place that it writes a model to."""

import os
import re
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from calib.files import Outputs, is_plain_file
from calib.folders.layout import ModelFolder
from calib.job import plan_files
from calib.report.report import Report
from calib.strategies.strategy import Planned

_ROUNDING_MEMBERS = re.compile(r"(\d+|contents|(codes|scales|picks|gains|frequent)_\d+)\.npy")


@dataclass(frozen=True)
class QuantizedModel:
    """A model that the gate can load, from calib or from any other tool."""

    graphs: Mapping[Path, Path]
    """Each file, by the float graph that it stands for."""
    shown_path: Path
    """Its name in reports and messages. The files may still be drafts."""
    folder: ModelFolder | None = None
    """Its own configs, where they are not copies of the float model's."""

    @property
    def graph(self) -> Path:
        (only,) = self.graphs.values()
        return only


class Destination(Protocol):
    path: Path

    def check(self) -> None:
        """Refuse, before any long work, what cannot be written or would replace a file of the user's."""

    def write(self, planned: Planned, outputs: Outputs) -> QuantizedModel: ...

    def draft_of(self, file: Path) -> Path:
        """After `write`, for a report or a plan."""

    def describe(self, report: Report) -> Report:
        """The report, with what it needs to say of this place."""

    def close(self) -> list[str]:
        """The last step before all lands. The result is notes for a job that has no report."""


def foreign_rounding(plan: Path | None) -> list[Path]:
    """The file that goes beside the plan, if there is one that calib did not write."""
    return [file for file in plan_files(plan)[1:] if os.path.lexists(file) and not _is_rounding(file)]


def _is_rounding(file: Path) -> bool:
    if is_plain_file(file):
        with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
            return bool(archive.namelist()) and all(map(_ROUNDING_MEMBERS.fullmatch, archive.namelist()))
    return False
