import json

import numpy as np
import pytest
import soundfile
from PIL import Image

from calib.errors import InputError

WHISPER = {"feature_extractor_type": "WhisperFeatureExtractor", "sampling_rate": 16000, "chunk_length": 1}
WAV2VEC2 = {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "sampling_rate": 16000}
HIDDEN = "float[N,T,8] y"


@pytest.fixture
def record(folder):
    def write(name, seconds, hertz=1000):
        wave = 0.1 + 0.5 * np.sin(2 * np.pi * hertz * np.arange(int(16000 * seconds)) / 16000)
        soundfile.write(folder / name, wave, 16000, "FLOAT")
        return wave

    return write


@pytest.fixture
def config(put):
    return lambda settings: put("preprocessor_config.json", json.dumps(settings))


def plain_log_mel(wave):
    """Frame by frame and filter by filter, as Whisper's paper and Slaney's toolbox describe them."""
    padded = np.pad(np.concatenate([wave, np.zeros(16000 - len(wave))]), 200, "reflect")
    window = np.sin(np.pi * np.arange(400) / 400) ** 2
    power = np.array([abs(np.fft.rfft(padded[160 * at :][:400] * window)) ** 2 for at in range(100)])
    mels = np.linspace(0, 15 + 27 * np.log(8) / np.log(6.4), 82)
    edges = [mel * 200 / 3 if mel < 15 else 1000 * 6.4 ** ((mel - 15) / 27) for mel in mels]
    filters = [
        np.interp(np.arange(201) * 40, edges[k : k + 3], [0, 2 / (edges[k + 2] - edges[k]), 0]) for k in range(80)
    ]
    bels = np.log10(np.maximum(filters @ power.T, 1e-10))
    return (np.maximum(bels, bels.max() - 8) + 4) / 4


@pytest.mark.parametrize("seconds", [0.01, 0.437, 0.999, 1])
def test_whisper_gets_its_log_mel(seconds, record, config, model, folder, put, load):
    wave = record("a.wav", seconds)
    put("cover.png", Image.new("L", (4, 4)))

    sample = load(folder, model("float[N,F,T] x", HIDDEN), preprocess=config(WHISPER)).read(0)

    np.testing.assert_allclose(sample.feed["x"], [plain_log_mel(wave)], atol=1e-3)


def test_wav2vec2_gets_a_standardized_wave_and_its_mask(record, config, model, folder, load):
    wave, path = record("a.wav", 0.5), config(WAV2VEC2)
    inputs = "float[N,{0}] x, int64[N,{0}] attention_mask"

    whole, padded = (
        load(folder, model(inputs.format(length)), preprocess=path.parent).read(0).feed for length in ("T", 9000)
    )

    np.testing.assert_allclose(whole["x"], [(wave - wave.mean()) / wave.std()], atol=1e-4)
    np.testing.assert_array_equal(padded["x"], np.pad(whole["x"], ((0, 0), (0, 1000))))
    assert (whole["attention_mask"].sum(), padded["attention_mask"][0].tolist()) == (8000, [1] * 8000 + [0] * 1000)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        (WHISPER | {"feature_extractor_type": "ASTFeatureExtractor"}, {}, "not ASTFeatureExtractor"),
        (WHISPER | {"dither": 0.1}, {}, "dither"),
        (WHISPER | {"hop_length": 0}, {}, "in hop_length"),
        (WHISPER, {"sample_rate": 8000}, "says 16000"),
    ],
)
def test_configs_that_cannot_be_followed(settings, options, message, record, config, model, folder, load):
    record("a.wav", 0.1)

    with pytest.raises(InputError, match=message):
        load(folder, model("float[N,F,T] x"), preprocess=config(settings), **options)


@pytest.mark.parametrize("outputs", [HIDDEN, "float[N,3] y"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.tsv", 'file\ttext\nb.wav\t12\na.wav\tWell, "yes"\nlong.wav\tgoes on\n'),
        ("t.csv", 'transcription,file_name\n12,b\n"Well, ""yes""",a\ngoes on,long\n'),
    ],
)
def test_transcripts_label_the_recordings_that_are_whole(name, text, outputs, record, config, model, folder, put, load):
    for file, seconds in {"a.wav": 0.2, "b.wav": 0.2, "long.wav": 1.1}.items():
        record(file, seconds)

    dataset = load(folder, model("float[N,F,T] x", outputs), preprocess=config(WHISPER), labels=put(name, text))

    assert [sample.label for sample in dataset] == ['Well, "yes"', "12", None]
    assert "longer recordings were cut" in dataset.warnings[0]


def test_a_column_of_translations_is_a_label(model, put, load):
    table = put("t.tsv", "source\ttarget\nYes\tJa\nTwelve\t12\n")

    dataset = load(table, model("string[1] x", HIDDEN), text_columns=("source",), label_column="target")

    assert [sample.label for sample in dataset] == ["Ja", "12"]


@pytest.mark.parametrize(
    ("text", "message"), [("file\na.wav\n", "no label for them"), ("file\ttext\na.wav\t\n", "'text' is empty")]
)
def test_a_table_that_lost_its_transcripts_is_refused(text, message, record, model, folder, put, load):
    record("a.wav", 0.2)

    with pytest.raises(InputError, match=message):
        load(folder, model("float[N,T] x", "float[N,F,32] y"), sample_rate=16000, labels=put("t.tsv", text))
