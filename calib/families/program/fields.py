"""Two runs' answers, taken apart into fields that can be compared."""

import difflib
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from calib.families.program.answers import NUMBER, Answer, Media

ANSWER = "answer"
"""The name of a field that is the whole answer."""
# A longer list is compared in order, since matching takes the square of its length.
_MOST_MATCHED = 200
# Entries whose numbers differ by more than this share are two things, and not one thing that moved.
_FARTHEST = 0.25
# A longer row of numbers is a vector, and a longer row of identifiers is a text.
_LONGEST_ROW = 16
_IDENTIFIERS = re.compile(r"ids?|cls|class(es)?|labels?|index|indices|idx|tokens?|categor(y|ies)|speaker")
_AMOUNTS = re.compile(r"b?box(es)?|rect|points?|coords?|[xy](min|max)?|[wh]|width|height|left|right|bottom|area")
_WHOLE, _DECIMAL = (re.compile(rf"(?<![\w.]){one}(?!\.?\d)") for one in (NUMBER, r"[-+]?\d+\.\d+(?:[eE][-+]?\d+)?"))
_MOST_NUMBERS = 16

Pairs = dict[int, list[tuple[Any, Any]]]
"""For each file, what the two runs have in a field."""


@dataclass
class Field:
    words: Pairs = field(default_factory=lambda: defaultdict(list))
    """Texts, and whatever else is equal or not."""
    numbers: Pairs = field(default_factory=lambda: defaultdict(list))
    """Arrays, or `Media`."""
    entries: Pairs = field(default_factory=lambda: defaultdict(list))
    """Of each list: how many entries only one run has, and how many there are."""


def without_names(answer: Answer, file: Path) -> Answer:
    """An answer that repeats its file's name is no more right for that."""
    if isinstance(answer, str):
        return answer.replace(str(file), "").replace(file.name, "").strip()
    if isinstance(answer, dict):
        if len(answer) == 1 and next(iter(answer)) in (str(file), file.name):
            return without_names(next(iter(answer.values())), file)
        return {key: without_names(value, file) for key, value in answer.items()}
    return [without_names(item, file) for item in answer] if isinstance(answer, list) else answer


class Splitter:
    """It learns the answers' layout from the float ones."""

    def __init__(self, answers: Sequence[Answer]) -> None:
        texts = [answer for answer in answers if isinstance(answer, str)]
        counts = {len(_WHOLE.findall(text)) for text in texts}
        self._is_form = len(counts) == 1 and 0 < min(counts) <= _MOST_NUMBERS
        self._has_decimals = 2 * sum(bool(_DECIMAL.search(text)) for text in texts) > len(texts)
        self._tables: Counter[str] = Counter()
        self._keys: Counter[tuple[str, str]] = Counter()
        for answer in answers:
            self._count("", self._structured(answer))

    def fields(self, before: Sequence[Answer], after: Sequence[Answer]) -> dict[str, Field]:
        fields: dict[str, Field] = defaultdict(Field)
        for file, pair in enumerate(zip(before, after, strict=True)):
            for name, part, values in self._walk("", *map(self._structured, pair)):
                getattr(fields[name or ANSWER], part)[file].append(values)
        return dict(fields)

    def _structured(self, answer: Answer) -> Answer:
        """A score or a time in a line of text is a number, and no word."""
        if isinstance(answer, str) and self._is_form:
            found = enumerate(_WHOLE.findall(answer), 1)
            numbers = {f"number {at}": int(one) if one.lstrip("+-").isdigit() else float(one) for at, one in found}
            return {"text": _WHOLE.sub("", answer), **numbers}
        if isinstance(answer, str) and self._has_decimals:
            lines = answer.split("\n")
            return [{"text": _DECIMAL.sub("", one), "numbers": [*map(float, _DECIMAL.findall(one))]} for one in lines]
        return answer

    def _count(self, name: str, value: Answer) -> None:
        if isinstance(value, dict):
            self._tables[name] += 1
            for key, item in value.items():
                self._keys[name, key] += 1
                self._count(_joined(name, key), item)
        elif isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
            for place, item in enumerate(value):
                self._count(f"{name}[{place}]" if _is_record(value) else f"{name}[]", item)

    def _walk(self, name: str, before: Any, after: Any) -> Iterator[tuple[str, str, tuple[Any, Any]]]:
        if isinstance(before, dict) and isinstance(after, dict):
            yield from self._table(name, before, after)
        elif isinstance(before, list) and isinstance(after, list):
            yield from self._list(name, before, after)
        elif isinstance(before, Media | np.ndarray) and type(after) is type(before):
            yield name, "numbers", (before, after)
        elif _is_number(before) and _is_number(after) and _are_amounts(name, np.array([before, after])):
            yield name, "numbers", (np.array([before], float), np.array([after], float))
        elif _is_plain(before) and _is_plain(after):
            yield name, "words", (before, after)
        else:
            yield name, "entries", (1, 1)

    def _table(self, name: str, before: dict[str, Any], after: dict[str, Any]) -> Iterator[Any]:
        """Keys that come and go, such as the names of the best classes, are part of the answer."""
        keys = [*before, *(key for key in after if key not in before)]
        usual = {key for key in keys if 2 * self._keys[name, key] > self._tables[name]}
        for key in keys:
            if key in before and key in after:
                yield from self._walk(_joined(name, key if key in usual else "*"), before[key], after[key])
            inner = _joined(name, key if key in usual else "*")
            yield inner, "entries", (int(key not in before or key not in after), 1)

    def _list(self, name: str, before: list[Any], after: list[Any]) -> Iterator[Any]:
        wanted, got = _as_array(before), _as_array(after)
        if wanted is not None and got is not None:
            is_large = wanted.shape[-1] > _LONGEST_ROW or len(wanted) > _MOST_MATCHED
            if not (_are_amounts(name, wanted) or _are_amounts(name, got)):
                if is_large:
                    yield name, "words", tuple(" ".join(map(str, side.ravel().tolist())) for side in (wanted, got))
                    return
            elif wanted.shape == got.shape and (wanted.ndim == 1 or is_large):
                yield name, "numbers", (wanted.astype(float), got.astype(float))
                return
        if _is_record(before) and len(before) == len(after):
            for place, pair in enumerate(zip(before, after, strict=True)):
                yield from self._walk(f"{name}[{place}]", *pair)
            return
        pairs, most = _matched(before, after), max(len(before), len(after))
        yield f"{name}[]", "entries", (most - len(pairs), most)
        for pair in pairs:
            yield from self._walk(f"{name}[]", *pair)


