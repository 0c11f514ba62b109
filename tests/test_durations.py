"""Speech synthesis: the sound is judged at the float model's durations, and the durations beside it."""

import numpy as np
import onnxruntime as ort
import pytest

import calib
from graphs import ONE_THREAD, matrix, noise, outputs, parse, quantized, save, save_feeds

QUICK = {"options": calib.CompareOptions(layers="off"), "machine": ONE_THREAD}


def voice(rounding="Ceil", slower=1.0, stretch=1.0, spread=0.5, hiss=0.0):
    """Each of 64 sounds is held for its predicted number of frames, with noise that a shifted frame would not share."""
    rng = np.random.default_rng(0)
    text = f"""g (float[64,32] x) => (float[1,T] audio)
        <int64 zero = {{0}}, int64 one = {{1}}, int64[1] second = {{1}}, int64[2] row = {{1,-1}}> {{
        shared = MatMul(x, w0)
        logs = MatMul(shared, w1)
        positive = Exp(logs)
        frames = Mul(positive, slower)
        whole = {rounding}(frames)
        held = Mul(whole, stretch)
        ends = CumSum(held, zero)
        total = ReduceMax<keepdims=0>(ends)
        length = Cast<to=7>(total)
        steps = Range(zero, length, one)
        times = Cast<to=1>(steps)
        past = LessOrEqual(ends, times)
        counts = Cast<to=7>(past)
        places = ReduceSum<keepdims=0>(counts, first)
        spoken = Gather(shared, places)
        breath = RandomNormalLike(spoken)
        voiced = Add(spoken, breath)
        wave = MatMul(voiced, w2)
        audio = Reshape(wave, row)
    }}"""
    weights = {"w0": matrix(rng, 32, 32), "w1": matrix(rng, 32, 1) * np.float32(spread), "w2": matrix(rng, 32, 64)}
    weights["w2"] += np.float32(hiss) * matrix(rng, 32, 64)
    return parse(text, **weights, slower=np.float32(3 * slower), stretch=np.float32(stretch), first=np.array([0]))


def test_the_layers_that_predict_durations_are_quantized_though_some_round_the_other_way(tmp_path, rng):
    feeds, plan = noise(rng, 64, 32), tmp_path / "plan.json"
    traced = {"compare_options": calib.CompareOptions(), "save_plan": plan}

    result = quantized(tmp_path, voice(), feeds, run_options=traced)

    assert result.report.passed
    assert result.forms["shared"] != "float"
    assert min(layer.own_sqnr_db for layer in result.report.comparison.layers if layer.own_sqnr_db) > 25
    lengths = [[outputs(path, [feed])[0].size for feed in feeds] for path in (result.source, result.path)]
    assert lengths[0] != lengths[1]
    assert lengths[1] == pytest.approx(lengths[0], rel=0.03)
    calib.quantize(result.source, output=tmp_path / "again.onnx", plan=plan)


def test_without_a_search_they_stay_exact(tmp_path, rng):
    result = quantized(tmp_path, voice(), noise(rng, 64, 32), effort="fast")

    assert result.reasons["shared"] == result.reasons["logs"] == "it decides the length of an output"


@pytest.mark.parametrize(
    ("damage", "check"),
    [
        ({"slower": 1.1}, "durations"),
        ({"rounding": "Floor"}, "durations"),
        ({"spread": -0.5}, "durations"),
        ({"rounding": "Identity"}, "durations"),
        ({"stretch": 1.2}, "length"),
        ({"hiss": 0.7}, "spectrum"),
    ],
    ids=["slower", "rounded down", "other rhythm", "not rounded", "stretched afterwards", "other sound"],
)
@pytest.mark.parametrize("tasks", [{}, {"*": "audio"}], ids=["recognized", "declared"])
def test_forcing_durations_hides_no_damage(rng, damage, check, tasks):
    options = calib.CompareOptions(layers="off", tasks=tasks)

    report = calib.compare_files(voice(), voice(**damage), noise(rng, 64, 32), options=options, machine=ONE_THREAD)

    assert check in {failure.kind for failure in report.failures}


def test_a_slight_change_of_pace_passes(rng):
    assert calib.compare_files(voice(), voice(slower=1.01), noise(rng, 64, 32), **QUICK).passed


def test_a_program_has_its_durations_measured_too(tmp_path, rng):
    path, data = save(voice(), tmp_path), save_feeds(noise(rng, 64, 32, count=24), tmp_path / "data")

    def speak(files):
        session = ort.InferenceSession(path)
        return [session.run(None, dict(np.load(file)))[0] for file in files]

    report = calib.run(path, data, tmp_path / "out.onnx", program=speak, machine=ONE_THREAD)

    assert not any("decides the length" in layer.reason for layer in report.quantization.layers)
    assert "durations" in {check.kind for check in report.checks if check.passed}
