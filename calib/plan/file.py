"""The plan file: JSON with a line for each layer and tensor. `docs/formats.md` describes it."""

import base64
import hashlib
import io
import json
import zipfile
import zlib
from collections.abc import Collection, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from calib.archive import write_archive
from calib.collect.statistics import Origin
from calib.errors import InputError, suggest, unreadable
from calib.files import staged
from calib.numerics.schemes import SCHEMES, Range
from calib.options import BLOCK_SIZES, CHOICES
from calib.plan.model import Balance, Form, LayerPlan, Plan, Rounding, TensorPlan

FORMAT, VERSION = "calib-plan", 1
_INLINE_BYTES = 1 << 18


def rounding_path(path: Path) -> Path:
    return Path(f"{path}.rounding")


def save_plan(plan: Plan, path: Path) -> None:
    head = {
        "format": FORMAT,
        "version": VERSION,
        "model": asdict(plan.origin),
        "target": plan.target,
        "scheme": plan.scheme,
    }
    head |= {
        "method": plan.method,
        "io": "quantized" if plan.quantized_io else "float",
        "excluded": sorted(plan.excluded),
    }
    sections: dict[str, dict[str, Any]] = {
        "layers": {name: _layer_entry(layer) for name, layer in plan.layers.items()},
        "ranges": {name: list(tensor.range) for name, tensor in plan.tensors.items()},
        "channels": {name: entry for name, tensor in plan.tensors.items() if (entry := _channel_entry(tensor))},
    }
    with staged(path) as draft:
        if plan.roundings:
            blob = _pack(plan.roundings)
            sections["rounding"] = {"checksums": {name: rounding.checksum for name, rounding in plan.roundings.items()}}
            if len(blob) <= _INLINE_BYTES:
                sections["rounding"]["data"] = base64.b64encode(blob).decode()
            else:
                rounding_path(draft).write_bytes(blob)
                sections["rounding"] |= {"file": rounding_path(path).name, "sha256": hashlib.sha256(blob).hexdigest()}
        parts = [_line(key, value, " ") for key, value in head.items()]
        for key, entries in sections.items():
            parts.append(
                f' "{key}": {{\n' + ",\n".join(_line(name, entry, "  ") for name, entry in entries.items()) + "\n }"
            )
        draft.write_text("{\n" + ",\n".join(parts) + "\n}\n", encoding="utf-8", newline="")


