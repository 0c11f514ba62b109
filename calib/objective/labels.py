"""Top-1 and top-5 accuracy of both models."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from calib.data.dataset import Label
from calib.objective.decisions import Choice, place_of
from calib.objective.intervals import RateTally, paired_interval
from calib.objective.results import Accuracy
from calib.runtime.values import as_array

_TOP = 5


@dataclass(frozen=True)
class Placing:
    """How many classes each model put ahead of a sample's label."""

    output: str
    classes: int
    """0 where the output is the chosen class itself."""
    in_float: int
    in_quantized: int


def as_class(label: Label | None) -> Label | None:
    """A row with a single 1 among zeros stands for that class."""
    is_one_hot = isinstance(label, tuple) and len(label) > 1 and sorted(label) == [0] * (len(label) - 1) + [1]
    return label.index(1) if is_one_hot and isinstance(label, tuple) else label


def place_label(
    label: Label, wanted: Mapping[str, Any], got: Mapping[str, Any], choices: Mapping[str, Choice | None]
) -> Placing | str:
    """The label's placing in the first of these outputs that picks one class, or why it has none."""
    if not isinstance(label, int):
        return f"its label, {label}, is not a class"
    for name, choice in choices.items():
        (before, layout), (after, quantized_layout) = as_array(wanted[name]), as_array(got[name])
        comparable = layout == quantized_layout
        if before.size == 1 and before.dtype.kind in "iub":
            return Placing(name, 0, int(before.item() != label), int(not comparable or after.item() != label))
        rows = choice.rows(before) if choice else None
        if choice and rows is not None and len(rows) == 1:
            if not 0 <= label < rows.size:
                return f"its label is {label}, but {name} has {rows.size} classes"
            quantized_rows = choice.rows(after) if comparable else None
            scores = np.full(rows.size, np.nan) if quantized_rows is None else quantized_rows[0]
            return Placing(name, rows.size, place_of(label, rows[0]), place_of(label, scores))
    return f"{next(iter(choices))} picks no single class" if len(choices) == 1 else "no output picks a single class"


class LabelTally:
    def __init__(self) -> None:
        self.problem: str | None = None
        self._last: Placing | None = None
        self._top1, self._top5 = (RateTally(), RateTally()), (RateTally(), RateTally())
        self._lost = self._gained = 0

    def add(self, sample: str, placing: Placing | str) -> None:
        if isinstance(placing, str):
            self.problem = self.problem or f"Accuracy was not measured, because of {sample}: {placing}."
            return
        self._last = placing
        for side, place in enumerate((placing.in_float, placing.in_quantized)):
            self._top1[side].add(place == 0, 1)
            self._top5[side].add(place < _TOP, 1)
        self._lost += placing.in_float == 0 < placing.in_quantized
        self._gained += placing.in_quantized == 0 < placing.in_float

    def result(self) -> Accuracy | None:
        before, after = (tally.rate() for tally in self._top1)
        if self.problem or self._last is None or before is None or after is None:
            return None
        top5 = [tally.rate() if self._last.classes > _TOP else None for tally in self._top5]
        low, high = paired_interval(self._lost, self._gained, before.count)
        drop = 100 * (self._lost - self._gained) / before.count
        return Accuracy(
            self._last.output, before, after, top5[0], top5[1], drop, 100 * low, 100 * high, self._lost + self._gained
        )
