"""The plan file: JSON with a line for each layer and tensor. `docs/formats.md` describes it."""

import base64
import hashlib
import io
import json
from collections.abc import Collection, Mapping
from dataclasses import MISSING, asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, get_type_hints

import numpy as np
from numpy.typing import NDArray

from calib.archive import DamagedArchive, read_archive, write_archive
from calib.collect.statistics import Origin
from calib.errors import InputError, suggest, unreadable
from calib.files import staged
from calib.formats import PLAN_FORMAT
from calib.numerics.schemes import Range
from calib.options import BLOCK_SIZES, CHOICES
from calib.plan.model import REVISION, Equalization, Form, LayerPlan, Plan, Rounding, TensorPlan
from calib.stored import StoredFile
from calib.targets import cpu, qnn
from calib.targets.cpu import PAIR_LIMIT
from calib.targets.passes import Passes
from calib.targets.target import Target

_INLINE_BYTES = 1 << 18
_PARTS: dict[str, type[np.generic]] = {
    "offsets": np.int8,
    "picks": np.uint8,
    "scales": np.float32,
    "gains": np.float32,
    "frequent": np.int32,
}
"""The arrays of a rounding."""
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_CHOICES = {key: values for key, values in CHOICES.items() if key != "method"} | {"form": tuple(map(str, Form))}
"""By key. A plan's method is only a record."""
_REVISION_1: dict[str, dict[str, Any]] = {
    "cpu": {"multiplies_patches": False, "passes": Passes(on_quantized=cpu.FUSION_PASSES)},
    "web": {"multiplies_patches": False},
    "arm": {"multiplies_patches": False, "pair_limit": PAIR_LIMIT},
    "openvino": {"knows_pairs": cpu.TARGET.knows_pairs},
    "tensorrt": {"pair_limit": PAIR_LIMIT},
    "qnn": {"pair_limit": PAIR_LIMIT, "passes": qnn.FIRST_PASSES},
}
"""How each target differed for plans of revision 1, which must go on giving the same outputs."""


@dataclass(frozen=True)
class _Document:
    """The keys that every plan has. The entries of its objects are checked one by one, so that errors name them."""

    format: str
    version: int
    model: dict[str, Any]
    target: str
    scheme: str
    method: str
    io: str
    excluded: list[str]
    layers: dict[str, Any]
    ranges: dict[str, Any]
    channels: dict[str, Any]
    rounding: dict[str, Any] | None = None


_OWN_KEYS = [item.name for item in fields(_Document)]
_OPTIONAL = {
    item.name: item.default if item.default_factory is MISSING else item.default_factory()
    for item in fields(Plan)
    if item.name not in (*_OWN_KEYS, "origin", "quantized_io", "tensors", "roundings", "revision")
}
"""The plan's other fields, with their defaults. Each is stored under its own name, where it differs."""


@dataclass(frozen=True)
class _Channels:
    axis: int | None = None
    for_range: tuple[float, float] | None = None
    balanced_range: tuple[float, float] | None = None
    steps: str | None = None
    means: str | None = None


@dataclass(frozen=True)
class _Rounding:
    checksums: dict[str, int]
    order: list[str] | None = None
    """Of the layers in the archive. Without it, it is that of the checksums."""
    parts: dict[str, list[str]] = field(default_factory=dict)
    """For each layer that has more than offsets there, what else."""
    data: str = ""
    file: str | None = None
    sha256: str = ""


@dataclass(frozen=True, eq=False)
class StoredPlan(Plan):
    unused_channels: frozenset[str] = field(default=frozenset(), kw_only=True)
    """Lines under `channels` for tensors that have no range. Only the model can tell if they are misspelt."""

    @property
    def rules(self) -> Target:
        """The target as it was when the plan was made."""
        target = super().rules
        return replace(target, **_REVISION_1.get(target.name, {})) if self.revision == 1 else target


def rounding_path(path: Path) -> Path:
    return Path(f"{path}.rounding")


def rounding_file(plan: Path) -> StoredFile:
    fix = "Keep it beside its plan, or write both again with --save-plan."
    return StoredFile(rounding_path(plan), "a file of a plan's rounded weights", fix)


