import numpy as np
import pytest
import soundfile

from calib.errors import InputError


def tone(rate):
    return 0.5 * np.sin(2 * np.pi * 200 * np.arange(rate // 10) / rate)


@pytest.mark.parametrize(("name", "rate"), [("a.wav", 8000), ("é.FLAC", 8000), ("a.wav", 44100)])
def test_sound_is_mixed_to_mono_at_the_model_rate(name, rate, model, folder, load):
    soundfile.write(folder / name, np.stack([1.5 * tone(rate), 0.5 * tone(rate)], axis=1), rate)

    wave = load(folder, model("float[N,T] x"), sample_rate=8000).read(0).feed["x"]

    assert wave.shape == (1, 800)
    np.testing.assert_allclose(wave[0, 50:-50], tone(8000)[50:-50], atol=1e-3)


@pytest.mark.parametrize(
    ("inputs", "options", "pieces"),
    [
        ("int16[1,1,3] x", {}, [[1, 2, 3], [4, 5, 0]]),
        ("int16[1,3,1] x", {}, [[1, 2, 3], [4, 5, 0]]),
        ("int16[T] x", {"window": 3, "hop": 2}, [[0, 1, 2], [2, 3, 4], [4, 5, 0]]),
    ],
)
def test_windows_cover_the_whole_recording(inputs, options, pieces, model, folder, load):
    soundfile.write(folder / "a.wav", np.arange(1, 6, dtype=np.int16), 8000)

    dataset = load(folder, model(inputs), sample_rate=8000, **options)

    assert [sample.feed["x"].ravel().tolist() for sample in dataset] == pieces
    assert dataset.names[1] == "a.wav[1]"


def test_bad_audio(model, folder, load):
    file = folder / "a.wav"
    soundfile.write(file, tone(8000), 8000)
    with pytest.raises(InputError, match="--sample-rate"):
        load(folder, model("float[N,T] x"))
    with pytest.raises(InputError, match="not a waveform"):
        load(folder, model("float[N,80,3000] x"), sample_rate=8000)
    for kept, message in [(500, "truncated"), (10, "is damaged")]:
        file.write_bytes(file.read_bytes()[:kept])
        with pytest.raises(InputError, match=rf"a\.wav: {message}"):
            load(folder, model("float[N,T] x"), sample_rate=8000)