def load_plan(path: Path) -> Plan:
    try:
        stored = json.loads(path.read_bytes())
        if not isinstance(stored, dict) or stored.get("format") != FORMAT:
            raise InputError(path, "not a plan", "Give a file that --save-plan wrote.")
        if stored["version"] > VERSION:
            raise InputError(path, f"a newer calib wrote it (format {stored['version']})", "Upgrade calib.")
        return _Reader(path).plan(stored)
    except InputError:
        raise
    except OSError as error:
        raise unreadable(error.filename, error, "Give what --save-plan wrote.") from error
    except KeyError as error:
        raise InputError(path, f"{error} is missing", "Put it back, or save the plan again.") from error
    except (AttributeError, OverflowError, TypeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(path, f"not a valid plan ({error})", "Correct it, or save the plan again.") from error


def _line(key: str, value: object, indent: str) -> str:
    return f"{indent}{json.dumps(key, ensure_ascii=False)}: {json.dumps(value, ensure_ascii=False)}"


def _layer_entry(layer: LayerPlan) -> dict[str, object]:
    entry = asdict(layer)
    return {key: value for key, value in entry.items() if value not in (None, False)}


def _channel_entry(tensor: TensorPlan) -> dict[str, object]:
    entry: dict[str, object] = {}
    if tensor.balance:
        entry |= {"for_range": list(tensor.range), "balanced_range": list(tensor.balance.range)}
        entry["steps"] = " ".join(map(str, tensor.balance.steps.tolist()))
    if tensor.means is not None:
        entry["means"] = " ".join(map(str, tensor.means))
    return {"axis": tensor.axis} | entry if entry else {}


def _pack(roundings: Mapping[str, Rounding]) -> bytes:
    buffer = io.BytesIO()
    offsets = ((str(index), np.ascontiguousarray(one.offsets)) for index, one in enumerate(roundings.values()))
    write_archive(buffer, offsets, level=4)
    return buffer.getvalue()


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path

    def plan(self, stored: Mapping[str, Any]) -> Plan:
        scheme, channels = self._choice("scheme", stored["scheme"], SCHEMES), stored["channels"]
        return Plan(
            origin=Origin(**stored["model"]),
            target=self._choice("target", stored["target"], CHOICES["target"]),
            scheme=scheme,
            method=str(stored["method"]),
            quantized_io=self._choice("io", stored["io"], CHOICES["io"]) == "quantized",
            layers={name: self._layer(name, entry, scheme) for name, entry in stored["layers"].items()},
            tensors={name: self._tensor(name, span, channels.get(name, {})) for name, span in stored["ranges"].items()},
            excluded=frozenset(map(str, stored["excluded"])),
            roundings=self._roundings(stored["rounding"]) if "rounding" in stored else {},
        )

    def _choice(self, what: str, value: object, choices: Collection[str]) -> str:
        if str(value).lower() not in choices:
            raise InputError(self._path, f"{what} cannot be {value!r}", suggest(str(value), choices))
        return str(value).lower()

    def _range(self, name: str, bounds: Any) -> Range:
        span = Range(*map(float, bounds))
        if not -3.41e38 < span.low <= span.high < 3.41e38:
            raise InputError(self._path, f"{bounds} for {name!r} is not a range", "Give a finite [low, high].")
        return span

    def _layer(self, name: str, entry: Mapping[str, Any], scheme: str) -> LayerPlan:
        for key in entry:
            self._choice(f"a key of the layer {name!r}", key, LayerPlan.__annotations__)
        weights = self._choice(f"the weights of {name!r}", entry.get("weights", "int8"), CHOICES["weights"])
        blocks = [*map(str, BLOCK_SIZES)]
        return LayerPlan(
            Form(self._choice(f"the form of {name!r}", entry["form"], [form.value for form in Form])),
            self._choice(f"the scheme of {name!r}", entry.get("scheme", scheme), SCHEMES),
            weights,
            int(self._choice(f"the block_size of {name!r}", entry.get("block_size"), blocks))
            if weights == "int4"
            else None,
            self._choice(f"per_tensor of {name!r}", entry.get("per_tensor", False), ("true", "false")) == "true",
            str(entry.get("reason", "")),
        )

    def _tensor(self, name: str, bounds: Any, entry: Mapping[str, Any]) -> TensorPlan:
        span, balance, means = self._range(name, bounds), None, None
        # A range that was edited is meant as written, so the gains that were found for the old one are dropped.
        if "steps" in entry and Range(*entry["for_range"]) == span:
            balance = Balance(
                np.array(entry["steps"].split(), np.uint8).astype(np.int16), self._range(name, entry["balanced_range"])
            )
        if "means" in entry:
            means = np.asarray_chkfinite(entry["means"].split(), np.float16)
        return TensorPlan(span, entry.get("axis"), balance, means)

    def _roundings(self, entry: Mapping[str, Any]) -> dict[str, Rounding]:
        if "file" in entry:
            file = self._path.with_name(entry["file"])
            blob = file.read_bytes()
            if hashlib.sha256(blob).hexdigest() != entry["sha256"]:
                raise InputError(file, f"it was not saved with {self._path.name}", "Keep the two files together.")
        else:
            blob = base64.b64decode(entry["data"])
        with np.lib.npyio.NpzFile(io.BytesIO(blob), allow_pickle=False) as archive:
            checksums = enumerate(entry["checksums"].items())
            return {
                name: Rounding(archive[str(index)].astype(np.int8), checksum) for index, (name, checksum) in checksums
            }
