"""Reading the file that `--labels` names."""

import itertools
import json
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from calib.data.conform import UNNAMED
from calib.data.dataset import Label
from calib.data.files.arrays import open_arrays
from calib.data.files.delimited import split_rows
from calib.data.files.tables import Table, headed_table, open_json_lines, open_table
from calib.data.files.transcripts import Transcript, transcripts_in
from calib.data.label_values import LabelSpace, real_number
from calib.data.source import decoding, plain_suffix, read_text
from calib.errors import InputError

_LABEL_COLUMNS = ("label", "labels", "class", "class_id", "class_index", "target", "index")
_NAME_COLUMNS = ("file", "filename", "file_name", "path", "image", "audio", "audio_filepath", "name", "folder")
_TEXT_COLUMNS = ("text", "transcript", "transcription", "sentence", "caption")
_HEADINGS = {*_LABEL_COLUMNS, *_NAME_COLUMNS, *_TEXT_COLUMNS}
_NOT_LINES = ("npy", "json", "jsonl", "ndjson", "parquet")
_TITLE_ROWS = 10
_FILE = re.compile(r".+\.[A-Za-z][A-Za-z0-9]{1,4}")
_FORMS = "Give rows of `file,class index`, or the class names in the model's order, one on each line."


@dataclass(frozen=True)
class LabelFile:
    """One of the two is filled."""

    by_name: dict[str, Label] = field(default_factory=dict)
    """Labels by `name_key` of a file, a folder or a class name."""
    in_order: Sequence[Label] = ()


def name_key(name: str) -> str:
    """macOS stores accents apart from their letters, and Windows writes backslashes."""
    return unicodedata.normalize("NFC", name).strip().replace("\\", "/").removeprefix("./")


def read_label_file(path: Path, column: str | None, space: LabelSpace, names: Sequence[str] = ()) -> LabelFile:
    """`names` are the samples'."""
    if column is None and (transcripts := _headerless_transcripts(path, space, names)):
        return _from_transcripts(transcripts)
    match plain_suffix(path):
        case "npy":
            array = open_arrays(path)[UNNAMED].whole()
            has_rows = array.ndim == 2 and len(array) > 1 and array.shape[1] in space.widths
            return _from_list((array if has_rows else array.ravel()).tolist(), path, space)
        case "json":
            return _from_json(path, column, space)
        case "csv" | "tsv":
            rows = split_rows(path)
            if all(len(rows.cells(index)) == 1 for index in range(min(len(rows.lines), 100))):
                return _from_lines([rows.cells(index)[0] for index in range(len(rows.lines))], path, space)
            return _from_table(
                headed_table(path, rows, [column or "", *_LABEL_COLUMNS, *_NAME_COLUMNS, *_TEXT_COLUMNS]), column, space
            )
        case "jsonl" | "ndjson" | "parquet":
            return _from_table(open_table(path), column, space)
    return _from_lines(read_text(path).strip().split("\n"), path, space)


def _headerless_transcripts(path: Path, space: LabelSpace, names: Sequence[str]) -> list[Transcript]:
    if not path.is_dir() and (not space.takes_text or plain_suffix(path) in _NOT_LINES):
        return []
    files = {name_key(name).rpartition("/")[2] for name in names}
    files |= {file.rpartition(".")[0] for file in files}
    found = transcripts_in(path, lambda name: name_key(name).rpartition("/")[2] in files)
    above = itertools.takewhile(lambda row: name_key(row[0]).rpartition("/")[2] not in files, found)
    has_header = any(
        name.lower() in _HEADINGS or text.lower() in _HEADINGS for name, text, _ in itertools.islice(above, _TITLE_ROWS)
    )
    is_text = any(real_number(text) is None for _, text, _ in found if text)
    return found if path.is_dir() or (is_text and not has_header) else []


def _from_lines(lines: list[str], path: Path, space: LabelSpace) -> LabelFile:
    """`file 3` on each line, or a class index on each, or a class name on each."""
    if lines and lines[0].strip().lower() in _LABEL_COLUMNS:
        lines = lines[1:]
    filled = [line.strip() for line in lines if line.strip()]
    if len(filled) > 1 and filled[0].lower() in _NAME_COLUMNS and all(_FILE.fullmatch(line) for line in filled[1:]):
        raise InputError(path, "lists files, but no label for them", "Add a column with each one's class or text.")
    if any("." in (word := line.split()[0]) and real_number(word) is not None for line in filled[:1]):
        return _from_list(filled, path, space)  # rows of numbers, as np.savetxt writes them
    pairs = [re.fullmatch(r"(.*?\S)[\s,;]+(-?[0-9][-+.0-9eE]*)", line) for line in filled]
    pairs = [pair if pair and space.number(pair[2]) is not None else None for pair in pairs]
    # "class 1" and "class 2" would be class names, so a pair needs a separator or a file name.
    if filled and all(pair and re.search(r"[.,;\t/]|^n\d{8} ", pair[0]) for pair in pairs):
        return _from_pairs(((pair[1], pair[2], path) for pair in pairs if pair), path, space)
    if len(filled) < len(lines) and any(space.number(line) is None for line in filled):
        cause = "has an empty line among the class names, which may or may not count as a class"
        raise InputError(
            f"{path}:{[line.strip() for line in lines].index('') + 1}", cause, "Remove it, or name that class."
        )
    return _from_list(filled, path, space)


