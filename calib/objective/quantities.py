"""Slices of an output that are in other units than the rest, as scores are beside boxes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from calib.objective.expected import Array
from calib.objective.output_info import LARGEST_FRACTION

LONGEST_AXIS = 8192
"""A longer axis counts positions or words, not quantities."""
# The peaks of slices in one unit are rarely this far from their nearest neighbours.
_GAP = 8.0
# Fewer values than this can all be small by chance, and fewer near their peak are a channel that seldom fires.
_LEAST_VALUES, _LEAST_READINGS = 16, 4
# Large slices that are often as quiet as the small ones are one quantity with them, as a mask and its margin are.
_MOST_BACKGROUND = 0.25
# A few minute slices are dead channels. This many are there for a reason.
_LEAST_SHARE_OF_SLICES = 0.1
ALIVE = 0.1
"""Small next to the output is not enough to call a slice dead: a score of 0.9 is minute next to a box at 640."""


@dataclass(frozen=True, eq=False)
class Quantity:
    rank: int
    axis: int
    members: NDArray[np.bool_]

    def part(self, array: Array) -> Array:
        """Empty for an array of another layout."""
        fits = array.ndim == self.rank and array.shape[self.axis] == len(self.members)
        return np.compress(self.members, array, self.axis) if fits else np.zeros(0)


def find_quantities(arrays: Sequence[Array]) -> list[Quantity]:
    """On each axis of fixed length, the groups of slices that lie under a wide gap in size."""
    rank, found = arrays[0].ndim, []
    sizes = [np.abs(array) for array in arrays]
    if max(size.max() for size in sizes) <= LARGEST_FRACTION:
        return []
    for axis, length in enumerate(arrays[0].shape):
        if not 1 < length <= LONGEST_AXIS or any(array.shape[axis] != length for array in arrays):
            continue
        peaks = np.max([size.max(tuple(set(range(rank)) - {axis})) for size in sizes], axis=0)
        ordered = np.sort(peaks[peaks > 0])
        levels = ordered[np.flatnonzero(ordered[1:] > _GAP * ordered[:-1])].tolist()
        for below, level in zip([0, *levels], levels, strict=False):
            members = (peaks > below) & (peaks <= level)
            matters = level > ALIVE or members.mean() >= _LEAST_SHARE_OF_SLICES
            values = np.concatenate([np.compress(members, size, axis).ravel() for size in sizes])
            is_shown = values.size >= _LEAST_VALUES and np.count_nonzero(values > level / _GAP) >= _LEAST_READINGS
            if matters and is_shown and _share_under(level, sizes, axis, peaks > level) <= _MOST_BACKGROUND:
                found.append(Quantity(rank, axis, members))
    return found


def _share_under(level: float, sizes: Sequence[Array], axis: int, slices: NDArray[np.bool_]) -> float:
    """How much of these slices is as quiet as the level. Lines of nothing but zeros are padding, and left out."""
    quiet = held = 0
    for size in sizes:
        lines = np.moveaxis(size, axis, -1).reshape(-1, len(slices))
        large = lines[lines.any(-1)][:, slices]
        quiet, held = quiet + int(np.count_nonzero(large <= level)), held + large.size
    return quiet / held
