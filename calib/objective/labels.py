"""Top-1 and top-5 accuracy of both models."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from calib.data.dataset import Label
from calib.objective.decisions import Choice, place_of
from calib.objective.intervals import KEPT, POINTS, estimate
from calib.objective.results import POINTS_LOST, SKILL, Accuracy, Rate, TaskFigure
from calib.objective.units import Units, pooled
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
    label: int
    pick: int
    """The float model's."""


def as_class(label: Label | None) -> Label | None:
    """A row with a single 1 among zeros stands for that class."""
    is_one_hot = isinstance(label, tuple) and len(label) > 1 and sorted(label) == [0] * (len(label) - 1) + [1]
    return label.index(1) if is_one_hot and isinstance(label, tuple) else label


def place_label(
    label: Label, wanted: Mapping[str, Any], got: Mapping[str, Any], choices: Mapping[str, Choice | None]
) -> Placing | str:
    """The label's placing in the first of these outputs that picks one class, or why it has none."""
    if not isinstance(label, int):
        return "its label is not a class"
    for name, choice in choices.items():
        (before, layout), (after, quantized_layout) = as_array(wanted[name]), as_array(got[name])
        comparable = layout == quantized_layout
        if before.size == 1 and before.dtype.kind in "iub":
            is_wrong = not comparable or after.item() != label
            return Placing(name, 0, int(before.item() != label), int(is_wrong), label, int(before.item()))
        rows = choice.rows(before) if choice else None
        if choice and rows is not None and len(rows) == 1:
            if not 0 <= label < rows.size:
                return f"its label is not among the {rows.size} classes of {name}"
            quantized_rows = choice.rows(after) if comparable else None
            scores = np.full(rows.size, np.nan) if quantized_rows is None else quantized_rows[0]
            return Placing(
                name, rows.size, place_of(label, rows[0]), place_of(label, scores), label, int(rows.argmax())
            )
    return f"{next(iter(choices))} picks no single class" if len(choices) == 1 else "no output picks a single class"


def accuracy(placings: Sequence[Placing], units: Units, risk: float) -> tuple[Accuracy | None, dict[str, TaskFigure]]:
    """`risk` is the chance that an answer changes in a sample that was not drawn."""
    places, last = np.array([(one.in_float, one.in_quantized) for one in placings]), placings[-1]
    sizes, wrong, outside = (pooled(units, rows) for rows in (np.ones(len(places)), places > 0, places >= _TOP))
    before, after, *top5 = (
        Rate.of(estimate("", KEPT, misses, sizes, unseen=1, most=1), len(places)) for misses in (*wrong.T, *outside.T)
    )
    drop = estimate(POINTS_LOST, POINTS, wrong[:, 1] - wrong[:, 0], sizes, unseen=risk, most=1)
    figures = {POINTS_LOST: drop, SKILL: skill(wrong[:, 0], sizes * (1 - _chance(placings)))}
    assert before and after and drop.value is not None and drop.low is not None and drop.high is not None
    changed = int(np.sum((places[:, 0] > 0) != (places[:, 1] > 0)))
    five = top5 if last.classes > _TOP else [None, None]
    return Accuracy(last.output, before, after, five[0], five[1], drop.value, drop.low, drop.high, changed), figures


def skill(losses: ArrayLike, guesses: ArrayLike) -> TaskFigure:
    """From the float model's loss against the labels, and the loss of a guess that ignores the sample."""
    return estimate(SKILL, KEPT, losses, guesses, most=1)


def _chance(placings: Sequence[Placing]) -> float:
    """How often the float model would be right if the labels were shuffled, as in Cohen's kappa."""
    labels, picks = Counter(one.label for one in placings), Counter(one.pick for one in placings)
    if len(labels) == 1:
        return 1 / max(placings[-1].classes, 2)
    return sum(count * picks[label] for label, count in labels.items()) / len(placings) ** 2
