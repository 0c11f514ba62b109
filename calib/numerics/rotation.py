"""A change of basis for what a matrix multiplies, which spreads loud channels over their neighbours.

The channels are scaled, then mixed in groups by a Hadamard matrix. The weights get the inverse, so the product is the
same, while both its factors look like Gaussian noise and round well. It asks nothing of the graph around the product.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.numerics.compensation import into_bands
from calib.numerics.weights import Floats

WIDEST_GROUP = 64
"""Mixing costs this many multiplications a channel, against hundreds or thousands in the product itself."""
# Compensated weights round best when their columns are equally large, and tokens when their channels are. These
# powers of the two sizes came within 0.2 dB of the best for either, on held-back text.
_COLUMN_POWER, _CHANNEL_POWER = 0.75, 0.25


@dataclass(frozen=True, eq=False)
class Rotation:
    gains: Floats
    """What each channel is multiplied by before it is mixed."""

    @property
    def mixer(self) -> Floats:
        """It is symmetric, and its own inverse."""
        return _hadamard(group_size(len(self.gains)))

    def of_weights(self, rows: Floats) -> Floats:
        return self._mixed(rows / self.gains)

    def of_inputs(self, rows: Floats) -> Floats:
        return self._mixed(rows * self.gains)

    def of_hessian(self, hessian: Floats) -> Floats:
        """Whole, or in bands of whole groups."""
        gains = into_bands(self.gains, hessian.shape[-1])
        bands = hessian * gains[:, :, None] * gains[:, None, :]
        return self._mixed(self._mixed(bands).swapaxes(1, 2)).reshape(hessian.shape)

    def undone(self, rows: Floats) -> Floats:
        """The inverse of `of_weights`."""
        return self._mixed(rows) * self.gains

    def _mixed(self, rows: NDArray[Any]) -> Floats:
        mixed: Floats = rows.reshape(-1, len(self.mixer)) @ self.mixer
        return mixed.reshape(rows.shape)


def group_size(channels: int) -> int:
    return math.gcd(channels, WIDEST_GROUP)


def choose_rotation(weights: Iterable[Floats], energies: Floats) -> Rotation:
    """For matrices that multiply one tensor, whose channels have these mean squares."""
    columns = sum(np.einsum("ij,ij->j", rows, rows) for rows in weights)
    gains = _relative(columns) ** (_COLUMN_POWER / 2) / _relative(energies) ** (_CHANNEL_POWER / 2)
    # Random signs keep an offset that all channels share from gathering in one.
    signs = np.random.default_rng(0).choice([-1, 1], len(gains))
    return Rotation((gains * signs).astype(np.float16).astype(np.float32))


def _relative(energies: Any) -> NDArray[np.float64]:
    """Against the median. A channel that was silent in calibration may not be so later, so none counts as tiny."""
    typical = np.median(energies[energies > 0]) if energies.any() else 1
    return np.clip(np.asarray(energies, np.float64) / typical, 1e-2, 1e6)


@cache
def _hadamard(size: int) -> Floats:
    if size == 1:
        return np.ones((1, 1), np.float32)
    return np.kron(np.array([[1, 1], [1, -1]]) / math.sqrt(2), _hadamard(size // 2)).astype(np.float32)
