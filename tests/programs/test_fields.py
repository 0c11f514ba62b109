import io

import numpy as np
import pytest
import soundfile
from PIL import Image

import calib
from calib.data.dataset import Sample
from calib.families.program.answers import from_files, from_text
from calib.families.program.fields import Splitter
from calib.families.program.verdict import AnswerJudge, varying

FILES = [Sample(f"{index}.jpg", {}) for index in range(40)]


def missed(before, after):
    judge = AnswerJudge(FILES, calib.Thresholds(), calib.CompareOptions(), reads_own_words=False, is_backed=True)
    checks = judge.judge(Splitter(before).fields(before, after)).checks
    assert checks
    return {check.name for check in checks if not check.passed}


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ('{"a": [1, 2.5]}\r\n', {"a": [1, 2.5]}),
        ('{"a": 1}\n{"a": 2}', [{"a": 1}, {"a": 2}]),
        ("[('cat', np.float32(0.5))]", [["cat", 0.5]]),
        ("[0.5 1.  2e-3]", [0.5, 1.0, 0.002]),
        ("007 is back", "007 is back"),
        ("", ""),
    ],
)
def test_printed_answers_are_read_by_their_form(text, answer):
    assert from_text(text) == answer


def test_written_answers_are_known_without_an_ending(tmp_path):
    soundfile.write(tmp_path / "sound", np.zeros(2000), 16000, format="WAV")
    Image.new("RGB", (20, 30)).save(tmp_path / "picture", "PNG")
    np.save(pickled := io.BytesIO(), np.array([print], object))
    (tmp_path / "pickled").write_bytes(pickled.getvalue())

    sound, picture, digest = (from_files([tmp_path / name]) for name in ("sound", "picture", "pickled"))

    assert (sound.task, sound.values.shape) == ("audio", (1, 2000))
    assert (picture.task, picture.values.shape) == ("image", (30, 20, 3))
    assert len(digest) == 64


def test_a_sound_is_judged_as_one(tmp_path, rng):
    def written(noise):
        for index in range(len(FILES)):
            tones = np.sin(np.arange(4000) * (index + 1) / 50) / 4 + np.random.default_rng(index).normal(0, 0.05, 4000)
            soundfile.write(tmp_path / "a.wav", tones + rng.normal(0, noise, 4000), 16000)
            yield from_files([tmp_path / "a.wav"])

    before = list(written(0))

    assert missed(before, list(written(0.001))) == set()
    assert "spectral distance of answer" in missed(before, list(written(0.2)))


def detections(rng):
    def one(kind):
        return {"class_id": kind, "box": rng.integers(0, 600, 4).tolist(), "score": 0.99 - rng.random() / 100}

    return [[one(kind) for kind in range(2 + index % 4)] for index in range(len(FILES))]


def test_entries_are_matched_in_any_order(rng):
    before = detections(rng)

    def changed(change):
        return missed(before, [[one | change(one) for one in reversed(found)] for found in before])

    assert changed(lambda one: {"box": [side + 1 for side in one["box"]], "score": one["score"] - 0.01}) == set()
    assert changed(lambda one: {"class_id": one["class_id"] + 1}) == {"agreement of [].class_id"}
    assert changed(lambda one: {"score": one["score"] / 2}) == {"score shift of [].score"}
    assert missed(before, [found[:1] for found in before]) == {"entries kept of []"}


def test_a_field_that_goes_missing_or_changes_its_kind_is_missed():
    before = [{"label": f"kind {index}", "size": index + 0.5} for index in range(len(FILES))]

    assert missed(before, [{"label": one["label"]} for one in before]) == {"entries kept of size"}
    assert "agreement of size" in missed(before, [one | {"size": None} for one in before])
    assert "validity of size" in missed(before, [one | {"size": float("nan")} for one in before])


def test_words_that_every_line_has_do_not_hide_a_changed_answer():
    def lines(shift):
        kinds = ["cat", "dog", "owl"]
        return [f"{'This photograph was looked at. ' * 9}It shows: {kinds[(i + shift) % 3]}" for i in range(len(FILES))]

    assert missed(lines(0), lines(1)) == {"agreement of answer"}


def test_a_time_in_a_line_varies_alone():
    first, again = ([f"class {index} in {index + wait} ms" for index in range(4)] for wait in (10.5, 12.5))

    assert varying(Splitter(first).fields(first, again)) == ["number 2"]


def test_a_time_varies_however_little_and_a_result_only_if_it_matters():
    first, again = (
        [{"seconds": index + jitter, "size": index + jitter} for index in range(4)] for jitter in (0.5, 0.51)
    )

    assert varying(Splitter(first).fields(first, again)) == ["seconds"]


def test_a_mask_with_a_new_level_has_changed(rng):
    masks = [np.kron(rng.random((4, 4)) > 0.5, np.full((8, 8), 255)).astype(np.uint8) for _ in FILES]

    assert missed(masks, masks) == set()
    assert missed(masks, [np.maximum(mask, 100) for mask in masks]) == {"estimated IoU drop of answer"}
