import json
from contextlib import nullcontext

import numpy as np
import onnxruntime as ort
import pytest
from click.testing import CliRunner

import calib
import translators
from calib.compare import serving
from calib.runtime import session
from calib.runtime.saturation import saturates
from calib_cli.group import cli
from graphs import all_initializers, matrix, mlp, noise, parse, quantized, save, save_feeds, sqnr
from profiles import write_profile

SLOW, FAST = {"per_product": 1.0}, {"per_product": 1e-3}
FLOAT = {"float_linear": {"per_product": 0.1}}


def wide(rng, dims="N"):
    text = f"g (float[{dims},512] x) => (float[{dims},512] y) {{ y = MatMul(x, w) }}"
    return parse(text, w=matrix(rng, 512, 512))


def planned(tmp_path, rng, **options):
    result = quantized(tmp_path, wide(rng), noise(rng, 1, 512), effort="fast", optimize="speed", **options)
    return result.forms["y"] != "weights", result.report


@pytest.mark.parametrize(("rates", "is_integer"), [(SLOW, False), (FAST, True)])
def test_the_profile_decides_whether_integers_pay(rates, is_integer, tmp_path, rng):
    path = write_profile(tmp_path / "server.json", {1: FLOAT | {"integer_linear": rates}})

    found, report = planned(tmp_path, rng, profile=path)

    assert (found, report.comparison.profile.name) == (is_integer, "server.json")


def test_the_plan_is_for_the_stated_threads(tmp_path, rng):
    kernels = {1: FLOAT | {"integer_linear": FAST}, 2: FLOAT | {"integer_linear": SLOW}}
    path = write_profile(tmp_path / "p.json", kernels)

    assert [planned(tmp_path, rng, profile=path, serve_threads=count)[0] for count in (1, 2)] == [True, False]


def test_the_plan_is_for_the_stated_batch(tmp_path, rng):
    path = write_profile(tmp_path / "p.json", {1: FLOAT | {"integer_linear": FAST | {"per_call": 1e5}}})

    assert [planned(tmp_path, rng, profile=path, serve_batch=size)[0] for size in (1, 64)] == [False, True]


def test_the_prediction_is_the_kernels_at_the_profiles_rates(tmp_path, rng):
    kernels = FLOAT | {"integer_linear": {"per_product": 0.025}}
    kernels |= {name: {"per_call": 1e-9} for name in ("quantize", "dynamic_quantize", "dequantize")}
    path = write_profile(tmp_path / "p.json", {1: kernels})

    report = quantized(tmp_path, wide(rng), noise(rng, 1, 512), profile=path, serve_batch=3).report

    assert report.comparison.profile.float_ms == pytest.approx(3 * 512**2 * 0.1 / 1e6)
    assert report.comparison.profile.speedup == pytest.approx(4)
    assert [one.time_share for one in report.quantization.candidates if one.chosen] == [pytest.approx(1 / 4)]


def test_only_the_timing_has_the_stated_threads_and_batch(tmp_path, rng, monkeypatch):
    seen, runners, timer = set(), [], serving.time_in_turns

    def watched(timed, seconds, most):
        runners.extend(pieces[0][0].runner for pieces in timed)
        threads = (one.session().native.get_session_options().intra_op_num_threads for one in runners)
        seen.update((count, call.sample.feed["x"].shape) for count in threads for (call,) in timed[0])
        return timer(timed, 0)

    monkeypatch.setattr(serving, "time_in_turns", watched)
    monkeypatch.setattr(serving, "usable_cores", lambda: 2)
    report = planned(tmp_path, rng, serve_threads=3, serve_batch=5)[1]

    assert seen == {(2, (5, 512))} and [runner.threads for runner in runners] == [1, 1]
    assert (report.comparison.timed_threads, report.comparison.timed_batch) == (2, 5)
    assert any("not on 3 threads" in warning for warning in report.warnings)


@pytest.mark.parametrize("dims", ["1", "N"], ids=["fixed", "open only in name"])
def test_a_model_that_takes_no_batch_is_refused(dims, tmp_path, rng):
    text = f"g (float[{dims},8] x) => (float[1,8] y) <int64[2] s = {{1,8}}> {{ r = Reshape(x, s) y = MatMul(r, w) }}"

    with pytest.raises(calib.InputError) as refusal:
        quantized(tmp_path, parse(text, w=matrix(rng, 8, 8)), noise(rng, 1, 8), serve_batch=2)

    assert refusal.value.subject == "--serve-batch" and not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize(
    ("architecture", "target", "words"),
    [("arm", "cpu", "--target arm"), ("x86", "arm", "--target cpu"), ("x86", "qnn", "says nothing")],
)
def test_a_profile_must_be_of_the_target(architecture, target, words, tmp_path, rng):
    with pytest.raises(calib.InputError, match=words):
        planned(tmp_path, rng, target=target, profile=write_profile(tmp_path / "p.json", architecture=architecture))


def test_no_output_replaces_the_profile(tmp_path, rng):
    path = write_profile(tmp_path / "server.json")

    with pytest.raises(calib.InputError, match="would replace an input"):
        planned(tmp_path, rng, profile=path, run_options={"reports": [path]})


