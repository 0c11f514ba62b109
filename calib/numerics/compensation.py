"""How later columns make up for an earlier one's rounding error, after GPTQ (Frantar et al., 2022).

A Hessian is the sum of the products of a layer's input channels. It is whole, [column, column], or kept only within
bands of neighbouring columns, [band, column, column], which costs less and needs fewer samples.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from calib.numerics.weights import Floats

USUAL_BLOCK = 32
"""The columns that are rounded between two updates of the rest, unless the format has blocks of its own."""
# GPTQ's usual damping. A channel's own energy adds to it, so that the loudest are damped too.
_DAMPING, _OWN_SHARE = 0.01, 0.2


class Band(NamedTuple):
    order: NDArray[np.intp]
    """Its columns, in the order in which they are rounded. Blocks, and pairs within them, stay together."""
    feedback: Floats
    """[i, j], in that order: the share of column j's error that the later column i takes on."""
    costs: Floats
    """What a squared error in each column costs, after the later ones have made up for it."""


Compensation = list[Band]


def band_width(columns: int, widest: int, unit: int = USUAL_BLOCK) -> int:
    """The width that covers `columns` with the least padding: all of them, or a multiple of `unit`."""
    if columns <= widest:
        return columns
    units = -(-columns // unit)
    bands = -(-units // max(widest // unit, 1))
    return -(-units // bands) * unit


def into_bands(per_column: Floats, width: int) -> Floats:
    """[column] to [band, column in the band], padded with ones."""
    return np.pad(per_column, (0, -len(per_column) % width), constant_values=1).reshape(-1, width)


def banded_hessian(inputs: Floats, width: int) -> Floats:
    """For each band, the sum over the rows of `inputs` of the products of its columns."""
    hessian = np.zeros((-(-inputs.shape[1] // width), width, width), np.float32)
    for band, start in enumerate(range(0, inputs.shape[1], width)):
        columns = inputs[:, start : start + width]
        hessian[band, : columns.shape[1], : columns.shape[1]] = columns.T @ columns
    return hessian


def damped(hessian: Floats, rows: int) -> Floats:
    """The fewer the rows that it was summed over, the more of each correlation is chance, and the less it counts."""
    result = hessian.copy()
    energies = np.einsum("...ii->...i", result)
    typical = np.median(energies[energies > 0]) if energies.any() else 1
    energies += (_DAMPING + hessian.shape[-1] / rows) * (typical + _OWN_SHARE * energies)
    return result


def compensation(hessian: Floats, block: int) -> Compensation:
    """From a damped Hessian. Bands must be a whole number of blocks wide."""
    bands = hessian.reshape(-1, *hessian.shape[-2:])
    if len(bands) > 1 and bands.shape[1] % block:
        raise ValueError(f"bands of {bands.shape[1]} columns do not hold whole blocks of {block}")
    return [_band(band, block, index * len(band)) for index, band in enumerate(bands)]


def no_compensation(columns: int, block: int) -> Compensation:
    """Each weight is rounded by itself."""
    alone = np.zeros((block, block), np.float32), np.ones(block, np.float32)
    return [Band(np.arange(start, start + block), *alone) for start in range(0, columns, block)]


def _band(hessian: Floats, block: int, first: int) -> Band:
    """The loudest columns go first, while there are the most others to make up for them."""
    if padding := -len(hessian) % block:
        hessian = np.pad(hessian, (0, padding))
        diagonal = np.einsum("ii->i", hessian)
        diagonal[-padding:] = _DAMPING * diagonal[:-padding].min()
    pairs = np.diagonal(hessian).reshape(-1, block // 2, 2).sum(2)
    blocks = np.argsort(-pairs.sum(1), kind="stable")
    order = blocks[:, None] * block + 2 * np.argsort(-pairs[blocks], kind="stable")
    order = (order[:, :, None] + np.arange(2)).ravel()
    # Factored from the last column back, as in QuIP's LDLQ, it gives GPTQ's updates with no inverse.
    upper = np.linalg.cholesky(hessian[np.ix_(order[::-1], order[::-1])])[::-1, ::-1]
    roots = np.diagonal(upper)
    return Band(first + order, np.ascontiguousarray((upper / roots).T), (roots / roots.max()) ** 2)
