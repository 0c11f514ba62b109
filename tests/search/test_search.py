from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

import calib
from calib.data.dataset import Dataset, Sample
from calib.graph.topology import Topology
from calib.search import trials
from calib.search.evaluator import Evaluator
from calib.search.sensitivity import Sensitivities
from graphs import ONE_THREAD, filters, matrix, mlp, noise, normal, outputs, parse, quantized, residual_cnn, unseen

LOOSE = {"margin shift": 100, "estimated drop": 100}


@pytest.fixture
def fragile(rng):
    """Three branches. The middle one reads a small difference of large values, which 8 bits lose."""
    text = """g (float[N,128] x) => (float[N,128] y) <float level = {60}> {
        a = MatMul(x, w1)
        first = ReduceMax<axes=[1]>(x)
        lift = Mul(first, level)
        lifted = Add(x, lift)
        b = MatMul(lifted, differences)
        c = MatMul(x, w2)
        y = Sum(a, b, c)
    }"""
    differences = np.eye(128, dtype=np.float32) - np.roll(np.eye(128, dtype=np.float32), 1, 0)
    return parse(text, w1=matrix(rng, 128, 128), w2=matrix(rng, 128, 128), differences=differences), noise(
        rng, 256, 128, count=12
    )


def test_the_gate_stops_a_fault_that_statistics_alone_cannot_show(tmp_path, fragile):
    """Statistics of single channels cannot show that a layer reads their differences."""
    result = quantized(tmp_path, *fragile, effort="fast")

    assert result.forms == dict.fromkeys("abc", "static")
    assert result.report.outcome == "failed"


@pytest.mark.parametrize("effort", ["default", "max"])
def test_only_the_layer_at_fault_gives_way(tmp_path, fragile, effort):
    result = quantized(tmp_path, *fragile, effort=effort)

    assert result.forms == {"a": "static", "b": "weights", "c": "static"}
    assert "it adds more error than it is worth" in result.reasons["b"]
    result.assert_sound(30)


def test_a_layer_that_its_probe_flattered_is_found_and_gives_way_alone(tmp_path, fragile, monkeypatch):
    measure = Sensitivities.measure

    def flattering(*given):
        return {trial: loss / (1e7 if trial[0].name == "b_node" else 1) for trial, loss in measure(*given).items()}

    monkeypatch.setattr(Sensitivities, "measure", flattering)
    found = quantized(tmp_path, *fragile, effort="max")
    monkeypatch.setattr("calib.search.search.correct_overlooked", lambda *given: False)
    overlooked = quantized(tmp_path, *fragile, effort="max", name="overlooked.onnx")

    assert (found.forms["a"], found.forms["c"]) == ("static", "static")
    assert found.report.passed
    assert overlooked.forms != found.forms


def test_rounding_is_fitted_on_other_positions_in_each_sample(rng, monkeypatch):
    monkeypatch.setattr("calib.search.hessians._ROWS_FOR_BANDS", 256)
    model = ir.from_proto(parse("g (float[64,64] x) => (float[64,8] y) { y = MatMul(x, w) }", w=matrix(rng, 64, 8)))
    topology, sample = Topology(model), Sample("s", {"x": np.eye(64, dtype=np.float32)})

    found = trials.measure_hessians(topology, topology.layers, Dataset(["s"] * 16, lambda _: sample), ONE_THREAD, False)

    # Each position has a channel of its own, and a sample gives 16 of the 64.
    energies = np.diagonal(found["y_node"][0])
    assert np.count_nonzero(energies > energies.min()) > 40


@pytest.mark.parametrize(("target", "is_spared"), [("cpu", True), ("arm", False)])
def test_the_product_after_a_softmax_stays_in_float_unless_the_aim_is_coverage(tmp_path, rng, target, is_spared):
    text = """g (float[256,256] x) => (float[256,256] y) {
        scores = MatMul(x, w)  shares = Softmax(scores)  y = MatMul(shares, x)
    }"""
    model, samples = parse(text, w=matrix(rng, 256, 256)), noise(rng, 256, 256, count=4)
    result = quantized(tmp_path, model, samples, target=target)

    assert ("reads a Softmax" in (result.reasons.get("y") or "")) == is_spared


def test_the_gates_thresholds_steer_the_search(tmp_path, fragile):
    def integer_layers(db):
        result = quantized(tmp_path, *fragile, thresholds=calib.Thresholds(min_sqnr=db, limits=LOOSE))
        assert result.report.passed
        return sum(form in ("static", "dynamic") for form in result.forms.values())

    assert [integer_layers(db) for db in (5, 30, 44)] == [3, 2, 0]


