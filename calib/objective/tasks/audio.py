"""A waveform. Ears hear its spectrum, and hardly its phase."""

from collections.abc import Sequence

import numpy as np

from calib.objective.clues import Clues
from calib.objective.expected import Array, Expected, Outputs, energy, error_in, plain, real
from calib.objective.intervals import decibels
from calib.objective.results import TaskFigure
from calib.objective.slices import DROWNED_DB
from calib.objective.tasks.task import Readings, Standard, Task, mean_figure
from calib.objective.tasks.tensor import CORRECTION, CORRECTION_STANDARD
from calib.objective.variation import Level, Shortcut

DISTANCE, SPECTRUM, WORST = "Spectral distance", "SQNR, spectrum", "Worst recording"
# About 25 ms at the rates of speech.
_FRAME = 512
_LEAST_LENGTH = 2 * _FRAME
# As with the ear's own bands, these widen with frequency.
_BAND_EDGES = np.unique(np.geomspace(1, _FRAME // 2, 32).astype(int)) - 1
# What is this far under a recording's loudest band is masked by it.
_QUIETEST_DB = 60.0


class Audio(Task):
    name = "audio"
    by_value = False
    # Half of any added noise goes into the phase, so this is 21 dB in the waveform.
    aim_db = 24.0
    standards = (
        # A change of 1 dB in a band's level can just be heard.
        Standard("spectral distance", DISTANCE, limit=2.0, healthy=1.0),
        Standard("spectrum", SPECTRUM, limit=10.0, healthy=13.0, broken=DROWNED_DB),
        Standard("worst samples", WORST, limit=DROWNED_DB, healthy=6.0),
        CORRECTION_STANDARD,
    )

    def __init__(self, clues: Clues, reason: str) -> None:
        super().__init__(clues, reason)
        self._shortcut = Shortcut.find(clues, Level.of(clues.arrays))

    @staticmethod
    def recognize(clues: Clues) -> str | None:
        lengths = [max(array.shape) for array in clues.arrays]
        if max(lengths) < _LEAST_LENGTH or clues.arrays[0].size > 2 * lengths[0]:
            return None
        if clues.is_named("audio|wav|speech"):
            return "its name says so"
        is_sound = -1 <= clues.bounds[0] < 0 < clues.bounds[1] <= 1 and (len(clues.shape) > 2 or len(set(lengths)) > 1)
        return "it is one long row from -1 to 1" if is_sound else None

    def signals(self, expected: Expected) -> Sequence[float]:
        sound = expected.numbers(self.output)
        return [energy(_spectra(sound)), energy(self._shortcut.correction(expected, sound)) if self._shortcut else 0.0]

    def errors(self, expected: Expected, got: Outputs) -> Sequence[float]:
        error = energy(error_in(expected.outputs[self.output], got[self.output]))
        if not np.isfinite(error):
            return [np.nan, np.nan]
        wanted, actual = self._both(expected, got)
        return [energy(wanted - actual), error if self._shortcut else 0.0]

    def note(self, expected: Expected, got: Outputs) -> tuple[float, int]:
        """The sum of the differences in level over all bands of all frames, and their number."""
        wanted, actual = (np.add.reduceat(side**2, _BAND_EDGES, axis=1) for side in self._both(expected, got))
        if wanted.shape != actual.shape:
            return np.nan, wanted.size
        floor = max(float(wanted.max(initial=0)), 1e-20) * 10 ** (-_QUIETEST_DB / 10)
        return float(np.abs(10 * np.log10((wanted + floor) / (actual + floor))).sum()), wanted.size

    def figures(self, readings: Readings) -> list[TaskFigure]:
        distance = mean_figure(DISTANCE, readings.notes, " dB")
        # A silent recording is held against a typical one.
        signals = np.maximum(readings.signals[:, 0], np.median(readings.signals[:, 0]))
        worst = TaskFigure(WORST, min(map(decibels, signals, readings.errors[:, 0])), " dB")
        return [
            distance,
            readings.sqnr(SPECTRUM, 0),
            worst,
            *([readings.sqnr(CORRECTION, 1)] if self._shortcut else []),
        ]

    def _both(self, expected: Expected, got: Outputs) -> tuple[Array, Array]:
        return _spectra(expected.numbers(self.output)), _spectra(plain(real(got[self.output])))


def _spectra(sound: Array) -> Array:
    """The magnitudes of half-overlapping frames along the longest axis, without the constant level."""
    channels = np.moveaxis(sound, int(np.argmax(sound.shape)), -1)
    padded = np.pad(channels, [*[(0, 0)] * (sound.ndim - 1), (_FRAME // 2, _FRAME // 2)])
    frames = np.lib.stride_tricks.sliding_window_view(padded, _FRAME, axis=-1)[..., :: _FRAME // 2, :]
    return np.abs(np.fft.rfft(frames.reshape(-1, _FRAME) * np.hanning(_FRAME).astype(np.float32)))[:, 1:]