def _joined(name: str, key: str) -> str:
    return f"{name}.{key}" if name else key


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and not abs(value) >= 2**63


def _is_plain(value: object) -> bool:
    return value is None or isinstance(value, str | int | float)


def _is_record(values: list[Any]) -> bool:
    """Whether its places have meanings, as in [box, text, score]."""
    return len({float if _is_number(value) else type(value) for value in values if value is not None}) > 1


def _as_array(values: list[Any]) -> Any:
    with suppress(ValueError):  # ragged
        array = np.array(values)
        return array if array.dtype.kind in "fiu" and array.size else None
    return None


def _are_amounts(name: str, numbers: Any) -> bool:
    """Whole numbers name things, unless they are called by a measure, or are part of an entry such as a box."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name.rpartition(".")[2]).lower())
    if numbers.dtype.kind == "f":
        return True
    is_in_entry = "[]" in name.removesuffix("[]") or (name.endswith("[]") and len(numbers) > 2) or numbers.ndim > 1
    return not any(map(_IDENTIFIERS.fullmatch, words)) and (is_in_entry or any(map(_AMOUNTS.fullmatch, words)))


def _matched(before: list[Any], after: list[Any]) -> list[tuple[Any, Any]]:
    """The nearest first, since two entries with about the same score may change places."""
    if max(len(before), len(after)) > _MOST_MATCHED:
        return list(zip(before, after, strict=False))
    ours, theirs = ([_ListItem(entry) for entry in side] for side in (before, after))
    gaps = sorted(
        (moved + one.reworded(other), abs(first - second), first, second)
        for first, one in enumerate(ours)
        for second, other in enumerate(theirs)
        if not (moved := one.moved(other)) > _FARTHEST
    )
    pairs: dict[int, int] = {}
    for *_, first, second in gaps:
        if first not in pairs and second not in pairs.values():
            pairs[first] = second
    return [(before[first], after[second]) for first, second in sorted(pairs.items())]


class _ListItem:
    """An entry's numbers and its words."""

    def __init__(self, entry: Any) -> None:
        leaves = list(_leaves(entry))
        self._numbers = np.nan_to_num(np.array([leaf for leaf in leaves if _is_number(leaf)], float))
        self._text = " ".join(str(leaf) for leaf in leaves if _is_plain(leaf) and not _is_number(leaf))

    def moved(self, other: "_ListItem") -> float:
        """One or two numbers, such as a score, do not say which thing an entry is about. Nor do lists of them."""
        if len(self._numbers) != len(other._numbers):
            return _FARTHEST
        size = np.abs(self._numbers).sum() + np.abs(other._numbers).sum()
        share = float(2 * np.abs(self._numbers - other._numbers).sum() / size) if size else 0.0
        return share if len(self._numbers) > 2 else share * _FARTHEST / 2

    def reworded(self, other: "_ListItem") -> float:
        if self._text == other._text:
            return 0.0
        return _FARTHEST + 1 - difflib.SequenceMatcher(None, self._text, other._text).quick_ratio()


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, np.ndarray):
        yield from value.ravel()[:_MOST_MATCHED].tolist()
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    else:
        yield value
