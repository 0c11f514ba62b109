"""What an earlier run left in an output folder, as opposed to what the user keeps there."""

import filecmp
import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from calib.errors import InputError
from calib.files import is_plain_file, sha256
from calib.folders.layout import CONFIG, WEB_GRAPHS, read_json
from calib.rewrite.authorship import is_own, own_files

MANIFEST = Path(".calib-files.json")
WEB_SETTINGS = "transformers.js_config"
# Under any other name, a graph of calib's is a copy that the user made to keep.
_USUAL_GRAPHS = re.compile(r"((encoder_|decoder_(with_past_)?)?model|decoder_model_merged)(_quantized|_q4)?\.onnx")


@dataclass(frozen=True)
class _Manifest:
    format: Literal["calib-files"]
    sealed: list[str]
    """The graphs and their weights, which hold their own digests."""
    copied: dict[str, str]


def write_manifest(draft: Path, sealed: Iterable[Path], copied: Iterable[Path]) -> None:
    digests = {name.as_posix(): sha256([draft / name]) for name in sorted(copied)}
    manifest = _Manifest("calib-files", sorted(name.as_posix() for name in sealed), digests)
    (draft / MANIFEST).write_text(json.dumps(msgspec.to_builtins(manifest), indent=2) + "\n", encoding="utf-8")


def earlier_files(folder: Path, source: Path, graphs: Collection[Path]) -> set[Path]:
    """Those that calib wrote and nobody has changed, relative to `folder`. `graphs` are the names of the new ones."""
    try:
        manifest = msgspec.convert(json.loads((folder / MANIFEST).read_bytes()), _Manifest)
    except (OSError, ValueError, RecursionError, msgspec.ValidationError):
        return _unlisted_files(folder, source, graphs)
    found = {name for name in map(Path, manifest.sealed) if is_held(folder, name) and is_own(folder / name)}
    for name, digest in manifest.copied.items():
        with suppress(OSError):
            if is_held(folder, Path(name)) and sha256([folder / name]) == digest:
                found.add(Path(name))
    return found | ({MANIFEST} if is_held(folder, MANIFEST) else set())


def served_files(folder: Path, graphs: Iterable[Path]) -> Iterator[Path]:
    """The files in the places where loaders look for a model, relative to `folder`."""
    for place in {Path(), Path(WEB_GRAPHS), *(graph.parent for graph in graphs)}:
        yield from (place / file.name for file in (folder / place).glob("[!.]*") if not file.is_dir())


def is_held(folder: Path, name: Path) -> bool:
    """Whether it is a file of the folder itself, with no link on the way."""
    return is_plain_file(folder / name) and (folder / name).resolve().parts == (*folder.resolve().parts, *name.parts)


def is_copy(file: Path, original: Path) -> bool:
    with suppress(OSError):
        is_apart = original.is_file() and original.resolve() != file.resolve()
        return is_apart and filecmp.cmp(file, original, shallow=False)
    return False


def _unlisted_files(folder: Path, source: Path, graphs: Collection[Path]) -> set[Path]:
    """Release 0.1 wrote no manifest. Beside its graphs, it left copies of the float folder's visible files."""
    usual = (name for name in served_files(folder, graphs) if name in graphs or _USUAL_GRAPHS.fullmatch(name.name))
    found = {file.relative_to(folder) for name in usual for file in own_files(folder / name)}
    if found:
        names = (file.relative_to(folder) for file in folder.rglob("*"))
        visible = (name for name in names if not any(part.startswith(".") for part in name.parts))
        found |= {name for name in visible if is_copy(folder / name, source / name)}
        with suppress(InputError):
            config, original = (read_json(root / CONFIG) for root in (folder, source))
            if _is_rewritten(config, original):
                found.add(Path(CONFIG))
    return {name for name in found if is_held(folder, name)}


def _is_rewritten(config: dict[str, object], original: dict[str, object]) -> bool:
    """Whether they differ at most in what tells transformers.js how the graphs are stored."""

    def rest(table: dict[str, object]) -> dict[str, object]:
        web = settings if isinstance(settings := table.get(WEB_SETTINGS), dict) else {}
        return table | {WEB_SETTINGS: web | {"dtype": None, "use_external_data_format": None}}

    return WEB_SETTINGS in config and rest(config) == rest(original)