def test_with_its_own_profile_arm_is_planned_for_speed(tmp_path, rng):
    path = write_profile(tmp_path / "p.json", {1: FLOAT | {"integer_linear": {"per_product": 9}}}, architecture="arm")
    model, feeds = wide(rng), noise(rng, 16, 512)

    forms = [quantized(tmp_path, model, feeds, target="arm", effort="fast", profile=one).forms for one in (None, path)]

    assert forms == [{"y": "static"}, {"y": "weights"}]


@pytest.fixture
def loud(tmp_path, rng):
    """Its products saturate at full range."""
    text = "g (float[1,8,4,16] x) => (float[1,4,4,16] y, float[1,8,4,8] z) { y = Conv(x, w) z = MatMul(x, m) }"
    weights = {name: rng.uniform(0.7, 1, shape) for name, shape in {"w": (4, 8, 1, 1), "m": (16, 8)}.items()}
    feeds = [{"x": rng.uniform(0.7, 1, (1, 8, 4, 16)).astype(np.float32)} for _ in range(24)]
    model = parse(text, **{name: array.astype(np.float32) for name, array in weights.items()})
    profile = write_profile(tmp_path / "vnni.json", saturates=False)
    return model, feeds, {"profile": profile, "thresholds": calib.Thresholds(min_sqnr=35)}


def largest_weight(result):
    return max(np.abs(a).max() for a in all_initializers(result.model.graph).values() if a.dtype == np.int8)


def needs_vnni(notes):
    return any("need a CPU with VNNI" in note for note in notes)


@pytest.mark.parametrize("rule", ["static", "dynamic"])
def test_with_vnni_weights_have_their_full_range_and_the_gate_is_right_anywhere(rule, loud, tmp_path):
    model, feeds, given = loud
    saved, rules = {"save_plan": tmp_path / "plan.json"}, [calib.Rule("MatMul", activations=rule)]

    result = quantized(tmp_path, model, feeds, run_options=saved, rules=rules, **given)

    assert largest_weight(result) == 127 and result.report.passed and needs_vnni(result.report.warnings)
    plain = (ort.InferenceSession(path).run(None, feeds[0]) for path in (result.source, result.path))
    assert (sqnr(*plain) < 20) == saturates()
    compared = calib.compare_files(result.source, result.path, feeds, thresholds=given["thresholds"])
    assert compared.passed and needs_vnni(compared.warnings)
    assert "x86 with VNNI" in " ".join(calib.check_target(result.path, "cpu").notes)
    again = calib.quantize(result.source, None, tmp_path / "again.onnx", plan=saved["save_plan"])
    assert again.path.read_bytes() == result.path.read_bytes() and needs_vnni(again.notes)


@pytest.mark.parametrize("overflows", [False, True])
def test_the_slow_cure_for_saturation_is_set_only_where_products_overflow(overflows, loud, tmp_path, monkeypatch):
    model, feeds, given = loud
    path, options = quantized(tmp_path, model, feeds, **given).path, session.session_options()
    monkeypatch.setattr(session, "saturates", lambda: overflows)

    session.Session(path, options)

    with nullcontext() if overflows else pytest.raises(RuntimeError, match="does not have configuration"):
        assert options.get_session_config_entry("session.x64quantprecision") == "1"


def test_a_portable_model_keeps_its_weights_narrow(loud, tmp_path):
    model, feeds, given = loud

    result = quantized(tmp_path, model, feeds, portable=True, **given)

    assert largest_weight(result) < 80 and not needs_vnni(result.report.warnings)


def test_an_encoder_decoder_is_planned_and_timed_as_it_is_served(tmp_path):
    source, prompts = translators.write_folder(tmp_path / "model"), translators.write_prompts(tmp_path / "p.txt", 40)
    profile = write_profile(tmp_path / "vnni.json", saturates=False)
    options = calib.Options(activations="dynamic", effort="fast", profile=profile, serve_threads=2, serve_batch=3)

    report = calib.run(source, prompts, tmp_path / "out", options=options)

    assert needs_vnni(report.warnings)
    assert report.passed or saturates()  # such a CPU spoils weights that are meant for VNNI
    assert report.comparison.timed_batch == 3 and report.comparison.profile.speedup


def test_the_terminal_and_the_reports_name_the_profile(tmp_path, rng, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(mlp(rng), tmp_path), save_feeds(noise(rng, 1, 4, 32), tmp_path / "data")
    (tmp_path / "set").mkdir()
    (tmp_path / "set/calib.toml").write_text('profile = "server.json"\nserve-batch = 2')
    write_profile(tmp_path / "set/server.json")

    def printed(command):
        return " ".join(CliRunner().invoke(cli, command.split()).output.split())

    assert "Profile x86-avx2 planned for" in printed("run model.onnx --data data --report r.md --report r.html")
    assert all("x86-avx2" in (tmp_path / name).read_text() for name in ("r.md", "r.html"))
    compared = printed("compare model.onnx model.int8.onnx --data data --config set/calib.toml --report r.json")
    assert "Profile server.json predicts" in compared
    assert json.loads((tmp_path / "r.json").read_text())["comparison"]["timed_batch"] == 2
    printed("collect model.onnx --data data -o m.stats")
    assert "the profile x86-avx2" in printed("quantize model.onnx --stats m.stats --profile x86-avx2")
