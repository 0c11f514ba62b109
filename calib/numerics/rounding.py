"""Rounding a matrix, which has a row for each output channel, to any format.

Columns are rounded in turn, and later ones make up for each one's error. A block's scale is chosen when its turn comes:
the block is rounded with many, and the one that does best is kept.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from calib.levels import LEVELS, Levels, tapered
from calib.numerics.compensation import USUAL_BLOCK, Compensation, no_compensation
from calib.numerics.palettes import NO_PALETTES, Palettes, palettes
from calib.numerics.weights import ANY_KERNEL, Floats, GridSpec, WeightFormat, int8_grid

Bytes = NDArray[np.uint8]

# A block's scale takes one byte: a sign, and one of 128 sizes. Neighbours are 3.5% apart.
_SIZES, _SIZES_PER_OCTAVE = 128, 20
# The sizes on trial, around the one at which the block's largest weight just fits. More gain under 0.01 dB.
_SHIFTS = {4: range(-4, 5), 8: range(2)}
# The multipliers on trial, by bits, against the block's largest weight. Fewer bits gain more by clipping it.
_MULTIPLES = {
    bits: np.linspace(least, most, 8, dtype=np.float32)[:, None]
    for bits, least, most in [
        (2, 0.6, 1),
        (3, 0.75, 1.1),
        (4, 0.88, 1.15),
        (5, 0.95, 1.15),
        (6, 0.98, 1.14),
        (7, 1, 1.14),
    ]
}
_ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class Format:
    bits: int
    block: int | None
    """How many weights share a pick. None is plain int8, with only a scale for each row."""
    expanded: bool = False
    """Whether the runtime turns it into plain int8 when it loads the model."""
    own_levels: Levels | None = None
    """Of an expanded format, if they are not the usual ones for its bits."""

    @classmethod
    def of(cls, stored: WeightFormat, block: int | None = None) -> "Format":
        if stored.is_expanded:
            levels = LEVELS[stored.name]
            return cls(stored.bits, USUAL_BLOCK, True, None if levels == tapered(stored.bits) else levels)
        return cls(stored.bits, (block or stored.default_block_size) if stored.is_blocked else None)

    def __str__(self) -> str:
        if self.expanded:
            return f"{self.bits} bits expanded at load"
        return f"{self.bits} bits in blocks of {self.block}" if self.block else f"{self.bits} bits"

    @property
    def levels(self) -> Levels:
        return self.own_levels or tapered(self.bits)

    @property
    def scales_blocks(self) -> bool:
        """Whether its kernel has a float scale for each block."""
        return self.block is not None and not self.expanded

    def blocks(self, columns: int) -> int:
        return -(-columns // self.block) if self.block else 0

    def bytes(self, rows: int, columns: int) -> int:
        codes = self.blocks(columns) * (self.block * self.bits // 8 + 1) if self.block else columns
        return rows * codes + 4 * (2 * _SIZES if self.scales_blocks else rows)


@dataclass(frozen=True, eq=False)
class Rounded:
    """Each weight is its integer times its scale."""

    format: Format
    codes: NDArray[np.int8]
    scales: Floats
    """One for each row. Where blocks have scales, the 256 that `picks` choose from."""
    picks: Bytes
    """[row, block]: each block's scale or multiplier. It is empty without blocks."""

    @classmethod
    def blank(cls, form: Format, rows: int, columns: int) -> "Rounded":
        scales = np.ones(2 * _SIZES if form.scales_blocks else rows, np.float32)
        return cls(form, np.zeros((rows, columns), np.int8), scales, np.zeros((rows, form.blocks(columns)), np.uint8))

    def integers(self) -> NDArray[np.int8]:
        if not self.format.expanded:
            return self.codes
        integers: NDArray[np.int8] = palettes(self.format.levels).integers[self._picks_by_column(), self.codes]
        return integers

    def decoded(self) -> Floats:
        scales = self.scales[self._picks_by_column()] if self.format.scales_blocks else self.scales[:, None]
        decoded: Floats = self.integers() * scales
        return decoded

    def _picks_by_column(self) -> Bytes:
        return np.repeat(self.picks, self.format.block or 1, axis=1)[:, : self.codes.shape[1]]


