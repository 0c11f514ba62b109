"""Samples from whatever recordings libsndfile reads."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.data.preprocess.config_file import config_in
from calib.data.preprocess.sound import Extractor, Floats, describes_audio, find_extractor
from calib.data.readers.reader import Listing, Reader
from calib.data.signature import ATTENTION_MASK, TensorSpec
from calib.data.source import PARTIAL, Pieces, ReadRequest, SampleSource, check_size, decoding, shared_cache
from calib.errors import InputError, import_extra

# libsndfile reads what is left of a cut WAV file, and only notes the difference in its log.
_CUT_SHORT = re.compile(r"^data *: (\d+) \(should be (\d+)\)", re.MULTILINE)
# A mix of N unrelated channels keeps 1/N of their mean power. With less than this share of that, they cancel.
_LEAST_MIXED_POWER = 0.1
_UNKNOWN_LENGTH = 0x7FFF0000  # programs that write to a pipe put about this much, or more, in the header


def read_audio(listing: Listing, request: ReadRequest) -> SampleSource:
    options, mask = request.options, request.find_input(ATTENTION_MASK)
    spec = request.only_input(listing.folder, "audio", besides=mask)
    extractor = _extractor(listing.folder, request)
    time_axis, channels = (-1, 1) if extractor.length else _layout(spec)
    window = options.window or (None if extractor.length else spec.fixed(time_axis))
    if window is None and (options.state or options.hop):
        fix = "Pass --window with the number of audio samples in one step."
        raise InputError(listing.folder, f"{spec} does not say how long a step is", fix)
    paths = [listing.folder / file for file in listing.files]

    def waveform(file: int) -> Floats:
        return _decode(paths[file], extractor.rate, channels, request)

    def inputs(wave: Floats, silence: tuple[int, int], *, is_partial: bool) -> dict[str, Any]:
        """From [time, channels], and the padding before and after it."""
        found: dict[str, Any] = {spec.name: _tensor(wave, silence, extractor, spec)}
        if mask:
            heard = np.arange(found[spec.name].shape[time_axis]) * extractor.hop - silence[0]
            found[mask.name] = ((heard >= 0) & (heard < len(wave))).astype(mask.dtype)[None]
        if extractor.length and silence[0] + len(wave) > extractor.length:
            request.warn(
                f"The model hears {extractor.length / extractor.rate:g} seconds, so longer recordings were cut."
            )
            is_partial = True
        return found | ({PARTIAL: True} if is_partial else {})

    if window is None:
        return SampleSource(
            listing.folder, listing.files, lambda file: inputs(waveform(file), (0, 0), is_partial=False)
        )

    check_size("--window", 4 * window * channels)
    hop, counts = options.hop or window, [0] * len(paths)
    for file, path in enumerate(paths):
        with request.skipping():
            counts[file] = math.ceil(_length(path, extractor.rate) / hop)
    pieces = Pieces.indexed(listing.files, counts)
    kept_waveform = shared_cache(4)(waveform)

    def read(index: int) -> dict[str, Any]:
        # What a piece shares with the one before is its context, so the first piece starts with silence.
        file, step = pieces.locate(index)
        start, wave = step * hop - max(0, window - hop), kept_waveform(file)
        part, before = wave[max(0, start) : start + window], max(0, -start)
        return inputs(part, (before, window - before - len(part)), is_partial=len(part) < len(wave))

    return SampleSource(listing.folder, pieces, read)


def _extractor(subject: object, request: ReadRequest) -> Extractor:
    options = request.options
    if options.preprocess is None and options.sample_rate is None:
        options = replace(options, preprocess=request.found(config_in, "recordings"))
    if extractor := find_extractor(options):
        return extractor
    if request.options.sample_rate is None:
        fix = (
            "Pass the rate that the model was trained on, such as --sample-rate 16000, "
            "or --preprocess with its preprocessor_config.json."
        )
        raise InputError(subject, "holds audio, and the model does not say at what rate it listens", fix)
    return Extractor(request.options.sample_rate)


def _tensor(wave: Floats, silence: tuple[int, int], extractor: Extractor, spec: TensorSpec) -> NDArray[Any]:
    if extractor.length:
        return extractor.features(np.pad(wave[:, 0], silence))[None]
    padded = np.pad(extractor.features(wave) if len(wave) else wave, (silence, (0, 0)))
    shaped = (padded if _layout(spec)[0] == -2 else padded.T)[None]
    shaped = shaped.reshape(shaped.shape[-(2 if spec.shape is None else len(spec.shape)) :])
    return np.rint(shaped * 2**15).clip(-(2**15), 2**15 - 1) if spec.dtype == np.int16 else shaped


def _layout(spec: TensorSpec) -> tuple[int, int]:
    """The time axis and the number of channels."""
    rank = 2 if spec.shape is None else len(spec.shape)
    if spec.dtype.kind == "f" or spec.dtype == np.int16:
        if rank in (1, 2):
            return -1, 1
        for time_axis, channels in ((-1, spec.fixed(-2)), (-2, spec.fixed(-1))):
            if rank == 3 and channels in (1, 2):
                return time_axis, channels
    fix = "Pass --preprocess with its preprocessor_config.json, or compute its features in a --loader function."
    raise InputError(spec.name, f"the model takes {spec}, which is not a waveform", fix)


def _header(path: Path) -> Any:
    soundfile = import_extra("soundfile", "audio")
    with decoding(path, "a recording"), path.open("rb") as file:
        return soundfile.info(file)


def _length(path: Path, rate: int) -> int:
    """The number of audio samples at `rate`, from the header alone."""
    info = _header(path)
    cut = _CUT_SHORT.search(info.extra_info)
    if cut and int(cut[2]) < int(cut[1]) < _UNKNOWN_LENGTH:
        cause = f"truncated: its header promises {int(cut[1]):,} bytes of sound, and {int(cut[2]):,} follow"
        raise InputError(path, cause, "Copy it again, or pass --skip-bad.")
    if not info.frames:
        raise InputError(path, "holds no sound", "Remove it, or pass --skip-bad.")
    length: int = max(1, round(info.frames * rate / info.samplerate))
    check_size(path, 4 * info.channels * max(length, info.frames))
    return length


def _decode(path: Path, rate: int, channels: int, request: ReadRequest) -> NDArray[np.float32]:
    _length(path, rate)
    with decoding(path, "a recording"), path.open("rb") as file:
        wave, own_rate = import_extra("soundfile", "audio").read(file, dtype="float32", always_2d=True)
    if wave.shape[1] != channels:
        wave = _mono(wave, request)[:, None].repeat(channels, axis=1)
    return np.asarray(wave if own_rate == rate else import_extra("soxr", "audio").resample(wave, own_rate, rate))


def _mono(wave: Floats, request: ReadRequest) -> Floats:
    mixed, powers = wave.mean(axis=1), wave.var(axis=0)
    if mixed.var() >= _LEAST_MIXED_POWER * powers.mean() / wave.shape[1]:
        return np.asarray(mixed)
    request.warn("In some recordings the channels are in opposite phase and would cancel, so the loudest one is used.")
    return wave[:, powers.argmax()]


def _recognizes(path: Path) -> bool:
    try:
        _header(path)
    except InputError:
        return False
    return True


READER = Reader(
    "audio",
    ("wav", "flac", "mp3", "ogg", "oga", "opus", "aiff", "aif", "aifc", "au", "caf"),
    read_audio,
    options=("preprocess", "sample_rate", "window", "hop"),
    asked_for=lambda options: options.sample_rate or describes_audio(options),
    recognizes=_recognizes,
    may_be_listed=False,
)
