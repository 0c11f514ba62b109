"""Sums of float32 numbers with no rounding, so that their order cannot matter.

A number's mantissa, shifted by the low four bits of its exponent, is added to the 64-bit limb that the high four
bits pick. That leaves room for 2**24 numbers at the very worst.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

LIMBS = 16
_LOWEST_BIT = -150


@dataclass(frozen=True, eq=False)
class ExactSums:
    """One sum for each channel."""

    limbs: NDArray[np.int64]
    """The limbs in use."""
    values: NDArray[np.int64]
    """A row for each of those, a column for each channel."""

    @classmethod
    def from_dense(cls, dense: NDArray[np.int64]) -> "ExactSums":
        limbs = np.flatnonzero(dense.any(1))
        return cls(limbs.astype(np.int64), dense[limbs])

    def __add__(self, other: "ExactSums") -> "ExactSums":
        dense = np.zeros((LIMBS, self.values.shape[1]), np.int64)
        dense[self.limbs] = self.values
        dense[other.limbs] += other.values
        return ExactSums.from_dense(dense)

    def total(self) -> NDArray[np.float64]:
        total: NDArray[np.float64] = np.ldexp(self.values, (16 * self.limbs + _LOWEST_BIT)[:, None]).sum(0)
        return total
