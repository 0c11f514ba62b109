"""Judging a choice among scores without labels: by how far the winner's lead moves, and what changed answers cost."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calib.objective.check import Limit, count_limit
from calib.objective.decisions import MASKED, Choice
from calib.objective.expected import Array
from calib.objective.intervals import AMPLITUDE, POINTS, estimate
from calib.objective.results import DEFAULT_DROP, ESTIMATED_DROP, TaskFigure

SHIFT, RARE_SHIFT = "Margin shift", "Rare classes' shift"
# An answer changes when its margin moves by its own size. At the root of 2%, that can have happened to at most 2% of
# the answers that are at least as sure as the average one.
MOST_SHIFT = round(10 * DEFAULT_DROP**0.5, 1)
DROP_LIMIT = count_limit("estimated drop", ESTIMATED_DROP, DEFAULT_DROP)
MARGIN_LIMITS = Limit("margin shift", SHIFT, MOST_SHIFT), Limit("rare classes", RARE_SHIFT, MOST_SHIFT), DROP_LIMIT
_TALLIES = 5


@dataclass(frozen=True)
class Margins:
    choice: Choice
    typical: float
    """The float model's mean margin."""
    background: int | None
    """A class that wins most decisions, as "no entity" does in a tagger. The others are what the model is for."""

    @classmethod
    def of(cls, choice: Choice, samples: Sequence[Array], *, has_background: bool = False) -> "Margins":
        """`samples` are the float model's rows for a few of them."""
        margins = np.concatenate([choice.margins(rows, rows)[0] for rows in samples])
        wins = np.bincount(np.concatenate([rows.argmax(1) for rows in samples]), minlength=1)
        background = int(wins.argmax()) if has_background and 2 * wins.max() > wins.sum() else None
        # A lead over nothing but masks is no margin.
        plain = margins[margins < -MASKED / 2]
        return cls(choice, float(plain.mean()) if plain.any() else 1.0, background)

    def tallies(self, rows: Array | None, quantized_rows: Array | None) -> list[float]:
        if rows is None or quantized_rows is None or rows.shape != quantized_rows.shape:
            return [np.nan] * _TALLIES
        margins, shifts = self.choice.margins(rows, quantized_rows)
        # An answer can change only once, however much further its margin moves.
        squares = np.minimum(np.square(shifts / np.maximum(margins, self.typical)), 1)
        is_rare = rows.argmax(1) != self.background
        regret = self.choice.regrets(rows, quantized_rows.argmax(1)).sum()
        return [squares.sum(), len(rows), squares[is_rare].sum(), is_rare.sum(), regret]

    def figures(self, tallies: Array) -> list[TaskFigure]:
        squares, decisions, rare_squares, rare, regrets = tallies.T[:_TALLIES]
        figures = [estimate(SHIFT, AMPLITUDE, squares, decisions, most=1)]
        figures += [] if self.background is None else [estimate(RARE_SHIFT, AMPLITUDE, rare_squares, rare, most=1)]
        return [*figures, estimate(ESTIMATED_DROP, POINTS, regrets, rare, most=1)]
