"""A plan that holds each matrix's rounded weights, and its files. `docs/formats.md` describes them."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from calib.archive import write_archive
from calib.collect.hessian_file import read_origin
from calib.collect.statistics import Origin
from calib.errors import InputError
from calib.files import sha256
from calib.graph.matrices import Matrix, by_source
from calib.numerics.rotation import Rotation, choose_rotation
from calib.numerics.rounding import Format, Rounded, round_matrix
from calib.numerics.weights import EXPANDED, INT4, INT8, GridSpec
from calib.options import BLOCK_SIZES
from calib.plan.file import rounding_file, rounding_path
from calib.plan.matrix_formats import NO_HALF_KERNEL, format_named, name_of_format
from calib.stored import StoredFile
from calib.targets.table import marked_target
from calib.targets.target import METADATA_KEY, Target

FORMAT, VERSION = "calib-language-plan", 2
_DIGEST = "rounding_sha256"
_WEIGHTS = [*(named.name for named in (INT8, INT4, *EXPANDED)), "float"]
_PARTS: dict[str, type[np.generic]] = {"codes": np.int8, "scales": np.float32, "picks": np.uint8}


@dataclass(frozen=True)
class MatrixPlan:
    """With the float model, all that the quantized one is made from."""

    origin: Origin
    target: Target
    reasons: Mapping[str, str]
    """For every matrix, by its name."""
    rounded: Mapping[str, Rounded] = field(default_factory=dict)
    """A matrix that is not here stays in float."""
    rotations: Mapping[str, Rotation] = field(default_factory=dict)
    """By the source. One that is not here is multiplied as it is."""
    in_half: frozenset[str] = frozenset()
    """The matrices that are multiplied in float16. All have blocks."""
    standard_ops: bool = False
    notes: tuple[str, ...] = ()

    @property
    def formats(self) -> dict[str, Format]:
        return {name: rounded.format for name, rounded in self.rounded.items()}

    def noting(self, *notes: str) -> "MatrixPlan":
        return replace(self, notes=(*self.notes, *notes))


@dataclass(frozen=True)
class _MatrixEntry:
    weights: str
    block_size: Literal[16, 32, 64, 128, 256] | None = None
    float_type: Literal["float32", "float16"] = "float32"
    reason: str = ""


@dataclass(frozen=True)
class _Contents:
    """Of the rounding file. Its arrays are numbered in these orders."""

    sha256: str
    formats: dict[str, Format]
    rotations: list[str]


def is_matrix_plan(path: Path) -> bool:
    with suppress(OSError, ValueError, AttributeError, RecursionError):  # whoever opens it next says what is wrong
        return bool(json.loads(path.read_bytes()).get("format") == FORMAT)
    return False


def save_plan(plan: MatrixPlan, path: Path) -> None:
    """The choices as JSON, and the rounded weights beside it."""
    rounded, rotations = plan.rounded, plan.rotations
    contents = _Contents(plan.origin.sha256, plan.formats, list(rotations))

    def arrays() -> Iterator[tuple[str, NDArray[Any]]]:
        yield "contents", np.frombuffer(msgspec.json.encode(contents), np.uint8)
        for index, each in enumerate(rounded.values()):
            yield from ((f"{part}_{index}", getattr(each, part)) for part in _PARTS)
        yield from ((f"gains_{index}", rotation.gains) for index, rotation in enumerate(rotations.values()))

    write_archive(rounding_path(path), arrays(), level=1)
    layers = ",\n".join(f"    {json.dumps(name)}: {json.dumps(_entry(plan, name))}" for name in plan.reasons)
    whole = {"model": plan.origin.stored(), "target": plan.target.name, "standard_ops": plan.standard_ops}
    header = json.dumps(
        {"format": FORMAT, "version": VERSION, **whole, _DIGEST: sha256([rounding_path(path)])}, indent=2
    )
    path.write_text(f'{header[:-2]},\n  "layers": {{\n{layers}\n  }}\n}}\n', encoding="utf-8")


def load_plan(path: Path, matrices: list[Matrix], check_origin: Callable[[Origin], None]) -> MatrixPlan:
    """A layer whose format was edited is rounded anew, with no data to compensate by."""
    file = StoredFile(path, "a plan for a language model", "Write it again with --save-plan.", lenient=True)
    document, beside = file.document(FORMAT, VERSION), rounding_file(path)
    plan, layers = _read_choices(file, document, matrices, check_origin)
    stored, edited = _with_weights(plan, beside, matrices), []
    if _DIGEST in document and document[_DIGEST] != sha256([beside.path]):
        raise InputError(beside.path, f"it was not saved with {path.name}", beside.fix)
    rounded, rotations, spec = {}, dict(stored.rotations), GridSpec(pair_limit=plan.target.pair_limit)
    for source, group in by_source(matrices).items():
        if group[0].product and not any(matrix.name in stored.rounded for matrix in group):
            flat = np.ones(group[0].shape[1], np.float32)
            rotations[source] = choose_rotation((matrix.rows() for matrix in group), flat)
    for matrix in matrices:
        if (entry := layers[matrix.name]).weights == "float":
            continue
        form, known = format_named(matrix, entry.weights, entry.block_size), stored.rounded.get(matrix.name)
        if matrix.name in plan.in_half and not (matrix.product and form.scales_blocks):
            fix = 'Give it int4 or int8 weights with a "block_size", or remove this key.'
            raise file.invalid(f"layers.{matrix.name}.float_type", f"it cannot be float16: {NO_HALF_KERNEL}", fix)
        if known is None or known.format != form or not _is_safe(known, spec, matrix):
            rotation = rotations.get(matrix.source)
            known = round_matrix(matrix.rows(), form, None, rotation.of_weights if rotation else np.asarray, spec)
            edited.append(matrix.name)
        rounded[matrix.name] = known
    if not rounded:
        raise InputError(path, "every layer would stay in float", "Give at least one layer int8 or int4 weights.")
    note = f"Edited layers, such as {edited[:1] and edited[0]}, were rounded without compensation. A rule does better."
    return replace(plan, rounded=rounded, rotations=rotations, notes=(note,) if edited else ())


def _is_safe(rounded: Rounded, spec: GridSpec, matrix: Matrix) -> bool:
    """It may not be, once the plan's target has been edited."""
    if spec.pair_limit is None or rounded.format.scales_blocks or matrix.product is None:
        return True
    integers = rounded.integers()
    return bool(np.abs(integers[:, 0::2].astype(np.int16) + integers[:, 1::2]).max() <= spec.pair_limit)


