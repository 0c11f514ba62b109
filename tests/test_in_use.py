"""Models that are judged as they are used: with their own state, their folder's pooling, and their rare samples."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

import calib
from calib.data.dataset import Dataset, Sample
from calib.objective.pooling import read_pooling
from decoders import write_folder
from graphs import ONE_THREAD, filters, matrix, noise, normal, outputs, parse, quantized, sqnr

QUICK = {"options": calib.CompareOptions(layers="off"), "machine": ONE_THREAD}
STATE = calib.DataOptions(state=(("next", "state"),))


def failed(report):
    return [check.name for check in report.failures]


def stream(kept, returned=1.0):
    text = """g (float[N,16] x, float[N,16] state) => (float[N,16] y, float[N,16] next) {
        old = MatMul(state, turn)  y = Add(old, x)  next = Mul(y, returned)
    }"""
    turn = np.linalg.qr(normal(np.random.default_rng(1), 16, 16))[0]
    return parse(text, turn=np.float32(kept) * turn, returned=np.float32(returned))


@pytest.fixture
def recordings(tmp_path, rng):
    (tmp_path / "data").mkdir()
    for number in range(8):
        np.save(tmp_path / "data" / f"{number}.npy", normal(rng, 100, 16))
    return tmp_path / "data"


def test_each_model_carries_its_own_state_and_a_recording_is_one_sample(recordings):
    sound, leaking = (
        calib.compare_files(stream(0.98), stream(0.98, returned), recordings, data_options=STATE, **QUICK)
        for returned in (0.9999, 0.97)
    )

    (task,) = leaking.comparison.tasks
    assert (sound.passed, leaking.outcome) == (True, "failed")
    assert (task.outputs, task.figures[0].samples) == (("y",), 8)


def test_the_search_sees_an_error_that_builds_up_in_a_state(tmp_path, recordings):
    plain = calib.CompareOptions(tasks={"y": "tensor"}, layers="off")
    report = calib.run(stream(0.998), recordings, tmp_path / "out.onnx", data_options=STATE, compare_options=plain)

    assert report.passed
    assert report.quantization.candidates[0].fidelity_db < 25  # one step with the float model's state keeps about 40 dB


def test_an_undecided_run_draws_on_samples_that_calibration_never_saw(tmp_path, rng):
    model = parse("g (float[N,32] x) => (float[N,4] logits) { logits = MatMul(x, w) }", w=9 * matrix(rng, 32, 4))
    np.save(tmp_path / "x.npy", normal(rng, 2000, 32))

    easy, hard = (
        calib.run(
            model,
            tmp_path / "x.npy",
            tmp_path / "out.onnx",
            thresholds=calib.Thresholds(min_agreement=percent),
            data_options=calib.DataOptions(limit=100),
            compare_options=calib.CompareOptions(layers="off"),
        )
        for percent in (50, 97)
    )

    assert (easy.passed, easy.comparison.samples) == (True, 20)
    assert hard.passed and hard.comparison.samples in (320, 1280)
    assert hard.quantization.calibration_samples == 64


@pytest.mark.parametrize("place", range(0, 40, 8))
@pytest.mark.parametrize("effort", ["fast", "default"])
def test_a_loud_sample_is_served_and_gated_wherever_it_lands(tmp_path, rng, place, effort):
    text = "g (float[1,4,6,6] x) => (float[1,8,4,4] y) { c = Conv(x, w1)  r = Relu(c)  y = Conv(r, w2) }"
    model = parse(text, w1=filters(rng, 16, 4, 3, 3), w2=filters(rng, 8, 16, 1, 1))
    feeds = noise(rng, 1, 4, 6, 6, count=40)
    feeds[place] = {"x": 40 * feeds[place]["x"]}

    result = quantized(tmp_path, model, feeds, run_options={"evaluation": None}, effort=effort)

    assert result.report.passed
    assert result.report.quantization.outliers == (f"feed[{place}]",)
    assert min(result.sqnr([feed]) for feed in (feeds[place], feeds[place + 1])) > 25
    assert np.abs(result.report.comparison.outputs[0].points).max() > 20


def test_channels_that_calibration_never_woke_still_work(tmp_path, rng):
    text = "g (float[N,64] x) => (float[N,64] y) { h = Gemm(x, w1, b)  r = Relu(h)  y = MatMul(r, w2) }"
    first, is_asleep = matrix(rng, 64, 256), np.arange(256) < 64
    first[0] = 20 * is_asleep
    model = parse(text, w1=first, b=np.float32(-10) * is_asleep, w2=matrix(rng, 256, 64))
    feeds, awake = (
        [{"x": np.where(np.arange(64), one["x"], at)} for one in noise(rng, 64, 64)] for at in np.float32([0, 1])
    )

    result = quantized(tmp_path, model, feeds)

    assert sqnr(outputs(result.source, awake), outputs(result.path, awake)) > 20


def sentence_folder(folder, pooling):
    modules = [("", "Transformer"), ("1_Pooling", "Pooling")]
    (folder / "1_Pooling").mkdir(parents=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    (folder / "modules.json").write_text(json.dumps([{"path": p, "type": f"x.models.{kind}"} for p, kind in modules]))
    return folder


@pytest.mark.parametrize(
    ("pooling", "token"),
    [({"pooling_mode_cls_token": True}, 0), ({"pooling_mode": "lasttoken"}, -1)],
    ids=["first", "last"],
)
def test_embeddings_are_pooled_as_their_folder_says(tmp_path, rng, pooling, token):
    text = "g (float[1,200,32] x) => (float[1,200,32] last_hidden_state) { last_hidden_state = Mul(x, kept) }"
    kept, feeds = np.ones((200, 1), np.float32), noise(rng, 1, 200, 32)
    onnx.save(parse(text, kept=kept), model := tmp_path / "model.onnx")
    kept[token] = -0.1
    assert "similarity of last_hidden_state" not in failed(
        calib.compare_files(model, parse(text, kept=kept), feeds, **QUICK)
    )

    sentence_folder(tmp_path, pooling)

    assert "similarity of last_hidden_state" in failed(
        calib.compare_files(model, parse(text, kept=kept), feeds, **QUICK)
    )


def test_a_dense_module_is_applied_after_the_pooling(tmp_path, rng):
    folder, tokens = sentence_folder(tmp_path, {"pooling_mode_max_tokens": True}), normal(rng, 5, 8)
    modules = [*json.loads((folder / "modules.json").read_text()), {"path": "2_Dense", "type": "x.models.Dense"}]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "2_Dense").mkdir()
    (folder / "2_Dense/config.json").write_text('{"activation_function": "torch.nn.modules.activation.Tanh"}')
    weight, bias = normal(rng, 3, 8), normal(rng, 3)
    save_file({"linear.weight": weight, "linear.bias": bias}, folder / "2_Dense/model.safetensors")

    assert read_pooling(folder, 8)(tokens) == pytest.approx(np.tanh(weight @ tokens.max(0) + bias))


def test_question_answering_is_judged_by_its_spans(tmp_path, rng):
    text = """g (int64[1,T] input_ids) => (float[1,T] start_logits, float[1,T] end_logits) {
        start_logits = Gather(starts, input_ids)  end_logits = Gather(ends, input_ids)
    }"""
    starts, ends = normal(rng, 2, 40) - 8
    starts[10], ends[11], ends[12] = 9, 9, 6
    folder, longer = write_folder(tmp_path / "model"), np.where(np.arange(40) == 12, np.float32(10), ends)
    (folder / "config.json").unlink()
    onnx.save(parse(text, starts=starts, ends=ends), model := tmp_path / "reader.onnx")
    (tmp_path / "tokenizer.json").write_bytes((folder / "tokenizer.json").read_bytes())
    ids = [
        np.r_[rng.integers(13, 40, 9), 10, 11, 12 + 8 * (number % 2), rng.integers(13, 40, 9)] for number in range(40)
    ]
    samples = [Sample(f"q{number}", {"input_ids": one[None]}, "The w5, w6.") for number, one in enumerate(ids)]
    data = Dataset([one.name for one in samples], samples.__getitem__, labelled=True)

    same, moved = (
        calib.compare_files(model, parse(text, starts=starts, ends=one), data, **QUICK) for one in (ends, longer)
    )

    (task,) = moved.comparison.tasks
    found = {figure.name: (figure.float_value, figure.value) for figure in task.figures}
    assert (task.task, same.passed, moved.outcome) == ("spans", True, "failed")
    assert found["Exact match"] == (100, 50) and found["F1"] == (100, pytest.approx(90))
    assert found["F1 with float"] == (None, pytest.approx(90))
    assert calib.compare_files(
        model, model, replace(data, labelled=False), thresholds=calib.Thresholds(min_agreement=80)
    ).passed


def test_a_product_of_a_state_takes_no_fixed_range(tmp_path, recordings):
    report = calib.run(
        stream(0.5), recordings, tmp_path / "out.onnx", data_options=STATE, options=calib.Options(effort="fast")
    )
    assert [layer.form for layer in report.quantization.layers] == ["dynamic"]
