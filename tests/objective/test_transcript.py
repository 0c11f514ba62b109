import json

import numpy as np
import onnx
import pytest

import calib
from calib.data.dataset import Dataset, Sample
from calib.objective.tasks.words import Texts, text_examples, text_figures, words

LETTERS = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ABCDE"]


def by_name(figures):
    return {figure.name: figure for figure in figures}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" It\u2019s  'HERE', well-known.", ["it's", "here", "well", "known"]),
        ("今日は ok", ["今", "日", "は", "ok"]),
        ("नमस्ते दुनिया", ["नमस्ते", "दुनिया"]),
    ],
)
def test_words_have_no_case_and_no_punctuation(text, expected):
    assert words(text) == expected


def test_rates_are_over_all_words_and_not_a_mean_of_samples():
    texts = [
        Texts("long", "a b c d e f", "A b, c d e f", "a b c d e x"),
        Texts("short", "g h", "g i j", "g h"),
        Texts("silent", "", "k", ""),
    ]

    found = by_name(text_figures(texts, np.arange(3)))

    assert found["Words changed"].value == pytest.approx(100 * 3 / 8)
    assert (found["Word error rate"].float_value, found["Word error rate"].value) == (100 * 1 / 8, 100 * 4 / 8)
    assert found["Character error rate"].value == pytest.approx(100 * 5 / 14)
    assert found["Points lost"].value == pytest.approx(100 * 3 / 8)
    assert [example.title.split(":")[0] for example in text_examples(texts)] == ["short", "silent"]


def test_few_unchanged_words_leave_room_for_doubt():
    few, many = (text_figures([Texts("s", "a b c", "a b c")] * count, np.arange(count))[0] for count in (2, 200))

    assert few.value == many.value == 0 and few.high > 25 and many.high < 1


def speller(folder, swapped=False):
    """Its logits are its input. With `swapped`, it hears A for B and B for A."""
    weights = np.eye(len(LETTERS))[[0, 1, 2, 3, 4, 6, 5, 7, 8, 9] if swapped else slice(None)]
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 18]>
        g (float[1,T,10] frames) => (float[1,T,10] logits)
        <float[10,10] w = {{{", ".join(map(str, weights.ravel()))}}}>
        {{ logits = MatMul(frames, w) }}
    """)
    folder.mkdir()
    onnx.save(model, folder / "model.onnx")
    (folder / "config.json").write_text(json.dumps({"architectures": ["TinyForCTC"], "pad_token_id": 0}))
    (folder / "vocab.json").write_text(json.dumps({letter: index for index, letter in enumerate(LETTERS)}))
    return folder


def frames(spelling):
    indices = [LETTERS.index("<pad>" if letter == "_" else letter) for letter in spelling]
    return {"frames": 10 * np.eye(len(LETTERS), dtype=np.float32)[None, indices]}


def test_ctc_output_is_spelled_and_gated_on_its_words(tmp_path):
    # One frame in a hundred changes, and one word in three.
    recordings = [Sample(f"r{n}", frames("_CC_CD||E|" + "_" * (89 + n) + "A"), "ccd e e") for n in range(12)]
    samples = Dataset([one.name for one in recordings], recordings.__getitem__, labelled=True)
    models = speller(tmp_path / "float"), speller(tmp_path / "other", swapped=True)

    report = calib.compare_files(*models, samples)

    (task,) = report.comparison.tasks
    assert (task.task, task.examples[0].float_text, task.examples[0].quantized_text) == (
        "transcript",
        "CCD E A",
        "CCD E B",
    )
    assert "words changed" in {check.kind for check in report.failures}
    assert by_name(task.figures)["Word error rate"].value == pytest.approx(100 / 3)
    assert by_name(task.figures)["Points lost"].value == 0  # that word was wrong before


def test_recordings_in_which_the_float_model_hears_nothing_give_no_pass(tmp_path):
    folder, hiss = speller(tmp_path / "float"), np.random.default_rng(0).random((30, 1, 20, 10), np.float32)
    report = calib.compare_files(folder, folder, [{"frames": frames("_" * 20)["frames"] + one} for one in hiss])
    assert report.outcome == "undecided"
    assert "finds nothing" in report.failures[0].detail


@pytest.mark.parametrize(
    ("text", "percent"), [("u v w x y z a b", 0), ("", 100), ("a", 100), ("a b " * 9, 100), ("a b c d " * 2, 0)]
)
def test_a_text_is_broken_if_it_loops_or_falls_silent(text, percent):
    found = by_name(text_figures([Texts("s", "a b c d e f g h", text)], np.arange(1)))
    assert found["Looping or silent"].value == percent


def test_a_damaged_vocabulary_is_named(tmp_path):
    folder = speller(tmp_path / "float")
    (folder / "vocab.json").write_text('{"en": {"a": 1}}')

    with pytest.raises(calib.InputError, match=r"vocab\.json.*target_lang"):
        calib.compare_files(folder, folder, [frames("AB")])
