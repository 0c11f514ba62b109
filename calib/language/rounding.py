"""Rounding a whole matrix with error compensation, after GPTQ (Frantar et al., 2022).

Columns are rounded in turn, and all later ones make up for each one's error, as far as their inputs correlate with its
own. A block's scale is chosen when its turn comes: the block is rounded with many, and the one that does best is kept.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.numerics.compiling import compiled
from calib.numerics.weights import Floats, int8_grid
from calib.targets.cpu import PAIR_LIMIT

# A block's scale takes one byte: a sign, and one of 128 sizes. Neighbours are 3.5% apart.
_SIZES, _SIZES_PER_OCTAVE = 128, 20
# The sizes on trial, around the one at which the block's largest weight just fits. More gain under 0.01 dB.
_TRIED = {4: (-4, 4), 8: (0, 1)}
_LANES = 64
_LAZY_COLUMNS = 32
_ROWS_AT_ONCE = 2048
# GPTQ's usual damping. A channel's own energy adds to it, so that the loudest are damped too.
_DAMPING, _OWN_SHARE = 0.01, 0.2


@dataclass(frozen=True)
class Format:
    bits: int
    block: int | None
    """How many weights share a scale. None is a whole row, for a product that is all in integers."""

    def __str__(self) -> str:
        return f"{self.bits} bits in blocks of {self.block}" if self.block else f"{self.bits} bits"

    def bytes(self, rows: int, columns: int) -> int:
        scales = rows * (columns // self.block) + 8 * _SIZES if self.block else 4 * rows
        return rows * columns * self.bits // 8 + scales


@dataclass(frozen=True, eq=False)
class Rounded:
    """Each weight is its code times its scale."""

    format: Format
    codes: NDArray[np.int8]
    scales: Floats
    """One for each row. With blocks, the 256 that `picks` choose from."""
    picks: NDArray[np.uint8]
    """[row, block], and empty without blocks."""

    @classmethod
    def blank(cls, form: Format, rows: int, columns: int) -> "Rounded":
        scales, blocks = (2 * _SIZES, columns // form.block) if form.block else (rows, 0)
        return cls(
            form, np.zeros((rows, columns), np.int8), np.ones(scales, np.float32), np.zeros((rows, blocks), np.uint8)
        )

    def decoded(self) -> Floats:
        scales = self.scales[self.picks] if self.format.block else self.scales[:, None]
        blocks = self.codes.reshape(*scales.shape, -1) * scales[:, :, None]
        return blocks.reshape(self.codes.shape)


@dataclass(frozen=True, eq=False)
class Compensation:
    order: NDArray[np.intp]
    """The columns in the order in which they are rounded. Blocks, and pairs within them, stay together."""
    feedback: Floats
    """[i, j], in that order: the share of column j's error that the later column i takes on."""
    costs: Floats
    """What a squared error in each column costs, after the later ones have made up for it."""


def damped(moments: Floats, tokens: int) -> Floats:
    """Moments that trust the text less, the fewer tokens it has for their size."""
    energies, hessian = np.diagonal(moments), moments.copy()
    typical = np.median(energies[energies > 0]) if energies.any() else 1
    np.einsum("ii->i", hessian)[:] += (_DAMPING + len(moments) / tokens) * (typical + _OWN_SHARE * energies)
    return hessian


def compensation(hessian: Floats, block: int) -> Compensation:
    """The loudest columns go first, while there are the most others to make up for them."""
    pairs = np.diagonal(hessian).reshape(-1, block // 2, 2).sum(2)
    blocks = np.argsort(-pairs.sum(1), kind="stable")
    order = blocks[:, None] * block + 2 * np.argsort(-pairs[blocks], kind="stable")
    order = (order[:, :, None] + np.arange(2)).ravel()
    # Factored from the last column back, as in QuIP's LDLQ, it gives GPTQ's updates with no inverse.
    upper = np.linalg.cholesky(hessian[np.ix_(order[::-1], order[::-1])])[::-1, ::-1]
    roots = np.diagonal(upper)
    return Compensation(order, np.ascontiguousarray((upper / roots).T), (roots / roots.max()) ** 2)


def round_matrix(
    rows: Floats, form: Format, plan: Compensation | None, turned: Callable[[Floats], Floats] = np.asarray
) -> Rounded:
    """The rows as `turned` makes them, a few at a time. Without a `plan`, each weight is rounded by itself."""
    parts = [rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE)]
    table = _scale_table(max(np.abs(turned(part)).max() for part in parts), form.bits) if form.block else None
    codes, scales, picks = zip(*(_round_rows(turned(part), form, plan, table) for part in parts), strict=True)
    return Rounded(
        form, np.concatenate(codes), np.concatenate(scales) if table is None else table, np.concatenate(picks)
    )


