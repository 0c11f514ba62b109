"""Finding the sample files in a folder, among whatever else is there, and the reader for them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from calib.data.readers import armnn, arrays, audio, images, json_tables, lines, qualcomm, tables, ultralytics
from calib.data.readers.folders import natural as natural
from calib.data.readers.folders import walk
from calib.data.readers.reader import Listing, ListReader, Rank, Reader
from calib.data.source import ReadRequest, SampleSource, counted, suffix
from calib.errors import InputError, check_exists

READERS = (
    arrays.READER,
    images.READER,
    audio.READER,
    tables.READER,
    lines.READER,
    json_tables.READER,
    ultralytics.READER,
)
LIST_READERS = (armnn.READER, qualcomm.READER)

_BY_SUFFIX = {ending: reader for reader in READERS for ending in reader.suffixes}
_FORMATS = (
    "Give " + ", ".join(f"{reader.kind} (.{', .'.join(reader.suffixes[:3])})" for reader in READERS) + ", "
    "or read other files with --loader."
)
# A folder may hold an annotation for each of a million pictures, so a few files speak for all with their suffix.
_PROBED_FILES = 8


def read_files(path: Path, request: ReadRequest, settings: Iterable[Path], part: str | None = None) -> SampleSource:
    """The samples at `path`. `settings` are files, such as the labels, that may lie among them."""
    reader, listing = list_files(path, request, settings)
    idle = reader.idle(listing) if isinstance(reader, Reader) else ()
    options = tuple(name for name in reader.options if name not in idle)
    return replace(reader.read(replace(listing, part=part), request), options=options)


def parts_of(path: Path) -> tuple[str, str | None] | None:
    reader = _BY_SUFFIX.get(suffix(path.name))
    return reader.parts(path) if reader and path.is_file() else None


def list_files(path: Path, request: ReadRequest, settings: Iterable[Path]) -> tuple[Reader | ListReader, Listing]:
    check_exists(path)
    folder, names = (path, _samples_in(path, settings)) if path.is_dir() else (path.parent, [path.name])
    taken = _share_out(folder, names, request) if path.is_dir() or path.is_file() else {}
    reader = _choose(taken, request)
    if reader is None:
        others = f", only other files such as {names[0]}" if names else ""
        cause = f"holds no samples{others}" if path.is_dir() else "is not in a format that calib reads"
        raise InputError(path, cause, _FORMATS)
    if reader.may_be_listed:
        for lister in LIST_READERS:
            if name := _only_list(lister, folder, names, request):
                return lister, Listing(folder, [name])
    if passed := set(names).difference(taken[reader]):
        example = min(passed, key=lambda name: (suffix(name) in ("txt", "csv", "json"), name))
        count = counted(len(passed), "other file")
        request.warn(f"Read the {reader.kind} in {path} and passed over {count}, such as {example}.")
    return reader, Listing(folder, sorted(taken[reader], key=natural))


def _samples_in(folder: Path, settings: Iterable[Path]) -> list[str]:
    inside = folder.resolve()
    resolved = (file.parent.resolve() / file.name for file in settings)
    known = {file.relative_to(inside).as_posix() for file in resolved if file.is_relative_to(inside)}
    return sorted(name for name in walk(folder) if name not in known)


def _share_out(folder: Path, names: Sequence[str], request: ReadRequest) -> dict[Reader, list[str]]:
    """The files that each reader takes: by their suffix, or else by their content."""
    taken: dict[Reader, list[str]] = {}
    unknown: dict[str, list[str]] = {}
    for name in names:
        reader = _BY_SUFFIX.get(suffix(name))
        (taken.setdefault(reader, []) if reader else unknown.setdefault(suffix(name), [])).append(name)
    # Looking inside a file loads a library, so only the readers that stand a chance do.
    likely = _choose(taken, request)
    is_open = likely is None or likely.rank is Rank.SETTINGS
    probing = [reader for reader in READERS if is_open or reader is likely or reader.asked_for(request.options)]
    for group in unknown.values():
        for reader in probing:
            if any(reader.recognizes(folder / name) for name in group[:_PROBED_FILES]):
                taken.setdefault(reader, []).extend(group)
                break
    return taken


def _choose(taken: Mapping[Reader, Sequence[str]], request: ReadRequest) -> Reader | None:
    def standing(reader: Reader) -> tuple[bool, int, int]:
        return not reader.asked_for(request.options), reader.rank, -len(taken[reader])

    return min((reader for reader in READERS if reader in taken), key=standing, default=None)


def _only_list(lister: ListReader, folder: Path, names: Sequence[str], request: ReadRequest) -> str | None:
    candidates = [name for name in names if suffix(name) in lister.suffixes]
    if len(candidates) > _PROBED_FILES:  # so many are samples or annotations
        return None
    lists = [name for name in candidates if (folder / name).is_file() and lister.recognizes(folder / name, request)]
    return lists[0] if len(lists) == 1 else None
