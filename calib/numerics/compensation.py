"""Error-compensated rounding, after GPTQ (Frantar et al., 2022).

Columns are rounded in turn, and each one's error is made up for by the columns after it, as far as their inputs
correlate with its own. Only correlations within bands of neighbouring columns are used: that keeps the cost linear
in a layer's size, lets all bands advance together, and needs few samples.
"""

import numpy as np
from numpy.typing import NDArray

from calib.numerics.weights import Floats, Grid

# 32 channels of a 3x3 filter. A wider band needs more samples than a few dozen inputs give.
_WIDEST_BAND = 288
# GPTQ damps by 1%, from far more rows than calib samples.
_DAMPING = 0.03
# These two set only how the work is cut up.
_LAZY_COLUMNS = 32
_ROWS_AT_ONCE = 2048


def band_width(columns: int, unit: int) -> int:
    """The width that covers `columns` with the least padding. It is even, and a multiple of `unit` if that fits."""
    unit = unit if unit <= _WIDEST_BAND and unit % 2 == 0 else 2
    units = -(-columns // unit)
    bands = -(-units // (_WIDEST_BAND // unit))
    return -(-units // bands) * unit


def into_bands(matrix: NDArray[np.generic], width: int, fill: float = 0) -> Floats:
    """[row, column] to [band, column in the band, row]."""
    banded = np.full((-(-matrix.shape[1] // width) * width, len(matrix)), fill, np.float32)
    banded[: matrix.shape[1]] = matrix.T
    return banded.reshape(-1, width, len(matrix))


def banded_hessian(inputs: Floats, width: int) -> Floats:
    """For each band, the sum over the rows of `inputs` of the products of its columns."""
    hessian = np.zeros((-(-inputs.shape[1] // width), width, width), np.float32)
    for band, start in enumerate(range(0, inputs.shape[1], width)):
        columns = inputs[:, start : start + width]
        hessian[band, : columns.shape[1], : columns.shape[1]] = columns.T @ columns
    return hessian


def round_compensated(rows: Floats, grid: Grid, hessian: Floats) -> NDArray[np.int8]:
    feedback = _feedback(hessian)
    codes = np.empty(rows.shape, np.int8)
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        codes[part] = _round_rows(rows[part], grid, part, feedback)
    return codes


def _feedback(hessian: Floats) -> Floats:
    """[band, i, j]: the share of column j's rounding error that the later column i takes on."""
    damped = hessian.astype(np.float64)
    diagonal = np.einsum("bii->bi", damped)
    # Each column is damped by its own energy too, or one loud input would switch off the compensation of the rest.
    diagonal += _DAMPING * (diagonal + np.median(diagonal[diagonal > 0]) if diagonal.any() else 1)
    # Factored from the last column back, as in QuIP's LDLQ, it gives GPTQ's updates with no inverse.
    upper = np.linalg.cholesky(damped[:, ::-1, ::-1])[:, ::-1, ::-1]
    feedback: Floats = (
        (upper / np.einsum("bii->bi", upper)[:, None, :]).transpose(0, 2, 1).astype(np.float32, order="C")
    )
    return feedback


def _round_rows(rows: Floats, grid: Grid, part: slice, feedback: Floats) -> NDArray[np.int8]:
    width, columns = feedback.shape[1], rows.shape[1]
    weights = into_bands(rows, width)
    scales, zeros = (
        np.broadcast_to(table[part].T.astype(np.float32), weights.shape)
        if table.shape[1] == 1
        else into_bands(grid.spread(table[part], columns), width, fill=1)
        for table in (grid.scales, grid.zero_points)
    )
    codes, errors = np.empty_like(weights), np.empty_like(weights)
    for start in range(0, width, _LAZY_COLUMNS):
        stop = min(start + _LAZY_COLUMNS, width)
        adjusted = weights[:, start:stop] + feedback[:, start:stop, :start] @ errors[:, :start]
        for column in range(start, stop):
            wanted = (
                adjusted[:, column - start] + (feedback[:, column, None, start:column] @ errors[:, start:column])[:, 0]
            )
            code = np.clip(np.rint(wanted / scales[:, column]) + zeros[:, column], grid.low, grid.high)
            if grid.pair_limit and column % 2:
                code = np.clip(code, -grid.pair_limit - codes[:, column - 1], grid.pair_limit - codes[:, column - 1])
            codes[:, column] = code
            errors[:, column] = weights[:, column] - (code - zeros[:, column]) * scales[:, column]
    return codes.reshape(-1, len(rows))[:columns].T.astype(np.int8)
