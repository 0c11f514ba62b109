"""Finding the sample files in a folder, among whatever else is there."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from calib.data.source import Request, counted, decoding
from calib.errors import InputError

SUFFIXES = {
    "arrays": ("npz", "npy", "safetensors", "pb", "raw", "bin"),
    "images": ("jpg", "jpeg", "jfif", "png", "webp", "bmp", "tif", "tiff"),
    "audio": ("wav", "flac"),
    "tables": ("csv", "tsv", "jsonl", "ndjson", "parquet"),
    "text": ("txt",),
}
_KINDS = {suffix: kind for kind, suffixes in SUFFIXES.items() for suffix in suffixes}
_CLUTTER = re.compile(
    r"\..*|~\$.*|__macosx|__pycache__|thumbs\.db|desktop\.ini|(readme|licen[cs]e)(\.(txt|rst))?|.*\.(md|py|toml|ya?ml|onnx)",
    re.IGNORECASE,
)
_DIGITS = re.compile(r"[0-9]+")
_FORMATS = "Give " + ", ".join(f".{suffix}" for suffix in _KINDS) + " files, or read others with --loader."


@dataclass(frozen=True)
class Listing:
    folder: Path
    kind: str
    """A key of SUFFIXES."""
    files: list[str]
    """Relative to the folder, with forward slashes, in natural order."""


def suffix(name: str) -> str:
    return name.rpartition(".")[2].lower()


def natural(name: str) -> tuple[str, str]:
    """A sort key that puts 2 before 10."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(20), name), name


def list_files(path: Path, request: Request, settings: Iterable[Path]) -> Listing:
    """The samples at `path`. `settings` are files, such as the labels, that may lie among them."""
    if not path.exists():
        raise InputError(path, "no such file or folder", "Check the path.")
    if not path.is_dir():
        if suffix(path.name) not in _KINDS or not path.is_file():
            raise InputError(path, "is not in a format that calib reads", _FORMATS)
        return Listing(path.parent, _KINDS[suffix(path.name)], [path.name])

    inside = path.resolve()
    resolved = (file.parent.resolve() / file.name for file in settings)
    known = {file.relative_to(inside).as_posix() for file in resolved if file.is_relative_to(inside)}
    by_kind: dict[str, list[str]] = {}
    for name in _walk(path, "", {inside}):
        if name not in known:
            by_kind.setdefault(_KINDS.get(suffix(name), "other"), []).append(name)
    kind = _choose(by_kind, request)
    if kind is None:
        cause = f"holds no samples, only other files such as {min(by_kind['other'])}" if by_kind else "holds no samples"
        raise InputError(path, cause, _FORMATS)
    if kind in ("arrays", "text") and (armnn_list := _armnn_list(path, by_kind.get("tables", []))):
        return Listing(path, "tables", [armnn_list])
    passed = [name for other, names in by_kind.items() if other != kind for name in names]
    if passed:
        example = min(passed, key=lambda name: (suffix(name) in ("txt", "csv", "json"), name))
        request.warn(
            f"Read the {kind} in {path} and passed over {counted(len(passed), 'other file')}, such as {example}."
        )
    return Listing(path, kind, sorted(by_kind[kind], key=natural))


def _walk(folder: Path, prefix: str, ancestors: set[Path]) -> list[str]:
    names = []
    with decoding(folder, "a folder"), os.scandir(folder) as entries:
        for entry in entries:
            if _CLUTTER.fullmatch(entry.name):
                continue
            if entry.is_file():
                names.append(prefix + entry.name)
            elif entry.is_dir():
                if (target := Path(entry).resolve()) not in ancestors:  # a link may lead back up
                    names += _walk(Path(entry), f"{prefix}{entry.name}/", ancestors | {target})
            elif not Path(entry).exists():  # a broken link is a missing sample, and reading it will say so
                names.append(prefix + entry.name)
    return names


def _choose(by_kind: dict[str, list[str]], request: Request) -> str | None:
    """The kind that the options speak of, or else the commonest. Tables and text are often notes on the others."""
    options = request.options
    hints = {
        "images": options.preprocess or options.mean,
        "audio": options.sample_rate,
        "tables": options.text_columns or options.columns,
    }
    hinted = [kind for kind, hint in hints.items() if hint]
    for tier in (hinted, ["arrays", "images", "audio"], ["tables"], ["text"]):
        if present := [kind for kind in tier if kind in by_kind]:
            return max(present, key=lambda kind: len(by_kind[kind]))
    return None


def _armnn_list(folder: Path, tables: list[str]) -> str | None:
    if len(tables) != 1:
        return None
    from calib.data.armnn import is_armnn_list

    return tables[0] if is_armnn_list(folder / tables[0]) else None
