"""Samples as the model's own library prepares them, by the files that it saved."""

import json

import numpy as np
import onnx
import pytest
import soundfile
from PIL import Image

from calib.data.open import split_source
from calib.errors import InputError
from decoders import WORDS, write_tokenizer

TEXTS = {"a": 'Well, "yes"', "b": "one; two"}


@pytest.fixture
def recordings(folder):
    (folder / "wavs").mkdir()
    for name in TEXTS:
        soundfile.write(folder / f"wavs/{name}.wav", np.sin(np.arange(800.0)) / 2, 8000)
    return folder / "wavs"


@pytest.fixture
def exported(model):
    def save(**metadata):
        path = model("float[N,3,H,W] images", "float[N,6,A] y")
        loaded = onnx.load(path)
        onnx.helper.set_model_props(loaded, {"author": "Ultralytics", "imgsz": "[32, 32]"} | metadata)
        onnx.save(loaded, path)
        return path

    return save


def pixels(dataset):
    return np.rint(255 * dataset.read(0).feed["images"][0, 0])


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("metadata.csv", lambda name, text: f'{name}|"1 2|{text}'),
        ("metadata.csv", lambda name, text: f"{name}|{text}|"),
        ("metadata.csv", lambda name, text: f'{name};1 2;"{text.replace(chr(34), 2 * chr(34))}";ok'),
        ("filelist.txt", lambda name, text: f"wavs/{name}.wav|7|{text}"),
        ("1-2.trans.txt", lambda name, text: f"{name} {text}"),
        ("text", lambda name, text: f"{name}  {text}\r"),
        ("transcripts.txt", lambda name, text: f"{name}\t{text}"),
        ("plain.csv", lambda name, text: f'{name}.wav,"{text.replace(chr(34), 2 * chr(34))}"'),
        ("manifest.json", lambda name, text: json.dumps({"audio_filepath": f"/old/wavs/{name}.wav", "text": text})),
    ],
)
def test_transcripts_in_the_forms_of_speech_corpora(name, line, recordings, model, put, load):
    labels = put(name, "\n".join(line(*pair) for pair in TEXTS.items()) + "\n\n")

    dataset = load(recordings, model("float[N,T] x", "float[N,F,32] y"), sample_rate=8000, labels=labels)

    assert [sample.label for sample in dataset] == list(TEXTS.values())


def test_a_folder_stands_for_librispeech_files(recordings, folder, model, put, load):
    for name, text in TEXTS.items():
        put(f"{name}/1/{name}.trans.txt", f"{name} {text}")
    path = model("float[N,T] x", "float[N,F,32] y")

    assert [sample.label for sample in load(recordings, path, sample_rate=8000, labels=folder)] == list(TEXTS.values())
    with pytest.raises(InputError, match=r"folder with no \*\.trans\.txt"):
        load(recordings, path, sample_rate=8000, labels=recordings)


def test_channels_in_opposite_phase_are_not_mixed_to_silence(folder, model, load):
    wave = np.sin(np.arange(800.0)) / 2
    soundfile.write(folder / "a.wav", np.stack([-0.9 * wave, wave], axis=1), 8000)

    dataset = load(folder, model("float[N,T] x"), sample_rate=8000)

    np.testing.assert_allclose(dataset.read(0).feed["x"][0], wave, atol=1e-3)
    assert "opposite phase" in dataset.warnings[0]


@pytest.mark.parametrize("table", ["feature_extractor", "audio_processor", None])
def test_processor_config_wins_if_it_holds_the_settings(table, recordings, model, load):
    path, settings = model("float[N,T] x"), {"feature_extractor_type": "Wav2Vec2FeatureExtractor"}
    path.with_name("preprocessor_config.json").write_text(json.dumps(settings | {"sampling_rate": 8000}))
    nested = {table: settings | {"sampling_rate": 4000}} if table else {"processor_class": "Wav2Vec2Processor"}
    path.with_name("processor_config.json").write_text(json.dumps(nested))

    assert load(recordings, path).read(0).feed["x"].shape == (1, 400 if table else 800)


def test_processor_config_holds_the_settings_for_pictures(model, put, load):
    settings = {"image_processor": {"size": {"height": 4, "width": 6}, "do_normalize": False}}
    config = put("processor_config.json", json.dumps(settings))

    dataset = load(put("a.png", Image.new("RGB", (9, 9))), model("float[N,3,H,W] x"), preprocess=config)

    assert dataset.read(0).feed["x"].shape == (1, 3, 4, 6)


@pytest.mark.parametrize(
    ("row", "resized"), [([0, 60, 200, 10, 90, 255, 30], [40, 10, 180]), ([0, 60, 200], [0, 24, 60, 144, 200])]
)
def test_yolo_resizes_as_opencv_does(row, resized, exported, put, load):
    """The expected values are those of cv2.resize."""
    picture = put("a.png", Image.fromarray(np.array([row], np.uint8)))

    assert pixels(load(picture, exported(), size=(1, len(resized)), resize="stretch")).tolist() == [resized]


@pytest.mark.parametrize(
    ("metadata", "shape", "lit_rows"),
    [
        ({}, (32, 32), 10),
        ({"imgsz": "[32, 64]"}, (32, 64), 20),
        ({"head": "RTDETRDecoder"}, (32, 32), 32),
        ({"description": "Ultralytics rtdetr-l model trained on coco.yaml"}, (32, 32), 32),
        ({"description": "Ultralytics YOLOv8n model trained on rtdetr/data.yaml"}, (32, 32), 10),
        ({"task": "classify"}, (32, 32), 32),
    ],
)
def test_an_export_says_how_its_pictures_are_sized(metadata, shape, lit_rows, exported, put, load):
    found = pixels(load(put("a.png", Image.new("L", (100, 32), 255)), exported(**metadata)))

    assert (found.shape, (found == 255).all(axis=1).sum()) == (shape, lit_rows)


@pytest.mark.parametrize("key", ["val", "valid", "validation", "Val"])
def test_validation_pictures_are_rounded_up_and_their_repeated_boxes_dropped(key, exported, put, load):
    put("images/b/b.png", Image.new("L", (100, 32), 255))
    put("labels/b/b.txt", "0 0.5 0.5 0.2 0.2\n" * 2)
    _, gated = split_source(put("data.yaml", f"train: images/a\n{key}: images/b\nnc: 2"))

    dataset = load(gated, exported())

    assert ((pixels(dataset) == 255).all(axis=1).sum(), len(dataset.read(0).label.boxes)) == (11, 1)


def test_a_graph_in_onnx_reads_text_as_its_sentence_transformer_does(model, put, load, tmp_path):
    (tmp_path / "onnx").mkdir()
    path = model("int64[N,S] input_ids").rename(tmp_path / "onnx/model.onnx")
    write_tokenizer(tmp_path)
    prompts = {"prompts": {"query": "w7 ", "passage": "w8 "}, "default_prompt_name": "query"}
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    (tmp_path / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 4, "do_lower_case": True}))

    dataset = load(put("t.txt", "W1 w2 w3"), path)

    assert [WORDS[token] for token in dataset.read(0).feed["input_ids"][0]] == ["<s>", "w7", "w1", "w2"]
    assert "tokenizer.json from the model's folder" in dataset.warnings[0]
