"""Choosing a format for each weight, so that the model fits a size with the least loss."""

import heapq
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from calib.numerics.rounding import Format

Key = TypeVar("Key")
Choice = TypeVar("Choice")

# Squared errors against that of 4 bits in blocks of 32, as measured on held-back text. With a scale for a whole row,
# the tokens' own rounding is included.
_ERRORS = {(4, 256): 1.6, (4, 128): 1.42, (4, 64): 1.22, (4, 32): 1.0, (4, 16): 0.755, (8, None): 0.035}
_BLOCKED_8_BIT_ERROR = 0.005
# The same for expanded codes in blocks of 32, by their bits, on Gaussian weights.
_EXPANDED_ERRORS = {2: 15.0, 3: 3.7, 4: 0.9, 5: 0.23, 6: 0.07, 7: 0.04}


@dataclass(frozen=True)
class Rung(Generic[Choice]):
    choice: Choice
    bytes: float
    loss: float


def relative_error(form: Format) -> float:
    """A guess for when `Basis.error` cannot measure it."""
    if form.expanded:
        return _EXPANDED_ERRORS[form.bits]
    return _ERRORS.get((form.bits, form.block), _BLOCKED_8_BIT_ERROR)


def fit(
    ladders: Mapping[Key, Sequence[Rung[Choice]]], most_bytes: float, size_of: Callable[[dict[Key, Choice]], int]
) -> dict[Key, Choice]:
    """`size_of` gives the true size of a choice. If even the smallest is too large, that is the result."""
    ladders = {key: sorted(ladder, key=lambda rung: (rung.bytes, rung.loss)) for key, ladder in ladders.items()}
    smallest = {key: ladder[0].choice for key, ladder in ladders.items()}
    spare = float(most_bytes - size_of(smallest))
    while spare > 0:
        places, left = _climb(list(ladders.values()), spare)
        choices = {key: ladder[place].choice for (key, ladder), place in zip(ladders.items(), places, strict=True)}
        if (excess := size_of(choices) - most_bytes) <= 0:
            return choices
        spare -= left + excess  # the nodes of the formats differ in size too
    return smallest


def _climb(ladders: Sequence[Sequence[Rung[Choice]]], spare: float) -> tuple[list[int], float]:
    """Take the step that removes the most loss for each byte, again and again. Also gives the bytes that are left."""
    places = [0] * len(ladders)
    steps: list[tuple[float, int, int, int]] = []

    def offer(index: int) -> None:
        low = ladders[index][places[index]]
        for place, high in enumerate(ladders[index][places[index] + 1 :], places[index] + 1):
            cost, gain = high.bytes - low.bytes, low.loss - high.loss
            if gain > 0 or (gain == 0 and cost > 0):
                heapq.heappush(steps, (-gain / cost if cost > 0 else -math.inf, index, place, places[index]))

    for index in range(len(ladders)):
        offer(index)
    while steps:
        _, index, place, origin = heapq.heappop(steps)
        cost = ladders[index][place].bytes - ladders[index][origin].bytes
        if origin == places[index] and cost <= spare:
            places[index], spare = place, spare - cost
            offer(index)
    return places, spare