def save_plan(plan: Plan, path: Path) -> None:
    head = {
        "format": PLAN_FORMAT,
        "version": plan.revision,
        "model": plan.origin.stored(),
        "target": plan.target,
        "scheme": plan.scheme,
        "method": plan.method,
        "io": "quantized" if plan.quantized_io else "float",
        "excluded": sorted(plan.excluded),
    }
    sections: dict[str, dict[str, Any]] = {
        "layers": {name: _layer_entry(layer) for name, layer in plan.layers.items()},
        "ranges": {name: list(tensor.range) for name, tensor in plan.tensors.items()},
        "channels": {name: entry for name, tensor in plan.tensors.items() if (entry := _channel_entry(tensor))},
    }
    for key, default in _OPTIONAL.items():
        if (value := getattr(plan, key)) != default:
            if isinstance(value, Mapping):
                sections[key] = dict(value)
            else:
                head[key] = sorted(value) if isinstance(value, frozenset) else value
    with staged(path) as draft:
        if plan.roundings:
            blob = _pack(plan.roundings)
            sections["rounding"] = {"checksums": {name: rounding.checksum for name, rounding in plan.roundings.items()}}
            sections["rounding"]["order"] = list(plan.roundings)  # so that a tool may sort the keys
            if parts := {name: more for name, one in plan.roundings.items() if (more := [*_arrays(one)][1:])}:
                sections["rounding"]["parts"] = parts
            if len(blob) <= _INLINE_BYTES:
                sections["rounding"]["data"] = base64.b64encode(blob).decode()
            else:
                rounding_path(draft).write_bytes(blob)
                sections["rounding"] |= {"file": rounding_path(path).name, "sha256": hashlib.sha256(blob).hexdigest()}
        lines = [_line(key, value, " ") for key, value in head.items()]
        for key, entries in sections.items():
            lines.append(
                f' "{key}": {{\n' + ",\n".join(_line(name, entry, "  ") for name, entry in entries.items()) + "\n }"
            )
        # A file name that is not UTF-8 has lone surrogates, whose escapes are also JSON's.
        draft.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8", errors="backslashreplace", newline="")


def load_plan(path: Path) -> Plan:
    return _Reader(path).plan()


def _line(key: str, value: object, indent: str) -> str:
    return f"{indent}{json.dumps(key, ensure_ascii=False)}: {json.dumps(value, ensure_ascii=False)}"


def _layer_entry(layer: LayerPlan) -> dict[str, object]:
    return {key: value for key, value in asdict(layer).items() if value is not None and value is not False}


def _channel_entry(tensor: TensorPlan) -> dict[str, object]:
    entry: dict[str, object] = {}
    if tensor.equalization:
        entry |= {"for_range": list(tensor.range), "balanced_range": list(tensor.equalization.range)}
        entry["steps"] = " ".join(map(str, tensor.equalization.steps.tolist()))
    if tensor.means is not None:
        entry["means"] = " ".join(map(str, tensor.means))
    return {"axis": tensor.axis} | entry if entry else {}


def _pack(roundings: Mapping[str, Rounding]) -> bytes:
    buffer = io.BytesIO()
    numbered = enumerate(map(_arrays, roundings.values()))
    arrays = ((_key(index, part), np.ascontiguousarray(own[part])) for index, own in numbered for part in own)
    # Offsets are mostly zero, and repay some effort. Codes are noise.
    write_archive(buffer, arrays, level=4 if all(one.picks is None for one in roundings.values()) else 1)
    return buffer.getvalue()


def _arrays(rounding: Rounding) -> dict[str, NDArray[Any]]:
    return {part: array for part in _PARTS if (array := getattr(rounding, part)) is not None}


def _key(index: int, part: str) -> str:
    return str(index) if part == "offsets" else f"{part}_{index}"