def _round_rows(
    rows: Floats, form: Format, plan: Compensation | None, table: Floats | None
) -> tuple[NDArray[np.int8], Floats, NDArray[np.uint8]]:
    count, columns = rows.shape
    width, half = form.block or math.gcd(columns, _LAZY_COLUMNS), 2 ** (form.bits - 1)
    order = np.arange(columns) if plan is None else plan.order
    weights = np.ascontiguousarray(rows.T[order])
    scales = int8_grid(rows, pair_limit=PAIR_LIMIT).scales.ravel() if table is None else table
    codes, errors = np.empty((columns, count), np.int8), np.empty_like(weights)
    picks = np.zeros((columns // width if form.block else 0, count), np.uint8)
    for start in range(0, columns, width):
        part = slice(start, start + width)
        if plan is None:
            adjusted, feedback, costs = weights[part], np.zeros((width, width), np.float32), np.ones(width, np.float32)
        else:
            adjusted = weights[part] + plan.feedback[part, :start] @ errors[:start]
            feedback, costs = plan.feedback[part, part].copy(), plan.costs[part]
        chosen = scales
        if form.block:
            own = picks[order[start] // width]
            _pick_scales(weights[part], adjusted, feedback, costs, scales, half, *_TRIED[form.bits], own)
            chosen = scales[own]
        _round_block(weights[part], adjusted, feedback, chosen, half, not form.block, codes[part], errors[part])
    return np.ascontiguousarray(codes[np.argsort(order)].T), scales, np.ascontiguousarray(picks.T)


def _scale_table(peak: float, bits: int) -> Floats:
    """Rising sizes, then the same with a minus sign. The largest has room for what compensation adds."""
    largest = 1.25 * max(float(peak), 1e-20) / 2 ** (bits - 1)
    sizes = largest * np.exp2(np.arange(1 - _SIZES, 1) / _SIZES_PER_OCTAVE)
    return np.concatenate([sizes, -sizes]).astype(np.float32)


@compiled(error_model="numpy")
def _round_block(
    weights: Floats,
    adjusted: Floats,
    feedback: Floats,
    scales: Floats,
    half: int,
    paired: bool,
    codes: Any,
    errors: Floats,
) -> None:
    """Arrays are [column, row]. `adjusted` is the weights, with their share of the errors of earlier blocks."""
    wanted = np.empty(len(scales), np.float32)
    for column in range(len(weights)):
        wanted[:] = adjusted[column]
        for earlier in range(column):
            for row in range(len(wanted)):
                wanted[row] += feedback[column, earlier] * errors[earlier, row]
        for row in range(len(wanted)):
            low, high = -half, half - 1
            if paired and column % 2:
                low, high = (
                    max(low, -PAIR_LIMIT - codes[column - 1, row]),
                    min(high, PAIR_LIMIT - codes[column - 1, row]),
                )
            code = min(max(np.rint(wanted[row] / scales[row]), np.float32(low)), np.float32(high))
            codes[column, row] = code
            errors[column, row] = weights[column, row] - code * scales[row]


@compiled(error_model="numpy", fastmath={"contract", "nnan", "nsz"})
def _pick_scales(
    weights: Floats,
    adjusted: Floats,
    feedback: Floats,
    costs: Floats,
    table: Floats,
    half: int,
    least: int,
    most: int,
    picks: Any,
) -> None:
    """Round some rows side by side with each scale on trial, so that the loops over them are vectorized."""
    width, count = weights.shape
    low, high = np.float32(-half), np.float32(half - 1)
    begun, wanted = np.zeros((width, _LANES), np.float32), np.zeros((width, _LANES), np.float32)
    own = np.zeros((width, _LANES), np.float32)
    scale, inverse, error = np.ones(_LANES, np.float32), np.ones(_LANES, np.float32), np.zeros(_LANES, np.float32)
    loss, best, fitting = np.zeros(_LANES, np.float32), np.zeros(_LANES, np.float32), np.zeros(_LANES, np.int64)
    for first in range(0, count, _LANES):
        lanes = min(_LANES, count - first)
        begun[:, :lanes], own[:, :lanes] = adjusted[:, first : first + lanes], weights[:, first : first + lanes]
        for lane in range(lanes):
            fitting[lane] = np.searchsorted(table[:_SIZES], np.abs(begun[:, lane]).max() / half)
        best[:] = np.inf
        for sign in (0, _SIZES):
            for shift in range(least, most + 1):
                for lane in range(lanes):
                    scale[lane] = table[sign + min(max(fitting[lane] + shift, 0), _SIZES - 1)]
                    inverse[lane], loss[lane] = 1 / scale[lane], 0
                for column in range(width):
                    for lane in range(_LANES):
                        wanted[column, lane] = begun[column, lane]
                for column in range(width):
                    for lane in range(_LANES):
                        value = min(max(np.rint(wanted[column, lane] * inverse[lane]), low), high) * scale[lane]
                        missed = wanted[column, lane] - value
                        loss[lane] += costs[column] * missed * missed
                        error[lane] = own[column, lane] - value
                    for later in range(column + 1, width):
                        share = feedback[later, column]
                        for lane in range(_LANES):
                            wanted[later, lane] += share * error[lane]
                for lane in range(lanes):
                    if loss[lane] < best[lane]:
                        best[lane] = loss[lane]
                        picks[first + lane] = sign + min(max(fitting[lane] + shift, 0), _SIZES - 1)
