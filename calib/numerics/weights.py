"""The number formats of weights. A weight is a matrix here, with a row for each output channel."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from calib.levels import LEVELS
from calib.numerics.formats import NumberFormat

Floats = NDArray[np.float32]

# A row of tiny weights still needs a scale that can be divided by.
_LEAST_SCALE = np.float32(1e-30)
_CHUNK_ELEMENTS = 1 << 20
# A block of a few dozen weights has no tail long enough to be worth cutting by more than a fifth.
_BLOCK_SHRINKS = (1.0, 0.95, 0.9, 0.85, 0.8)


@dataclass(frozen=True)
class GridSpec:
    """What a plan and a kernel ask of a weight's grid."""

    block_size: int | None = None
    per_tensor: bool = False
    pair_limit: int | None = None
    """The most that the integers in columns 2i and 2i + 1 may add up to."""
    limit: int = 127


ANY_KERNEL = GridSpec()


@dataclass(frozen=True, eq=False)
class Grid:
    """The values that each weight may take: `(code - zero_point) * scale`, for codes from `low` to `high`."""

    scales: Floats
    """A row for each row, and a column for each block of `block` weights."""
    zero_points: NDArray[np.int8]
    block: int
    low: int
    high: int

    def spread(self, table: NDArray[Any], columns: int) -> NDArray[Any]:
        """Scales or zero points, in a shape that broadcasts against the weights."""
        return table if table.shape[1] == 1 else np.repeat(table, self.block, axis=1)[:, :columns]

    def nearest(self, rows: Floats) -> NDArray[np.int8]:
        codes = np.empty_like(rows, np.int8)
        for part in chunks(rows):
            steps = rows[part] / self.spread(self.scales[part], rows.shape[1])
            np.rint(steps, out=steps)
            if self.low == 0:
                steps += self.spread(self.zero_points[part], rows.shape[1])
            codes[part] = np.clip(steps, self.low, self.high, out=steps)
        return codes

    def decode(self, codes: NDArray[np.int8], part: slice = slice(None)) -> Floats:
        steps = codes[part] - self.spread(self.zero_points[part], codes.shape[1])
        decoded: Floats = steps * self.spread(self.scales[part], codes.shape[1])
        return decoded


def chunks(rows: NDArray[Any]) -> Iterator[slice]:
    """Runs of rows that keep temporary arrays small."""
    step = max(1, _CHUNK_ELEMENTS // rows.shape[1])
    return (slice(start, start + step) for start in range(0, len(rows), step))


def int8_grid(rows: Floats, spec: GridSpec = ANY_KERNEL) -> Grid:
    """Symmetric. With a `pair_limit`, a row is narrowed only as far as its own largest pair requires."""
    per_tensor, pair_limit, limit = spec.per_tensor, spec.pair_limit, spec.limit
    peaks = np.maximum(rows.max(1), -rows.min(1)) / np.float32(limit)
    if pair_limit and rows.shape[1] > 1:
        for part in chunks(rows):
            sums = rows[part, 0:-1:2] + rows[part, 1::2]
            # Rounding can add one to a pair.
            peaks[part] = np.maximum(peaks[part], np.abs(sums, out=sums).max(1) / np.float32(pair_limit - 1))
    # A row of zeros takes a fine scale, since its bias is rounded to a multiple of it.
    peaks[peaks == 0] = peaks[peaks > 0].min() if peaks.any() else 2**-14
    scales = np.maximum(np.full_like(peaks, peaks.max()) if per_tensor else peaks, _LEAST_SCALE)[:, None]
    return Grid(scales, np.zeros(scales.shape, np.int8), rows.shape[1], -limit, limit)


def int4_grid(rows: Floats, spec: GridSpec) -> Grid:
    """For plans up to revision 2: asymmetric, with each block's range shrunk to where its squared error is least."""
    block = spec.block_size or rows.shape[1]
    shape = len(rows), -(-rows.shape[1] // block)
    scales, zero_points = np.empty(shape, np.float32), np.empty(shape, np.int8)
    for part in chunks(rows):
        blocks = np.pad(rows[part], [(0, 0), (0, -rows.shape[1] % block)]).reshape(-1, block).T.copy()
        low, high = np.minimum(blocks.min(0), 0), np.maximum(blocks.max(0), 0)
        full = np.maximum((high - low) / np.float32(15), _LEAST_SCALE)
        zero = np.clip(np.rint(-low / full), 0, 15)
        errors = []
        for shrink in _BLOCK_SHRINKS:
            steps = blocks / (full * np.float32(shrink))
            steps -= np.clip(np.rint(steps), -zero, 15 - zero)
            errors.append(np.einsum("ij,ij->j", steps, steps) * shrink**2)
        best = np.array(_BLOCK_SHRINKS, np.float32)[np.argmin(errors, axis=0)]
        scales[part], zero_points[part] = (full * best).reshape(-1, shape[1]), zero.reshape(-1, shape[1])
    return Grid(scales, zero_points, block, 0, 15)


@dataclass(frozen=True)
class WeightFormat(NumberFormat):
    grid: Callable[[Floats, GridSpec], Grid] | None
    """The grid that follows from the weights alone. None for a float type, which needs no scales."""
    default_block_size: int | None = None
    """Set where the kernel has a scale for each run of weights. It then takes no integer activations."""
    is_expanded: bool = False
    """Whether the runtime turns it into int8 when it loads the model."""

    @property
    def is_blocked(self) -> bool:
        return self.default_block_size is not None

    @property
    def opset(self) -> int:
        return INT8.opset if self.is_expanded else super().opset


INT8 = WeightFormat("int8", np.dtype(np.int8), 8, int8_grid)
# Blocks of 32 are what MatMulNBits and llama.cpp default to.
INT4 = WeightFormat("int4", np.dtype(ml_dtypes.uint4), 4, int4_grid, default_block_size=32)
FLOAT16 = WeightFormat("float16", np.dtype(np.float16), 16, None)
EXPANDED = [
    WeightFormat(name, INT8.dtype, len(levels).bit_length() - 1, int8_grid, is_expanded=True)
    for name, levels in LEVELS.items()
]
WEIGHT_FORMATS = {entry.name: entry for entry in (INT8, INT4, FLOAT16, *EXPANDED)}
