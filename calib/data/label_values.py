"""What counts as a label for a model: a class index, one real number, or a row of them."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calib.data.dataset import Label
from calib.data.signature import TensorSpec


def real_number(value: object) -> float | None:
    try:
        number = float(str(value).replace("_", " "))  # to Python, 1_2 would be twelve
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def class_index(value: object) -> int | None:
    """The whole number that the value spells, as 3, 3.0 and 3e+00 all do."""
    number = real_number(value)
    return int(number) if number is not None and number.is_integer() else None


@dataclass(frozen=True)
class LabelSpace:
    classes: int | None
    """None where the model does not say how many there are."""
    widths: frozenset[int]
    """How many values a sample has, in each float output that says so."""
    takes_text: bool = False
    """Whether no output could be class scores, so that words are what the model should say, not a class's name."""

    @classmethod
    def of(cls, scores: Sequence[TensorSpec]) -> "LabelSpace":
        sizes = [_width(spec) for spec in scores]
        widths = frozenset(size for size in sizes if size)
        return cls(max(2, *widths) if sizes and all(sizes) else None, widths, not scores)

    def number(self, value: object) -> Label:
        """The label that a value spells, which may be out of range. None for a name."""
        if isinstance(value, str):
            words: Sequence[object] = re.split(r"[\s,;]+", value.strip().strip("[]").strip())
        else:
            words = np.ravel(np.array(value, object)).tolist()
        numbers = [
            number
            for word in words
            if (number := real_number(int(word) if isinstance(word, bool) else word)) is not None
        ]
        if len(numbers) < len(words) or not numbers:
            return None
        if len(numbers) > 1:
            return tuple(numbers) if len(numbers) in self.widths else None
        index = class_index(numbers[0])
        return numbers[0] if 1 in self.widths and not self.holds(index) else index

    def holds(self, label: Label) -> bool:
        return 0 <= label < (self.classes or label + 1) if isinstance(label, int) else label is not None

    def __str__(self) -> str:
        if 1 in self.widths:
            return "a number"
        return f"a class index from 0 to {self.classes - 1}" if self.classes else "a class index"


def _width(spec: TensorSpec) -> int | None:
    if spec.shape is not None and len(spec.shape) < 2:
        return 1 if spec.fixed(0) in (None, 1) else None  # [K] may be K classes, or a batch of K
    return spec.fixed(1)
