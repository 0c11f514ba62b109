"""A picture: upscaled, denoised, restyled or generated."""

from collections.abc import Sequence

import numpy as np

from calib.objective.expected import Array, Expected, Outputs, energy, error_in
from calib.objective.intervals import DECIBELS, estimate
from calib.objective.output_info import OutputInfo
from calib.objective.results import TaskFigure
from calib.objective.tasks.task import Readings
from calib.objective.tasks.tensor import Tensor

# A smaller map is a grid of features.
LEAST_SIDE = 16
# White noise has a share of 2. Neighbouring pixels of a photograph differ by far less than its pixels do overall.
_MOST_ROUGHNESS = 1.0
# The widths of the usual ranges: 0 to 1, -1 to 1, and 0 to 255. A net may overshoot its range by half.
_PEAKS, _OVERSHOOT = (1.0, 2.0, 255.0), 1.5


class Pictures(Tensor):
    name = "image"

    def __init__(self, info: OutputInfo, reason: str) -> None:
        super().__init__(info, reason)
        width = info.bounds[1] - min(info.bounds[0], 0)
        self._peak = next((peak for peak in _PEAKS if peak / _OVERSHOOT <= width <= peak * _OVERSHOOT), width)

    @staticmethod
    def fits(info: OutputInfo) -> bool:
        return info.kind in "fiu" and len(info.shape) >= 2

    @staticmethod
    def recognize(info: OutputInfo) -> str | None:
        shape = info.shape
        if len(shape) != 4 or not {shape[1], shape[3]} & {1, 3} or sorted(shape[1:])[1] < LEAST_SIDE:
            return None
        is_smooth = _roughness(info.arrays) < _MOST_ROUGHNESS
        return "it has the shape and the smoothness of a picture" if is_smooth and info.kind != "i" else None

    def tallies(self, expected: Expected, got: Outputs) -> Sequence[float]:
        error = error_in(expected.outputs[self.output], got[self.output])
        return [energy(error), self._peak**2 * error.size]

    def figures(self, readings: Readings) -> list[TaskFigure]:
        return [estimate("PSNR from float", DECIBELS, *readings.tallies.T), *super().figures(readings)]


def _roughness(pictures: Sequence[Array]) -> float:
    """Along the third axis, which is a side whether the channels come first or last."""
    steps = sum(energy(np.diff(picture, axis=2)) for picture in pictures)
    return steps / max(sum(energy(picture - picture.mean()) for picture in pictures), 1e-30)
