"""From a waveform to the input of a speech model, by its Hugging Face preprocessor_config.json."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from calib.data.options import PRESETS, DataOptions
from calib.data.preprocess.config_file import SOUND, config_file, read_settings
from calib.data.source import check_size
from calib.errors import InputError
from calib.stored import StoredFile

Floats = NDArray[np.float32]
_Count = Annotated[int, msgspec.Meta(ge=1, le=2**20)]
_BY_HAND = "Call the feature extractor itself in a --loader function."


@dataclass(frozen=True)
class Extractor:
    rate: int
    features: Callable[[Floats], Floats] = lambda wave: wave
    """Of a mono recording."""
    length: int | None = None
    """For a spectrogram, the audio samples that it covers. A recording is padded or cut to that."""
    hop: int = 1
    """The audio samples in one step of the features."""


@dataclass(frozen=True)
class _Config:
    """With the defaults of transformers."""

    feature_extractor_type: str = ""
    sampling_rate: _Count = 16000
    do_normalize: bool = True
    feature_size: Annotated[int, msgspec.Meta(ge=1, le=1024)] = 80
    n_fft: Annotated[int, msgspec.Meta(ge=2, le=2**14)] = 400
    hop_length: _Count = 160
    chunk_length: _Count = 30
    dither: float = 0
    padding_value: float = 0
    padding_side: str = "right"


def describes_audio(options: DataOptions) -> bool:
    path = _config_path(options)
    return path is not None and path.is_file() and "sampling_rate" in read_settings(path, SOUND)


def find_extractor(options: DataOptions) -> Extractor | None:
    """None if the options name no config."""
    path = _config_path(options)
    if path is None:
        return None
    stated = read_settings(path, SOUND)
    config = StoredFile(path, "a preprocessor_config.json", "Give the model's own file.").check(stated, _Config)
    if config.feature_extractor_type not in _EXTRACTORS:
        name = config.feature_extractor_type or "a file with no feature_extractor_type"
        raise InputError(path, f"for audio, calib follows {' and '.join(_EXTRACTORS)}, and not {name}", _BY_HAND)
    for step in ("dither", "padding_value", "padding_side"):
        if getattr(config, step) != getattr(_Config, step):
            raise InputError(path, f"calib does not follow this extractor's {step}", _BY_HAND)
    if options.sample_rate not in (None, config.sampling_rate):
        raise InputError("--sample-rate", f"{path} says {config.sampling_rate}", "Leave the flag out.")
    return _EXTRACTORS[config.feature_extractor_type](config, path)


def _config_path(options: DataOptions) -> Path | None:
    if options.preprocess is None or str(options.preprocess) in PRESETS:
        return None
    return config_file(Path(options.preprocess))


def _wav2vec2(config: _Config, path: Path) -> Extractor:
    def standardized(wave: Floats) -> Floats:
        return np.asarray((wave - wave.mean()) / np.sqrt(wave.var() + 1e-7), np.float32)

    return Extractor(config.sampling_rate, standardized) if config.do_normalize else Extractor(config.sampling_rate)


def _whisper(config: _Config, path: Path) -> Extractor:
    size, hop, length = config.n_fft, config.hop_length, config.chunk_length * config.sampling_rate
    check_size(path, 8 * max(length, length // hop * max(size, config.feature_size)))
    if length < max(size, hop):
        raise InputError(path, "its chunk_length is shorter than one frame", "Give the model's own file.")
    window, filters = np.hanning(size + 1)[:-1], _mel_filters(config)

    def log_mel(wave: Floats) -> Floats:
        padded = np.pad(np.pad(wave[:length], (0, max(0, length - len(wave)))), size // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, size)[::hop][:-1]
        heard = frames[: (len(wave) + size // 2) // hop + 2]  # the rest is silence, and most of a short recording
        spectrum = np.fft.rfft(heard * window)
        power = np.zeros((len(filters), len(frames)))
        power[:, : len(heard)] = filters @ (spectrum.real**2 + spectrum.imag**2).T
        bels = np.log10(np.maximum(power, 1e-10))
        # Whisper keeps the top 80 dB, and brings them to about -1 to 1.
        return np.asarray((np.maximum(bels, bels.max() - 8) + 4) / 4, np.float32)

    return Extractor(config.sampling_rate, log_mel, length, hop)


def _mel_filters(config: _Config) -> NDArray[np.float64]:
    """Triangles of equal area up to 8 kHz, on Slaney's scale: linear up to 1 kHz, which is 15 mels, and then not."""
    step = math.log(6.4) / 27
    mels = np.linspace(0, 15 + math.log(8) / step, config.feature_size + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(step * (mels - 15)))
    low, peak, high = edges[:-2, None], edges[1:-1, None], edges[2:, None]
    hertz = np.linspace(0, config.sampling_rate // 2, config.n_fft // 2 + 1)
    heights = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak))
    return np.asarray(np.maximum(heights, 0) * 2 / (high - low))


_EXTRACTORS = {"WhisperFeatureExtractor": _whisper, "Wav2Vec2FeatureExtractor": _wav2vec2}
