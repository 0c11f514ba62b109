"""A waveform. Ears hear its spectrum, and hardly its phase."""

from collections.abc import Sequence

import numpy as np

from calib.objective.check import Limit
from calib.objective.expected import Array, Expected, Outputs, energy, error_in, plain, real
from calib.objective.intervals import DECIBELS, SHARE, Scale, decibels, estimate, exact
from calib.objective.output_info import OutputInfo
from calib.objective.results import TaskFigure
from calib.objective.slices import LOST_DB
from calib.objective.tasks.task import Readings, Task
from calib.objective.tasks.tensor import CORRECTION, CORRECTION_LIMIT
from calib.objective.variation import Level, Shortcut
from calib.prepare.durations import DURATIONS_OUTPUT

DISTANCE, SPECTRUM, WORST, DURATION = "Spectral distance", "SQNR, spectrum", "Worst recording", "Change in length"
# About 25 ms at the rates of speech.
_FRAME = 512
_LEAST_LENGTH = 2 * _FRAME
# As with the ear's own bands, these widen with frequency.
_BAND_EDGES = np.unique(np.geomspace(1, _FRAME // 2, 32).astype(int)) - 1
# What is this far under a recording's loudest band is masked by it.
_QUIETEST_DB = 60.0
# Synthesized speech has no right waveform, and a drift in pitch that nobody hears already costs its spectrum 20 dB.
# So there the search aims for a quarter of the error that the gate allows, and for levels within half of its limit.
_SYNTHESIS_AIM_DB, _AIMED_DISTANCE_DB = 16.0, 1.0


class Audio(Task):
    name = "audio"
    # Half of any added noise goes into the phase, so this is 21 dB in the waveform.
    aim_db = 24.0
    limits = (
        # A change of 1 dB in a band's level can just be heard.
        Limit("spectral distance", DISTANCE, 2.0),
        Limit("spectrum", SPECTRUM, 10.0),
        Limit("worst samples", WORST, LOST_DB),
        # A change in tempo is noticed from about here.
        Limit("length", DURATION, 5.0),
        CORRECTION_LIMIT,
    )

    def __init__(self, info: OutputInfo, reason: str) -> None:
        super().__init__(info, reason)
        self._shortcut = Shortcut.find(info, Level.of(info.arrays))
        self._is_synthesized = DURATIONS_OUTPUT in info.expected[0].outputs
        if self._is_synthesized:
            self.aim_db = _SYNTHESIS_AIM_DB

    @staticmethod
    def recognize(info: OutputInfo) -> str | None:
        lengths = [max(array.shape) for array in info.arrays]
        if max(lengths) < _LEAST_LENGTH or info.arrays[0].size > 2 * lengths[0]:
            return None
        if info.is_named("audio|wav|speech"):
            return "its name says so"
        is_sound = -1 <= info.bounds[0] < 0 < info.bounds[1] <= 1 and (len(info.shape) > 2 or len(set(lengths)) > 1)
        return "it is one long row from -1 to 1" if is_sound else None

    @property
    def by_value(self) -> Sequence[str]:
        return ()

    def signals(self, expected: Expected) -> Sequence[float]:
        sound = expected.numbers(self.output)
        correction = energy(self._shortcut.correction(expected, sound)) if self._shortcut else 0.0
        levels = self._is_synthesized * _AIMED_DISTANCE_DB**2 * 10 ** (_SYNTHESIS_AIM_DB / 10)
        return [energy(_spectra(sound)), correction, levels]

    def errors(self, expected: Expected, got: Outputs) -> Sequence[float]:
        error = energy(error_in(*(side[self.output] for side in self.aligned(expected.outputs, got))))
        if not np.isfinite(error):
            return [np.nan] * 3
        wanted, actual = self._both(expected, got)
        distance = _distances(wanted, actual).mean() if self._is_synthesized else 0.0
        return [energy(wanted - actual), error if self._shortcut else 0.0, distance**2]

    def tallies(self, expected: Expected, got: Outputs) -> Sequence[float]:
        """The differences in level over all bands of all frames, and their number. Then the same for the length."""
        before, after = expected.numbers(self.output), real(got[self.output])
        if _time_axis(before, after) is None:
            return [np.nan] * 4
        distances = _distances(*self._both(expected, got))
        is_heard = bool(before.any())
        length = after.size
        if np.size(got.get(DURATIONS_OUTPUT, ())):  # it was made with the float model's durations, not its own
            length *= got[DURATIONS_OUTPUT][1].sum() / max(expected.outputs[DURATIONS_OUTPUT][1].sum(), 1)
        return [distances.sum(), distances.size * is_heard, abs(length - before.size), before.size]

    def figures(self, readings: Readings) -> list[TaskFigure]:
        distances, bands, changes, lengths = readings.tallies.T
        # A silent recording is held against a typical one.
        signals = np.maximum(readings.signals[:, 0], np.median(readings.signals[:, 0]))
        worst = min(map(decibels, signals, readings.errors[:, 0]))
        return [
            estimate(DISTANCE, Scale(" dB", "higher", float), distances, bands),
            readings.of_view(SPECTRUM, 0),
            exact(WORST, DECIBELS, worst, len(signals)),
            *([readings.of_view(CORRECTION, 1)] if self._shortcut else []),
            estimate(DURATION, SHARE, changes, lengths),
        ]

    def aligned(self, wanted: Outputs, got: Outputs) -> tuple[Outputs, Outputs]:
        """Another length is no fault in a sound. The shorter one is filled with silence."""
        sounds = real(wanted[self.output]), real(got[self.output])
        axis = _time_axis(*sounds)
        if axis is None or sounds[0].shape == sounds[1].shape:
            return wanted, got
        longest = max(sound.shape[axis] for sound in sounds)
        before, after = (
            np.pad(sound, [(0, (longest - size) * (index == axis)) for index, size in enumerate(sound.shape)])
            for sound in sounds
        )
        return {**wanted, self.output: before}, {**got, self.output: after}

    def _both(self, expected: Expected, got: Outputs) -> tuple[Array, Array]:
        """The float sound's frames, and for each the frame of the other that says the same."""
        before, after = expected.numbers(self.output), plain(real(got[self.output]))
        axis = int(np.argmax(before.shape))
        wanted, actual = _spectra(before, axis), _spectra(after, axis)
        if before.shape == after.shape:
            return wanted, actual
        return wanted, actual[_warp(*(_levels(side, wanted).reshape(len(side), -1) for side in (wanted, actual)))]


def _time_axis(wanted: Array, got: Array) -> int | None:
    """None if the shapes differ in more than their length."""
    axis = int(np.argmax(wanted.shape))
    others = [shape[:axis] + shape[axis + 1 :] for shape in (wanted.shape, got.shape)]
    return axis if wanted.ndim == got.ndim and others[0] == others[1] else None


def _distances(wanted: Array, got: Array) -> Array:
    """In decibels, for each band of each frame."""
    return np.asarray(np.abs(_levels(wanted, wanted) - _levels(got, wanted)))


def _levels(spectra: Array, reference: Array) -> Array:
    """Each band's level in decibels, down to what the reference's loudest band masks."""
    bands, loudest = (np.add.reduceat(side**2, _BAND_EDGES, axis=-1) for side in (spectra, reference))
    return np.asarray(10 * np.log10(bands + max(float(loudest.max(initial=0)), 1e-20) * 10 ** (-_QUIETEST_DB / 10)))


def _warp(wanted: Array, got: Array) -> Array:
    """Dynamic time warping: for each frame, a frame of the other sound that is at most two past the one before."""
    totals, steps = np.where(np.arange(len(got)) == 0, 0, np.inf), np.zeros((len(wanted), len(got)), np.int8)
    for index, frame in enumerate(wanted[1:], 1):
        earlier = np.lib.stride_tricks.sliding_window_view(np.r_[np.inf, np.inf, totals], 3)[:, ::-1]
        steps[index] = earlier.argmin(1)
        totals = earlier.min(1) + np.abs(got - frame).sum(1)
    path = [int(np.flatnonzero(np.isfinite(totals))[-1])]
    for row in steps[:0:-1]:
        path.append(path[-1] - int(row[path[-1]]))
    return np.array(path[::-1])


def _spectra(sound: Array, axis: int | None = None) -> Array:
    """[frame, channel, frequency]: the magnitudes of half-overlapping frames, without the constant level."""
    channels = np.moveaxis(sound, int(np.argmax(sound.shape)) if axis is None else axis, -1)
    padded = np.pad(channels, [*[(0, 0)] * (sound.ndim - 1), (_FRAME // 2, _FRAME // 2)])
    frames = np.lib.stride_tricks.sliding_window_view(padded, _FRAME, axis=-1)[..., :: _FRAME // 2, :]
    by_time = frames.reshape(-1, *frames.shape[-2:]).swapaxes(0, 1)
    return np.abs(np.fft.rfft(by_time * np.hanning(_FRAME).astype(np.float32)))[..., 1:]