def test_a_limit_that_nothing_useful_meets_fails_and_names_layers(tmp_path, rng):
    result = quantized(tmp_path, residual_cnn(rng), noise(rng, 1, 3, 8, 8), thresholds=calib.Thresholds(min_sqnr=90))

    assert not result.report.passed
    assert "No useful plan met" in result.report.quantization.failure
    assert "_node" in result.report.quantization.failure
    assert set(result.forms.values()) != {"float"}


@pytest.mark.parametrize("limits", [{}, {"min_agreement": 95}, {"min_sqnr": 10}], ids=str)
def test_run_and_compare_give_one_verdict_where_the_aim_is_out_of_reach(tmp_path, rng, limits):
    column = np.eye(64, dtype=np.float32)[0]
    weights = matrix(rng, 64, 2) + np.outer(column, np.float32([8, -8]))
    model = parse("g (float[N,64] x) => (float[N,2] logits) { logits = MatMul(x, w) }", w=weights)
    feeds = [{"x": normal(rng, 1, 64) * (1 - column) + column * np.float32(rng.choice([-0.6, 0.6]))} for _ in range(40)]
    thresholds = calib.Thresholds(**limits)

    result = quantized(tmp_path, model, feeds, thresholds=thresholds, weights="int4")

    assert result.sqnr() < 20  # the default aim
    assert result.report.passed
    compared = calib.compare_files(result.source, result.path, [*unseen(feeds)], thresholds=thresholds)
    assert result.report.checks == compared.checks


def test_each_outputs_own_limit_steers_the_search(tmp_path, rng):
    text = "g (float[N,128] x) => (float[N,128] a, float[N,128] b) { a = MatMul(x, w1)  b = MatMul(x, w2) }"
    model, feeds = parse(text, w1=matrix(rng, 128, 128), w2=matrix(rng, 128, 128)), noise(rng, 256, 128, count=6)
    thresholds = calib.Thresholds(outputs={"b": calib.OutputThresholds(min_sqnr=41)})

    result = quantized(tmp_path, model, feeds, thresholds=thresholds)

    assert (result.report.passed, result.forms) == (True, {"a": "static", "b": "weights"})


def test_a_metric_steers_the_search(tmp_path, fragile):
    def largest_error(predictions):
        return max(np.abs(one.outputs["y"] - one.float_outputs["y"]).max() for one in predictions)

    def form(bound):
        thresholds = calib.Thresholds(metric_bound=bound, metric_lower_is_better=True, min_sqnr=0, limits=LOOSE)
        options = {"compare_options": calib.CompareOptions(metric=largest_error, layers="off")}
        result = quantized(tmp_path, *fragile, thresholds=thresholds, run_options=options)
        assert result.report.passed
        return result.forms["b"]

    assert [form(100), form(0.5)] == ["static", "weights"]


def test_the_drop_that_is_allowed_steers_the_search(tmp_path, fragile):
    model, feeds = fragile
    rows = [{"x": row[None]} for feed in feeds[:2] for row in feed["x"]]
    labels = outputs(model, rows)[0].reshape(512, -1).argmax(1)
    labelled = [{**row, "label": label} for row, label in zip(rows, labels, strict=True)]

    def form(points):
        thresholds, gated = calib.Thresholds(max_drop=points, limits=LOOSE), {"evaluation": labelled[256:]}
        result = quantized(tmp_path, model, labelled[:256], thresholds=thresholds, run_options=gated)
        assert result.report.passed
        return result.forms["b"]

    assert [form(100), form(3.5)] == ["static", "weights"]


def test_a_lower_speed_limit_buys_accuracy(tmp_path, fragile, monkeypatch):
    def speedup(evaluator, plan):
        """Each integer layer saves a fifth of the time."""
        return 1 / (1 - sum(layer.form.is_integer for layer in plan.layers.values()) / 5)

    monkeypatch.setattr(Evaluator, "speedup", speedup)

    limits = [calib.Thresholds(min_speedup=speed) for speed in (1.1, 1.5, 2.2)]
    results = [quantized(tmp_path, *fragile, thresholds=one, name=f"{one.min_speedup}.onnx") for one in limits]

    layers = [[name for name, form in one.forms.items() if form in ("static", "dynamic")] for one in results]
    assert [len(layers[0]), layers[1], len(layers[2])] == [1, ["a", "c"], 3]
    assert results[0].sqnr() > results[1].sqnr() > results[2].sqnr()