def _from_list(items: Sequence[object], path: Path, space: LabelSpace) -> LabelFile:
    indices = [index for item in items if (index := space.number(item)) is not None]
    if not items:
        raise InputError(path, "holds no labels", _FORMS)
    if len(indices) == len(items):
        return LabelFile(in_order=indices)
    meanings: dict[str, set[int]] = {}
    for index, item in enumerate(items):
        name = name_key(str(item))
        synset = re.match(r"(n\d{8})\s", name)  # ImageNet's list: the folder's name, then the class in words
        meanings.setdefault(synset[1] if synset else name, set()).add(index)
    # A name that stands for two classes, as ImageNet's "crane" does, labels nothing.
    return LabelFile({name: indices.pop() for name, indices in meanings.items() if len(indices) == 1})


def _from_json(path: Path, column: str | None, space: LabelSpace) -> LabelFile:
    """A table, a list, an object from names to indices or the reverse, or a Hugging Face config.json."""
    with decoding(path, "a JSON list or object of labels"):
        text = read_text(path).strip()
        document, end = json.JSONDecoder().raw_decode(text)
        first = document[0] if isinstance(document, list) and document else document
        # NeMo's manifests have an object on each line, and are named .json.
        if isinstance(first, dict) and (first is not document or end < len(text) or "audio_filepath" in first):
            return _from_table(open_json_lines(path) if first is document else open_table(path), column, space)
        if isinstance(document, list):
            return _from_list(document, path, space)
        mapping = document.get("id2label", document)
        if "0" not in mapping or all(space.number(value) is not None for value in document.values()):
            return _from_pairs(((name, value, f"{path}: {name}") for name, value in mapping.items()), path, space)
        names = [mapping[str(index)] for index in range(len(mapping))]
        return _from_list([name[0] if isinstance(name, list) else name for name in names], path, space)


def _from_table(table: Table, column: str | None, space: LabelSpace) -> LabelFile:
    if not table.lines:
        raise InputError(table.path, "holds no labels", _FORMS)
    first = table.row(0)
    numeric = [name for name in table.columns if name and space.number(table.as_number(first.get(name))) is not None]
    known = [found for name in _LABEL_COLUMNS if (found := table.find(name))]
    text = _text_column(table, column, bool(known), space)
    if text is not None and len(table.columns) > 1:
        return _from_texts(table, text)
    if column is not None:
        label = table.column(column)
    elif known:
        label = next((name for name in known if name in numeric), known[0])
    elif len(numeric) == 1 or (numeric and len(table.columns) == 2):
        label = numeric[-1]
    else:
        cause = "it is not clear which column holds the class index"
        raise InputError(table.path, cause, f"Name it with --label-column. {_FORMS}")
    others = [name for name in table.columns if name and name != label]
    rows = [table.row(index) for index in range(len(table.lines))]
    if not others:
        return _from_list([table.as_number(row.get(label)) for row in rows], table.path, space)
    names = [*filter(None, map(table.find, _NAME_COLUMNS)), *(name for name in others if name not in numeric), *others]
    places = (f"{table.path}:{line}" for line in table.lines)
    return _from_pairs(
        (
            (str(row.get(names[0], "")), table.as_number(row.get(label, "")), where)
            for row, where in zip(rows, places, strict=True)
        ),
        table.path,
        space,
    )


def _text_column(table: Table, column: str | None, has_classes: bool, space: LabelSpace) -> str | None:
    usual = [found for name in _TEXT_COLUMNS if (found := table.find(name))]
    if column is None:
        is_alone = len(table.columns) == 2 and any(map(table.find, _NAME_COLUMNS))
        return usual[0] if usual and not has_classes and (space.takes_text or is_alone) else None
    named = table.column(column)
    return named if named in usual or (space.takes_text and not table.has_numbers(named)) else None


def _from_texts(table: Table, text: str) -> LabelFile:
    """Transcripts or captions."""
    key = next(name for name in (*map(table.find, _NAME_COLUMNS), *table.columns) if name is not None and name != text)
    transcripts = []
    for index, line in enumerate(table.lines):
        row = table.row(index)
        if not isinstance(row.get(text), str | int | float):
            raise InputError(f"{table.path}:{line}", f"has no {text!r}", "Fill or remove the row.")
        transcripts.append((str(row.get(key, "")), str(row[text]).strip(), f"{table.path}:{line}"))
    if not any(words for _, words, _ in transcripts):
        raise InputError(table.path, f"its column {text!r} is empty", "Fill it, or name another with --label-column.")
    return _from_transcripts(transcripts)


def _from_transcripts(transcripts: Iterable[Transcript]) -> LabelFile:
    by_name: dict[str, Label] = {}
    for name, text, where in transcripts:
        if by_name.setdefault(name_key(name), text) != text:
            raise InputError(where, f"{name!r} has two texts", "Give each recording one text, for the whole of it.")
    return LabelFile(by_name)


def _from_pairs(pairs: Iterable[tuple[str, object, object]], path: Path, space: LabelSpace) -> LabelFile:
    """From a name, its class and where it stands."""
    by_name: dict[str, Label] = {}
    for name, value, where in pairs:
        index = space.number(value)
        if index is None:
            raise InputError(
                where, f"{value!r} is not {space}", "For a class, write the position of its score, from 0."
            )
        if by_name.setdefault(name_key(name), index) != index:
            raise InputError(where, f"{name!r} has two classes", "Remove one.")
    if not by_name:
        raise InputError(path, "holds no labels", _FORMS)
    return LabelFile(by_name)
