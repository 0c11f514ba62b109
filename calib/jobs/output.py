"""The files that a quantization writes."""

import os
import re
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from calib.errors import InputError
from calib.files import Outputs, check_outputs, is_plain_file, not_ours, total_size
from calib.graph.files import INLINE_LIMIT
from calib.jobs.encodings import companions, own_companions, write_encodings
from calib.jobs.float_model import FloatModel
from calib.jobs.graph_output import data_path, write_graph
from calib.plan.file import rounding_path
from calib.plan.model import Form, Plan
from calib.prepare.prepared import Prepared
from calib.rewrite.authorship import is_own, own_files
from calib.rewrite.build import build

PLAN_WINS = "The plan decides how the model is quantized, so the other quantization options had no effect."
_ROUNDING_MEMBERS = re.compile(r"(\d+|contents|(codes|scales|picks|gains)_\d+)\.npy")


class ModelOutput:
    """The files for a model that is one file. Those whose names calib makes up replace only calib's own."""

    def __init__(
        self, source: FloatModel, output: str | Path | None, plan_file: str | Path | None, encodings: str | Path | None
    ) -> None:
        self.path = Path(output) if output is not None else source.path.with_name(f"{source.path.stem}.int8.onnx")
        self._is_named, self._plan_file = output is not None, plan_file
        self._encodings = None if encodings is None else Path(encodings)
        # Float16 weights that stay in float double in size.
        self._may_have_data = len(source.files) > 1 or 2 * total_size(source.files) > INLINE_LIMIT

    def check(self, inputs: Iterable[Path], reports: Iterable[Path] = ()) -> None:
        """Refuse, before any long work, what cannot be written or would replace a file of the user's."""
        files = [self.path, data_path(self.path), *plan_files(self._plan_file), *reports]
        if self._encodings is not None:
            older, graph = companions(self._encodings)
            files += [self._encodings, older, graph, data_path(graph)]
        check_outputs(files, inputs)
        self.check_owners()

    def check_owners(self) -> None:
        """Worth repeating after long work, during which the user may have put a file there."""
        taken = _existing([self.path] * (not self._is_named) + [data_path(self.path)] * self._may_have_data)
        own = [*filter(is_own, taken)]
        own += own_files(self.path) if own != taken else []
        if self._encodings is not None:
            older, graph = companions(self._encodings)
            taken += _existing([older, graph] + [data_path(graph)] * self._may_have_data)
            own += own_companions(self._encodings)
        if foreign := [file for file in taken if file not in own] + foreign_rounding(self._plan_file):
            raise not_ours(foreign)

    def write(self, prepared: Prepared, plan: Plan, outputs: Outputs) -> Path:
        """From the plan alone, so that a saved plan gives the same bytes. The result is the model's draft."""
        model = build(prepared.path, prepared.model, plan).model
        draft = write_graph(model, self.path, outputs, external=prepared.has_external_data)
        del model
        self._may_have_data |= data_path(draft).exists()
        if self._encodings is not None:
            write_encodings(prepared, plan, self._encodings, outputs)
        return draft


def plan_files(plan: str | Path | None) -> list[Path]:
    return [] if plan is None else [Path(plan), rounding_path(Path(plan))]


def foreign_rounding(plan: str | Path | None) -> list[Path]:
    """The file that goes beside the plan, if there is one that calib did not write."""
    return [file for file in _existing(plan_files(plan)[1:]) if not _is_rounding(file)]


def _is_rounding(file: Path) -> bool:
    if is_plain_file(file):
        with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
            return bool(archive.namelist()) and all(map(_ROUNDING_MEMBERS.fullmatch, archive.namelist()))
    return False


def _existing(files: Iterable[Path]) -> list[Path]:
    return [file for file in files if os.path.lexists(file)]


def check_quantizes(path: Path, plan: Plan) -> None:
    """A float model is never passed off as a result."""
    if all(layer.form is Form.FLOAT for layer in plan.layers.values()):
        name, layer = next(iter(plan.layers.items()))
        cause = f"every layer would stay in float (for {name}, {layer.reason or 'the plan says so'})"
        raise InputError(path, cause, "Exclude fewer layers, or use --optimize coverage.")