def test_rounding_is_not_fitted_on_the_samples_that_judge_it(tmp_path, rng, monkeypatch):
    seen, fit, judge = [], trials.measure_hessians, Evaluator.__init__
    monkeypatch.setattr(trials, "measure_hessians", lambda *given: seen.append(set(given[2].names)) or fit(*given))
    monkeypatch.setattr(
        Evaluator, "__init__", lambda *given, **more: seen.append(set(given[5].names)) or judge(*given, **more)
    )

    quantized(tmp_path, mlp(rng), noise(rng, 1, 16, 32))
    judged, fitted = seen
    quantized(tmp_path, mlp(rng), noise(rng, 1, 16, 32, count=8), run_options={"evaluation": None})

    assert (len(judged), len(fitted), judged & fitted, len(seen)) == (12, 12, set(), 3)


def test_speed_when_asked_for_is_not_traded_for_coverage_in_a_small_model(tmp_path, rng):
    model, feeds = mlp(rng), noise(rng, 1, 1, 32)
    assert set(quantized(tmp_path, model, feeds).forms.values()) == {"static"}
    assert set(quantized(tmp_path, model, feeds, optimize="speed").forms.values()) == {"weights"}


def test_flags_bind_the_search(tmp_path, fragile):
    result = quantized(tmp_path, *fragile, method="entropy", exclude=["a_node"], activations="dynamic")

    assert result.report.quantization.method == "entropy"
    assert result.forms == {"a": "float", "b": "weights", "c": "dynamic"}


@pytest.fixture
def separable(rng):
    text = """g (float[1,16,40,40] x) => (float[1,256,40,40] y) {
        narrow = Conv(x, w1)
        a = Tanh(narrow)
        depthwise = Conv<group=16, pads=[1,1,1,1]>(a, w2)
        b = Tanh(depthwise)
        wide = Conv<pads=[1,1,1,1]>(b, w3)
        c = Relu(wide)
        y = Conv(c, w4)
    }"""
    shapes = {"w1": (16, 16, 1, 1), "w2": (16, 1, 3, 3), "w3": (256, 16, 3, 3), "w4": (256, 256, 1, 1)}
    return parse(text, **{name: filters(rng, *shape) for name, shape in shapes.items()}), noise(
        rng, 1, 16, 40, 40, count=6
    )


def test_a_layer_that_would_not_repay_its_conversions_stays_out_of_integers(tmp_path, separable):
    result = quantized(tmp_path, *separable, effort="fast")

    assert [form == "static" for form in result.forms.values()] == [False, False, True, True]
    assert "slower than float" in result.reasons["depthwise"]


def test_coverage_makes_every_layer_static_and_size_leaves_no_weight_in_float(tmp_path, separable):
    assert set(quantized(tmp_path, *separable, effort="fast", optimize="coverage").forms.values()) == {"static"}
    assert "float" not in quantized(tmp_path, *separable, effort="fast", optimize="size").forms.values()


def test_the_search_never_sees_the_gates_samples(tmp_path, rng):
    model, feeds = residual_cnn(rng), noise(rng, 1, 3, 8, 8)
    others = [{"evaluation": [{"x": feed["x"] * gain} for feed in feeds]} for gain in (1, 50)]

    first, second = (
        quantized(tmp_path, model, feeds, run_options=one, name=f"{i}.onnx") for i, one in enumerate(others)
    )

    assert first.path.read_bytes() == second.path.read_bytes()
    assert (first.report.passed, second.report.passed) == (True, False)


@pytest.mark.parametrize(
    ("options", "form"),
    [({}, "dynamic"), ({"method": "mse"}, "static"), ({"ranges": {"x": (-6, 6)}}, "static")],
    ids=["default", "method", "range"],
)
def test_a_request_about_ranges_gets_the_form_that_has_them(tmp_path, rng, options, form):
    result = quantized(tmp_path, mlp(rng, 512), noise(rng, 1, 4, 512), effort="fast", **options)

    assert result.forms["first"] == form


