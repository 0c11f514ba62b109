"""A language model's plan, and its files: with the float model, all that the quantized one is made from."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from calib.archive import DamagedArchive, read_archive, write_archive
from calib.errors import InputError, unreadable
from calib.language.encode import Weights
from calib.language.experts import weights_beside
from calib.language.matrices import Matrix, by_source
from calib.language.recipe import USUAL_BLOCK, in_blocks
from calib.language.rotation import Rotation, choose_rotation
from calib.language.rounding import Format, Rounded, round_matrix
from calib.language.statistics import Source
from calib.plan.file import rounding_path
from calib.plan.model import Form
from calib.stored import StoredFile

FORMAT, VERSION = "calib-language-plan", 1


@dataclass(frozen=True)
class Choice:
    weights: Literal["int8", "int4", "float"]
    block_size: Literal[16, 32, 64, 128, 256] | None = None
    reason: str = ""

    @classmethod
    def of(cls, form: Format | None, reason: str) -> "Choice":
        weights = f"int{form.bits}" if form else "float"
        return msgspec.convert({"weights": weights, "block_size": form and form.block, "reason": reason}, cls)

    @property
    def form(self) -> Form:
        """The nearest of the forms that layers of other models have."""
        if self.weights == "float":
            return Form.FLOAT
        return Form.WEIGHTS if self.block_size or self.weights == "int4" else Form.DYNAMIC

    def format_for(self, matrix: Matrix) -> Format | None:
        if self.weights == "float":
            return None
        if self.weights == "int8" and self.block_size is None:
            return Format(8, None)
        return in_blocks(matrix, int(self.weights[3:]), self.block_size or USUAL_BLOCK)


@dataclass(frozen=True)
class Plan:
    model: Source
    layers: Mapping[str, Choice]
    weights: Weights
    float_weights: int
    """How many stay in float, in its layers or beside them."""
    notes: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        model: Source,
        layers: Mapping[str, Choice],
        weights: Weights,
        matrices: list[Matrix],
        notes: tuple[str, ...],
    ) -> "Plan":
        left = sum(math.prod(matrix.shape) for matrix in matrices if matrix.name not in weights.rounded)
        return cls(model, layers, weights, left + weights_beside(matrices), notes)


@dataclass(frozen=True)
class _Contents:
    """Of the rounding file. Its arrays are numbered in these orders."""

    sha256: str
    formats: dict[str, Format]
    rotations: list[str]


def save_plan(plan: Plan, path: Path) -> None:
    """The choices as JSON, and the rounded weights beside it."""
    layers = ",\n".join(f"    {json.dumps(n)}: {json.dumps(msgspec.to_builtins(c))}" for n, c in plan.layers.items())
    header = json.dumps({"format": FORMAT, "version": VERSION, "model": msgspec.to_builtins(plan.model)}, indent=2)
    path.write_text(f'{header[:-2]},\n  "layers": {{\n{layers}\n  }}\n}}\n', encoding="utf-8")
    rounded, rotations = plan.weights.rounded, plan.weights.rotations
    contents = _Contents(plan.model.sha256, {name: each.format for name, each in rounded.items()}, list(rotations))

    def arrays() -> Iterator[tuple[str, NDArray[Any]]]:
        yield "contents", np.frombuffer(msgspec.json.encode(contents), np.uint8)
        for index, each in enumerate(rounded.values()):
            yield from ((f"{part}_{index}", getattr(each, part)) for part in ("codes", "scales", "picks"))
        yield from ((f"gains_{index}", rotation.gains) for index, rotation in enumerate(rotations.values()))

    write_archive(rounding_path(path), arrays(), level=1)


def load_plan(path: Path, model: Source, matrices: list[Matrix]) -> Plan:
    """A layer whose format was edited is rounded anew, with no data to compensate by."""
    layers = _read_layers(path, model, matrices)
    stored, edited = _read_weights(rounding_path(path), model, matrices), []
    rounded, rotations = {}, dict(stored.rotations)
    for source, group in by_source(matrices).items():
        if group[0].product and not any(matrix.name in stored.rounded for matrix in group):
            flat = np.ones(group[0].shape[1], np.float32)
            rotations[source] = choose_rotation((matrix.rows() for matrix in group), flat)
    for matrix in matrices:
        if (form := layers[matrix.name].format_for(matrix)) is None:
            continue
        known = stored.rounded.get(matrix.name)
        if known is None or known.format != form:
            rotation = rotations.get(matrix.source)
            known = round_matrix(matrix.rows(), form, None, rotation.of_weights if rotation else np.asarray)
            edited.append(matrix.name)
        rounded[matrix.name] = known
    if not rounded:
        raise InputError(path, "every layer would stay in float", "Give at least one layer int8 or int4 weights.")
    note = f"Edited layers, such as {edited[:1] and edited[0]}, were rounded without compensation. A rule does better."
    return Plan.of(model, layers, Weights(rounded, rotations), matrices, (note,) if edited else ())


def _read_layers(path: Path, model: Source, matrices: list[Matrix]) -> dict[str, Choice]:
    file = StoredFile(path, "a plan for a language model", "Write it again with --save-plan.", lenient=True)
    try:
        document = file.parse(path.read_bytes(), FORMAT, VERSION)
    except OSError as error:
        raise unreadable(path, error, "Give a file from --save-plan.") from error
    file.check_keys(document, ("format", "version", "model", "layers"))
    file.check(document.get("model"), Source, "model").check(model, path)
    entries, names = file.check(document.get("layers"), dict[str, Any], "layers"), [m.name for m in matrices]
    file.check_keys(entries, names, "layers")
    for name in (name for name in names if name not in entries):
        raise file.invalid("layers", f"{name} is missing", 'To keep it in float, give it "weights": "float".')
    return {name: file.check_whole(entries[name], Choice, f"layers.{name}") for name in names}


def _read_weights(path: Path, model: Source, matrices: list[Matrix]) -> Weights:
    fix = "Keep it beside its plan, or write both again with --save-plan."
    try:
        with path.open("rb") as file:
            contents = msgspec.json.decode(
                read_archive(file, {"contents": np.uint8})["contents"].tobytes(), type=_Contents
            )
            kinds: dict[str, type[np.generic]] = {"codes": np.int8, "scales": np.float32, "picks": np.uint8}
            types = {f"{part}_{i}": kind for i in range(len(contents.formats)) for part, kind in kinds.items()}
            arrays = read_archive(file, types | {f"gains_{i}": np.float32 for i in range(len(contents.rotations))})
    except OSError as error:
        raise unreadable(path, error, fix) from error
    except (DamagedArchive, msgspec.MsgspecError) as error:
        raise InputError(path, f"not the rounded weights of a plan, or a damaged file ({error})", fix) from error
    formats = enumerate(contents.formats.items())
    rounded = {name: Rounded(form, *(arrays[f"{part}_{i}"] for part in kinds)) for i, (name, form) in formats}
    rotations = {name: Rotation(arrays[f"gains_{index}"]) for index, name in enumerate(contents.rotations)}
    weights = Weights(rounded, rotations)
    if contents.sha256 != model.sha256 or not all(_fits(weights, matrix) for matrix in matrices):
        raise InputError(path, "it holds the rounded weights of another model", fix)
    return weights


def _fits(weights: Weights, matrix: Matrix) -> bool:
    rounded, rotation = weights.rounded.get(matrix.name), weights.rotations.get(matrix.source)
    if rotation and rotation.gains.shape != matrix.shape[1:]:
        return False
    if rounded is None:
        return True
    blank = Rounded.blank(rounded.format, *matrix.shape)
    return all(getattr(rounded, part).shape == getattr(blank, part).shape for part in ("codes", "scales", "picks"))