def round_matrix(
    rows: Floats,
    form: Format,
    plan: Compensation | None,
    turned: Callable[[Floats], Floats] = np.asarray,
    spec: GridSpec = ANY_KERNEL,
) -> Rounded:
    """The rows as `turned` makes them, a few at a time. `spec` is for the formats that end as plain int8."""
    step = len(rows) if spec.per_tensor else _ROWS_AT_ONCE
    parts = [rows[start : start + step] for start in range(0, len(rows), step)]
    plan = plan or no_compensation(rows.shape[1], form.block or USUAL_BLOCK)
    if form.scales_blocks:
        grid = _BlockScales(form, max(np.abs(turned(part)).max() for part in parts))
        codes, picks = zip(*(_round_rows(turned(part), grid, plan) for part in parts), strict=True)
        return Rounded(form, np.concatenate(codes), grid.scales, np.concatenate(picks))
    results = []
    for part in map(turned, parts):
        row_grid = (_Multipliers if form.expanded else _RowScales)(form, part, spec)
        results.append((row_grid.scales, *_round_rows(part, row_grid, plan)))
    scales, codes, picks = zip(*results, strict=True)
    return Rounded(form, np.concatenate(codes), np.concatenate(scales), np.concatenate(picks))


class _Grid:
    """The values that some rows' weights may take."""

    format: Format
    scales: Floats
    low: int
    high: int
    pair_limit: int = 0
    palettes: Palettes = NO_PALETTES

    def tried(self, peaks: Floats) -> Bytes:
        """[trial, row]: the picks that are worth trying for blocks with these largest weights."""
        raise NotImplementedError

    def scales_for(self, picks: Bytes) -> Floats:
        return np.broadcast_to(self.scales, picks.shape).copy()


class _RowScales(_Grid):
    def __init__(self, form: Format, rows: Floats, spec: GridSpec) -> None:
        self.format, self.low, self.high, self.pair_limit = form, -spec.limit, spec.limit, spec.pair_limit or 0
        self.scales = int8_grid(rows, spec).scales.ravel()


class _Multipliers(_RowScales):
    def __init__(self, form: Format, rows: Floats, spec: GridSpec) -> None:
        super().__init__(form, rows, spec)
        # Half a code's step of room, or the largest weights would have to round down by a whole one.
        self.scales *= np.float32(1 + 2.0 ** (1 - form.bits))
        self.palettes = palettes(form.levels)

    def tried(self, peaks: Floats) -> Bytes:
        sizes = np.minimum(np.ceil(_MULTIPLES[self.format.bits] * (peaks / self.scales)), self.high).astype(np.int8)
        return np.concatenate([sizes, -sizes]).view(np.uint8)


class _BlockScales(_Grid):
    def __init__(self, form: Format, peak: float) -> None:
        self.format, self.low, self.high = form, -(2 ** (form.bits - 1)), 2 ** (form.bits - 1) - 1
        # Rising sizes, then the same with a minus sign. The largest has room for what compensation adds.
        largest = 1.25 * max(float(peak), 1e-20) / -self.low
        sizes = largest * np.exp2(np.arange(1 - _SIZES, 1) / _SIZES_PER_OCTAVE)
        self.scales = np.concatenate([sizes, -sizes]).astype(np.float32)

    def tried(self, peaks: Floats) -> Bytes:
        fitting = np.searchsorted(self.scales[:_SIZES], peaks / -self.low)
        sizes = np.clip(np.add.outer(_SHIFTS[self.format.bits], fitting), 0, _SIZES - 1)
        return np.concatenate([sizes, sizes + _SIZES]).astype(np.uint8)

    def scales_for(self, picks: Bytes) -> Floats:
        return self.scales[picks]


def _round_rows(rows: Floats, grid: _Grid, plan: Compensation) -> tuple[NDArray[np.int8], Bytes]:
    from calib.numerics.rounding_loops import pick_best, round_block  # Numba is slow to import

    (count, columns), width = rows.shape, grid.format.block or USUAL_BLOCK
    padded = sum(len(band.order) for band in plan)
    by_column = np.zeros((padded, count), np.float32)
    by_column[:columns] = rows.T
    codes, picks = np.empty((padded, count), np.int8), np.zeros((padded // width, count), np.uint8)
    bounds, (integers, nearest_codes, nearest) = (grid.low, grid.high), grid.palettes
    for band in plan:
        weights = by_column[band.order]
        own_codes, errors = np.empty(weights.shape, np.int8), np.empty_like(weights)
        for start in range(0, len(weights), width):
            part, own = slice(start, start + width), picks[band.order[start] // width]
            adjusted = weights[part] + band.feedback[part, :start] @ errors[:start] if start else weights[part]
            block = weights[part], adjusted, band.feedback[part, part].copy()
            if grid.format.block:
                tried = grid.tried(np.abs(adjusted).max(0))
                pick_best(*block, band.costs[part], tried, grid.scales_for(tried), *bounds, nearest, own)
            limits = grid.scales_for(own), *bounds, grid.pair_limit
            round_block(*block, *limits, own, integers, nearest_codes, own_codes[part], errors[part])
        codes[band.order] = own_codes
    return np.ascontiguousarray(codes[:columns].T), np.ascontiguousarray(picks[: grid.format.blocks(columns)].T)