def test_a_slow_models_sensitivities_are_estimated_from_drift(tmp_path, rng, monkeypatch):
    model, feeds, found = residual_cnn(rng, 16), noise(rng, 1, 3, 8, 8), []
    measure = trials.Sensitivities.measure
    monkeypatch.setattr(trials.Sensitivities, "measure", lambda *given: found.append(measure(*given)) or found[-1])

    def decibels(probe_seconds):
        effort = replace(trials.EFFORTS["default"], probe_seconds=probe_seconds, most_samples=8)
        monkeypatch.setitem(trials.EFFORTS, "default", effort)
        found.clear()
        quantized(tmp_path, model, feeds, aim=60, method="cautious")
        return 10 * np.log10(list(found[0].values()))

    exact, estimated = decibels(100), decibels(0)

    assert 0 < np.abs(estimated - exact).max() < 6


def test_quiet_rows_get_a_range_of_their_own(tmp_path, rng):
    text = """g (float[N,256] x) => (float[N,256] y) {
        p = MatMul(x, w)
        y = LayerNormalization<epsilon=1e-12>(p, gain)
    }"""
    model = parse(text, w=matrix(rng, 256, 256), gain=np.ones(256, np.float32))
    feeds = [{"x": feed["x"] * np.logspace(-3, 0, 64, dtype=np.float32)[:, None]} for feed in noise(rng, 64, 256)]

    result = quantized(tmp_path, model, feeds)

    assert result.forms == {"p": "per-row"}
    assert result.kernels["DynamicQuantizeMatMul"] == 1
    result.assert_sound(35)


def test_a_slow_model_is_calibrated_on_fewer_samples_unless_told_otherwise(tmp_path, rng, monkeypatch):
    monkeypatch.setattr("calib.strategies.calibration.sample_seconds", lambda observed: 0.2)
    model, feeds = mlp(rng), noise(rng, 1, 4, 32, count=50)

    def record(**run_options):
        return quantized(tmp_path, model, feeds, effort="fast", run_options=run_options).report.quantization

    thinned, whole = record(), record(data_options=calib.DataOptions(limit=0))

    assert (thinned.calibration_samples, whole.calibration_samples) == (40, 50)
    assert "40 of the 50" in thinned.notes[0]
    assert not whole.notes


def test_a_second_run_takes_its_measurements_from_the_cache(tmp_path, fragile, monkeypatch):
    model, feeds = fragile
    cache, stages = tmp_path / "kept" / "cache", []

    def run(feeds, **options):
        stages.clear()
        watched = {"progress": lambda stage, *_: stages.append(stage.split()[0])}
        return quantized(tmp_path, model, feeds, run_options=watched, **options).path.read_bytes()

    plain = run(feeds)
    assert run(feeds, cache=cache) == plain
    assert {"Collecting", "Measuring"} <= set(stages)
    with monkeypatch.context() as patch:
        patch.delattr(trials, "measure_hessians")
        assert run(feeds, cache=cache) == plain
    assert not {"Collecting", "Measuring"} & set(stages)
    for file in cache.iterdir():
        file.write_bytes(file.read_bytes()[:-40])
    assert run(feeds, cache=cache) == plain
    others = [{"x": feed["x"] * 2} for feed in feeds]
    assert run(others, cache=cache) == run(others) != plain


@pytest.mark.parametrize(("level", "keeps_all"), [(21, True), (27, False)])
def test_the_last_decibel_of_the_default_aim_is_not_bought_with_speed(tmp_path, rng, level, keeps_all):
    """Four layers are about as noisy, so taking one out of integers gains under 3 dB."""
    text = f"""g (float[N,512] x) => (float[N,512] y) <float level = {{{level}}}> {{
        first = ReduceMax<axes=[1]>(x)  lift = Mul(first, level)  lifted = Add(x, lift)
        a = MatMul(lifted, wa)  b = MatMul(lifted, wb)  c = MatMul(lifted, wc)  d = MatMul(lifted, wd)
        y = Sum(a, b, c, d)
    }}"""
    differences = np.eye(512, dtype=np.float32) - np.roll(np.eye(512, dtype=np.float32), 1, 0)
    gains = {"wa": 0.014, "wb": 0.011, "wc": 0.01, "wd": 0.009}
    weights = {name: np.roll(differences, 9 * n, 0) * np.float32(gain) for n, (name, gain) in enumerate(gains.items())}
    model, feeds = parse(text, **weights), noise(rng, 32, 512)

    result = quantized(tmp_path, model, feeds, activations="static")

    assert result.report.passed
    assert (set(result.forms.values()) == {"static"}) == keeps_all
