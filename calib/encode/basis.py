"""Rounding the matrices that multiply one tensor, which may be rotated first."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from calib.numerics.compensation import USUAL_BLOCK, Compensation, compensation
from calib.numerics.rotation import Rotation, choose_rotation
from calib.numerics.rounding import Format, Rounded, round_matrix
from calib.numerics.weights import ANY_KERNEL, Floats, GridSpec

# Enough to tell a matrix's error within a few per cent.
_TRIAL_ROWS = 64
# Rotating every source adds a tenth to a decoding step. So one is rotated only if this much of its error is left.
_WORTH_ROTATING = 0.7
# The largest square among a block's Gaussian values, less one, against their mean.
_PEAK_OVER_MEAN = 4


@dataclass
class Basis:
    hessian: Floats | None
    """Damped, and whole or in bands. Without one, each weight is rounded by itself."""
    rotation: Rotation | None = None
    _plans: dict[int, Compensation] = field(default_factory=dict)

    def rotated(self, matrices: Sequence[Floats]) -> "Basis":
        channels = matrices[0].shape[1]
        if self.hessian is None:
            return Basis(None, choose_rotation(matrices, np.ones(channels, np.float32)))
        rotation = choose_rotation(matrices, np.einsum("...ii->...i", self.hessian).ravel()[:channels])
        return Basis(rotation.of_hessian(self.hessian), rotation)

    def turned(self, rows: Floats) -> Floats:
        return self.rotation.of_weights(rows) if self.rotation else rows

    def round(self, rows: Floats, form: Format, spec: GridSpec = ANY_KERNEL) -> Rounded:
        width = form.block or USUAL_BLOCK
        if self.hessian is not None and width not in self._plans:
            self._plans[width] = compensation(self.hessian, width)
        return round_matrix(rows, form, self._plans.get(width), self.turned, spec)

    def error(self, rows: Floats, form: Format, spec: GridSpec = ANY_KERNEL) -> float:
        """The squared error that a format adds to the product, estimated from a few of the rows."""
        some = _some(rows)
        missed = (self.turned(some) - self.round(some, form, spec).decoded()).astype(np.float64)
        if self.hessian is None:
            return float(np.vdot(missed, missed)) * len(rows) / len(some)
        bands = self.hessian.reshape(-1, *self.hessian.shape[-2:])
        missed = np.pad(missed, [(0, 0), (0, -rows.shape[1] % bands.shape[1])])
        parts = missed.reshape(len(some), len(bands), -1).swapaxes(0, 1)
        return float(np.vdot(parts.astype(np.float32) @ bands, parts)) * len(rows) / len(some)


def is_worth_rotating(plain: Basis, matrices: Sequence[Floats]) -> bool:
    """Whether they round so much better in blocks, once rotated, that it pays for the added nodes."""
    bases = plain.rotated(matrices), plain
    rotated, unrotated = (sum(_blocked_error(basis, rows) for rows in matrices) for basis in bases)
    return rotated < _WORTH_ROTATING * unrotated


def _blocked_error(basis: Basis, rows: Floats) -> float:
    """With 4-bit weights, and the 8-bit blocks that their kernel makes of its input."""
    assert basis.hessian is not None
    energies = np.einsum("...ii->...i", basis.hessian).ravel()
    blocks = np.pad(energies, (0, -len(energies) % USUAL_BLOCK)).reshape(-1, USUAL_BLOCK)
    noise = np.repeat(blocks.max(1) + _PEAK_OVER_MEAN * blocks.mean(1), USUAL_BLOCK)[: len(energies)] / (12 * 127**2)
    squares = np.square(basis.turned(_some(rows)), dtype=np.float64).mean(0) * len(rows)
    return basis.error(rows, Format(4, USUAL_BLOCK)) + float(squares @ noise)


def _some(rows: Floats) -> Floats:
    return rows[:: -(-len(rows) // _TRIAL_ROWS)]
