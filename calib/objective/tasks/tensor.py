"""Any real output, judged by its error against what varies in it."""

from collections.abc import Sequence

from calib.objective.check import Limit
from calib.objective.expected import Array, Expected, Outputs, energy, error_in
from calib.objective.output_info import OutputInfo
from calib.objective.quantities import find_quantities
from calib.objective.results import TaskFigure
from calib.objective.tasks.task import Readings, Task
from calib.objective.variation import Level, Loudness, Shortcut

VARIATION, CORRECTION = "SQNR, variation", "SQNR, correction"
# An error with 2% of the variation's energy costs two points of explained variance.
VARIATION_LIMIT = Limit("variation", VARIATION, 17.0)
# A correction is about as large as the error that it leaves, so noise with a tenth of its energy costs 0.4 dB of PSNR.
CORRECTION_LIMIT = Limit("correction", CORRECTION, 10.0)
# The mean of a shorter row is a fair part of its content.
_LEAST_ROW = 16


class Tensor(Task):
    name = "tensor"
    limits: tuple[Limit, ...] = VARIATION_LIMIT, CORRECTION_LIMIT

    def __init__(self, info: OutputInfo, reason: str) -> None:
        super().__init__(info, reason)
        self.level = Level.of(info.arrays)
        self.shortcut = Shortcut.find(info, self.level) if info.shape else None
        self.quantities = find_quantities(info.arrays) if info.shape else ()
        self._loudness = Loudness.of([self.level.removed(array) for array in info.arrays])

    @staticmethod
    def fits(info: OutputInfo) -> bool:
        return info.kind in "fiu"

    @staticmethod
    def recognize(info: OutputInfo) -> str | None:
        return "nothing points to a particular use"

    def signals(self, expected: Expected) -> Sequence[float]:
        output = expected.numbers(self.output)
        correction = energy(self.shortcut.correction(expected, output)) if self.shortcut else 0.0
        return self._weighed(expected, [correction, *self._views(self.level.removed(output))])

    def errors(self, expected: Expected, got: Outputs) -> Sequence[float]:
        views = self._views(error_in(expected.outputs[self.output], got[self.output]))
        return self._weighed(expected, [views[0] if self.shortcut else 0.0, *views])

    def figures(self, readings: Readings) -> list[TaskFigure]:
        return [*([readings.of_view(CORRECTION, 0)] if self.shortcut else []), readings.of_view(VARIATION, 1)]

    def _weighed(self, expected: Expected, energies: list[float]) -> list[float]:
        weight = self._loudness.weight(self.level.removed(expected.numbers(self.output)))
        return [weight * one for one in energies]

    def _views(self, array: Array) -> list[float]:
        """As it is; without each row's own level, which can hide its shape; and each small quantity apart."""
        has_rows = array.ndim > 1 and array.shape[-1] >= _LEAST_ROW and array.size
        shapes = energy(array - array.mean(-1, keepdims=True)) if has_rows else 0.0
        return [energy(array), shapes, *(energy(quantity.part(array)) for quantity in self.quantities)]


class Values(Task):
    """The output as it is: what `--min-sqnr` and `--min-cosine` measure."""

    name = "values"

    def __init__(self, output: str) -> None:
        self.output = output

    def signals(self, expected: Expected) -> Sequence[float]:
        return [energy(expected.numbers(self.output))]

    def errors(self, expected: Expected, got: Outputs) -> Sequence[float]:
        return [energy(error_in(expected.outputs[self.output], got[self.output]))]