class _Reader:
    def __init__(self, path: Path) -> None:
        self._file = StoredFile(path, "a plan", "Correct it, or write it again with --save-plan.", lenient=True)

    def plan(self) -> StoredPlan:
        file = self._file
        keys = self._chosen(file.document(PLAN_FORMAT, REVISION), "")
        file.check_keys(keys, [*_OWN_KEYS, *_OPTIONAL])
        stored, kinds = file.check(keys, _Document), get_type_hints(Plan)
        channels = {
            name: file.check_whole(entry, _Channels, f"channels[{name!r}]") for name, entry in stored.channels.items()
        }
        return StoredPlan(
            origin=file.check_whole(stored.model, Origin, "model"),
            target=stored.target,
            scheme=stored.scheme,
            method=stored.method,
            quantized_io=stored.io == "quantized",
            layers={
                name: self._layer(f"layers[{name!r}]", entry, stored.scheme) for name, entry in stored.layers.items()
            },
            tensors={
                name: self._tensor(name, span, channels.get(name, _Channels())) for name, span in stored.ranges.items()
            },
            excluded=frozenset(stored.excluded),
            roundings={} if stored.rounding is None else self._roundings(stored.rounding),
            revision=stored.version,
            unused_channels=frozenset(channels.keys() - stored.ranges),
            **{key: file.check(keys[key], kinds[key], key) for key in _OPTIONAL if key in keys},
        )

    def _chosen(self, entry: object, where: str) -> dict[str, Any]:
        """The object, with each choice checked and in lower case."""
        keys = self._file.check(entry, dict[str, Any], where)
        return keys | {key: self._choice(where, key, keys[key], _CHOICES[key]) for key in keys if key in _CHOICES}

    def _choice(self, where: str, key: str, value: object, choices: Collection[str]) -> str:
        if str(value).lower() not in choices:
            raise self._file.invalid(where, f"{key} cannot be {value!r}", suggest(str(value), choices))
        return str(value).lower()

    def _layer(self, where: str, entry: object, scheme: str) -> LayerPlan:
        layer: LayerPlan = self._file.check_whole({"scheme": scheme} | self._chosen(entry, where), LayerPlan, where)
        if not layer.weight_format.is_blocked:
            return replace(layer, block_size=None)
        self._choice(where, "block_size", layer.block_size, [*map(str, BLOCK_SIZES)])
        return layer

    def _range(self, where: str, bounds: object) -> Range:
        span = Range(*self._file.check(bounds, tuple[float, float], where))
        if not -_LARGEST_FLOAT32 <= span.low <= span.high <= _LARGEST_FLOAT32:
            raise self._file.invalid(where, f"{bounds} is not a range", "Give a finite [low, high].")
        return span

    def _tensor(self, name: str, bounds: object, channels: _Channels) -> TensorPlan:
        span, where, equalization, means = self._range(f"ranges[{name!r}]", bounds), f"channels[{name!r}]", None, None
        # A range that was edited is meant as written, so the gains that were found for the old one are dropped.
        if channels.steps is not None and self._range(f"{where}.for_range", channels.for_range) == span:
            steps = self._numbers(f"{where}.steps", channels.steps, np.uint8).astype(np.int16)
            equalization = Equalization(steps, self._range(f"{where}.balanced_range", channels.balanced_range))
        if channels.means is not None:
            means = self._numbers(f"{where}.means", channels.means, np.float16)
        return TensorPlan(span, channels.axis, equalization, means)

    def _numbers(self, where: str, text: str, dtype: type[np.generic]) -> NDArray[Any]:
        try:
            with np.errstate(over="ignore"):
                return np.asarray_chkfinite(text.split(), dtype)
        except (ValueError, OverflowError) as error:
            cause = f"expected finite {np.dtype(dtype).name} numbers with spaces between them"
            raise self._file.invalid(where, cause) from error

    def _roundings(self, stored: object) -> dict[str, Rounding]:
        entry: _Rounding = self._file.check_whole(stored, _Rounding, "rounding")
        order = entry.order or list(entry.checksums)
        if unknown := entry.checksums.keys() - order:
            raise self._file.invalid("rounding", f"there are no offsets for {min(unknown)!r}")
        keys = {
            (name, part): _key(index, part)
            for index, name in enumerate(order)
            for part in _PARTS
            if part in ("offsets", *entry.parts.get(name, ()))
        }
        try:
            blob = base64.b64decode(entry.data) if entry.file is None else self._beside(entry.file, entry.sha256)
            arrays = read_archive(io.BytesIO(blob), {key: _PARTS[part] for (_, part), key in keys.items()})
        except InputError:
            raise
        except OSError as error:
            raise unreadable(error.filename, error, "Keep it beside its plan.") from error
        except (ValueError, DamagedArchive) as error:
            fix = "Delete that key to round to the nearest, or write the plan again."
            raise self._file.invalid("rounding", f"the offsets cannot be read ({error})", fix) from error
        found = {name: {part: arrays[keys[name, part]] for part in _PARTS if (name, part) in keys} for name in order}
        return {
            name: Rounding(checksum=entry.checksums[name], **found[name]) for name in order if name in entry.checksums
        }

    def _beside(self, name: str, sha256: str) -> bytes:
        file = self._file.path.with_name(name)
        blob = file.read_bytes()
        if hashlib.sha256(blob).hexdigest() != sha256:
            raise InputError(file, f"it was not saved with {self._file.path.name}", "Keep the two files together.")
        return blob