def _entry(plan: MatrixPlan, name: str) -> dict[str, object]:
    form = plan.rounded[name].format if name in plan.rounded else None
    entry = {"weights": name_of_format(form), "block_size": form.block if form and form.scales_blocks else None}
    return {**entry, **({"float_type": "float16"} if name in plan.in_half else {}), "reason": plan.reasons[name]}


def _read_choices(
    file: StoredFile, document: dict[str, Any], matrices: list[Matrix], check_origin: Callable[[Origin], None]
) -> tuple[MatrixPlan, dict[str, _MatrixEntry]]:
    file.check_keys(document, ("format", "version", "model", "target", "standard_ops", _DIGEST, "layers"))
    check_origin(origin := read_origin(file, document.get("model")))
    entries, names = file.check(document.get("layers"), dict[str, Any], "layers"), [m.name for m in matrices]
    file.check_keys(entries, names, "layers")
    # Version 1 lists no stacks, and kept them in float.
    entries = {one.name: {"weights": "float"} for one in matrices if one.picker and document["version"] == 1} | entries
    for name in (name for name in names if name not in entries):
        raise file.invalid("layers", f"{name} is missing", 'To keep it in float, give it "weights": "float".')
    layers = {name: file.check_whole(entries[name], _MatrixEntry, f"layers.{name}") for name in names}
    for name in (name for name, entry in layers.items() if entry.weights not in _WEIGHTS):
        cause = f"there is no format {layers[name].weights!r}"
        raise file.invalid(f"layers.{name}.weights", cause, f"Choose from {', '.join(_WEIGHTS)}.")
    # Version 1 has no target, and its weights are those for any x86 CPU.
    if (target := marked_target({METADATA_KEY: file.check(document.get("target", "cpu"), str, "target")})) is None:
        raise file.invalid("target", f"there is no target {document['target']!r}")
    reasons = {name: entry.reason for name, entry in layers.items()}
    in_half = frozenset(
        name for name, entry in layers.items() if entry.float_type == "float16" and entry.weights != "float"
    )
    standard_ops = file.check(document.get("standard_ops", False), bool, "standard_ops")
    return MatrixPlan(origin, target, reasons, in_half=in_half, standard_ops=standard_ops), layers


def _with_weights(plan: MatrixPlan, file: StoredFile, matrices: list[Matrix]) -> MatrixPlan:
    try:
        contents = msgspec.json.decode(file.member("contents"), type=_Contents)
    except msgspec.MsgspecError as error:
        raise file.damaged(error) from error
    types = {f"{part}_{i}": kind for i in range(len(contents.formats)) for part, kind in _PARTS.items()}
    arrays = file.arrays(types | {f"gains_{i}": np.float32 for i in range(len(contents.rotations))})
    formats = enumerate(contents.formats.items())
    rounded = {name: Rounded(form, *(arrays[f"{part}_{i}"] for part in _PARTS)) for i, (name, form) in formats}
    rotations = {name: Rotation(arrays[f"gains_{index}"]) for index, name in enumerate(contents.rotations)}
    plan = replace(plan, rounded=rounded, rotations=rotations)
    if contents.sha256 != plan.origin.sha256 or not all(_fits(plan, matrix) for matrix in matrices):
        raise InputError(file.path, "it holds the rounded weights of another model", file.fix)
    return plan


def _fits(plan: MatrixPlan, matrix: Matrix) -> bool:
    rounded, rotation = plan.rounded.get(matrix.name), plan.rotations.get(matrix.source)
    if rotation and rotation.gains.shape != matrix.shape[1:]:
        return False
    if rounded is None:
        return True
    form = rounded.format
    if form.block not in (None, *BLOCK_SIZES) or not 2 <= form.bits <= 8:
        return False
    blank = Rounded.blank(form, *matrix.shape)
    if any(getattr(rounded, part).shape != getattr(blank, part).shape for part in _PARTS):
        return False
    return not form.expanded or 0 <= rounded.codes.min() <= int(rounded.codes.max()) < 2**form.bits
