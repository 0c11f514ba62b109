import numpy as np
import pytest

from calib import compare_files
from calib.compare import pair, runner
from calib.data.dataset import Dataset, Sample
from calib.errors import InputError
from calib.files import sha256
from calib.objective.options import CompareOptions
from calib.objective.thresholds import OutputThresholds, Thresholds
from calib.runtime.machine import Machine
from compare.pairs import CNN_TENSORS, cnn, noise, parse, qdq, report_on, run, save, save_cnn, weights

PLAIN = "g (float[1,8] x) => (float[1,8] y) { y = Identity(x) }"
NO_LAYERS = CompareOptions(layers="off")


def labelled(feeds, labels):
    samples = [Sample(f"s{i}", feed, label) for i, (feed, label) in enumerate(zip(feeds, labels, strict=True))]
    return Dataset([sample.name for sample in samples], samples.__getitem__, labelled=True)


def failed(report):
    return [check.name for check in report.failures]


def test_sizes_hashes_and_errors_are_those_of_the_files(tmp_path, rng):
    model, feeds = cnn(rng)
    quantized = qdq(model, feeds, CNN_TENSORS)
    report = report_on(tmp_path, model, quantized, feeds)

    comparison, path = report.comparison, tmp_path / "quantized.onnx"
    wanted, got = (np.array([run(one, feed)["y"] for feed in feeds], np.float64) for one in (model, quantized))
    assert report.passed
    assert comparison.outputs[0].sqnr_db == pytest.approx(
        10 * np.log10(np.sum(wanted**2) / np.sum((wanted - got) ** 2))
    )
    assert (comparison.quantized_model.bytes, comparison.quantized_model.sha256) == (
        path.stat().st_size,
        sha256([path]),
    )
    assert comparison.samples == 16


def test_top1_top5_and_the_drop_between_them(tmp_path):
    swapped = "g (float[1,8] x) => (float[1,8] y) <int64[8] order = {1,0,2,3,4,5,6,7}> { y = Gather<axis=1>(x, order) }"
    bests = 0, 0, 2, 3, 4, 0, 0, 0, 5, 6
    feeds = [{"x": np.roll(np.arange(8, 0, -1, dtype="f"), best)[None] + n} for n, best in enumerate(bests)]
    samples = labelled(feeds, [0, 0, 2, 3, 4, 1, 4, 5, 5, 6])
    paths = save(tmp_path, parse(PLAIN), parse(swapped))[:2]

    lenient, strict = (compare_files(*paths, samples, thresholds=Thresholds(max_drop=points)) for points in (70, 9.9))

    accuracy = lenient.comparison.accuracy
    assert (accuracy.float_top1.percent, accuracy.quantized_top1.percent, accuracy.drop) == (70, 60, 10)
    assert (accuracy.float_top5.percent, accuracy.changed) == (90, 3)
    assert accuracy.drop_low < 0 < accuracy.drop_high
    assert ("top-1 drop" in failed(lenient), "top-1 drop" in failed(strict)) == (False, True)
    assert strict.checks[0].samples_needed > 1000


def test_a_label_outside_the_classes_fails_the_drop_check_and_says_why(tmp_path, rng):
    samples = labelled(noise(rng, 6, 1, 8), [0, 8, 0, 0, 0, 0])
    report = compare_files(*save(tmp_path, parse(PLAIN), parse(PLAIN))[:2], samples, thresholds=Thresholds(max_drop=50))
    assert failed(report) == ["top-1 drop"]
    assert "For s1, its label is not among the 8 classes of y" in report.failures[0].detail


def test_quantized_inputs_and_outputs_are_converted_with_the_models_own_parameters(tmp_path):
    integers = """g (uint8[1,8] x) => (int8[1,8] y)
        <float a = {0.5}, uint8 za = {100}, float b = {0.25}, int8 zb = {-3}> {
        real = DequantizeLinear(x, a, za)  y = QuantizeLinear(real, b, zb)
    }"""
    feed = {"x": np.array([[0.25, 0.75, 1.25, -0.25, -3, 2, 0, 7.5]], np.float32)}
    comparison = report_on(tmp_path, parse(PLAIN), parse(integers), [feed]).comparison

    assert [got for _, got in comparison.outputs[0].points] == [0, 1, 1, 0, -3, 2, 0, 7.5]
    assert [(p.direction, p.encoding.dtype, p.encoding.scale, p.encoding.zero_point) for p in comparison.ports] == [
        ("input", "uint8", (0.5,), (100,)),
        ("output", "int8", (0.25,), (-3,)),
    ]


def test_speed_and_size_are_gated(tmp_path, rng):
    paths = save_cnn(tmp_path, rng)
    size = paths[1].stat().st_size
    assert (
        failed(compare_files(*paths, thresholds=Thresholds(max_size=size, min_speedup=1e-6), options=NO_LAYERS)) == []
    )
    report = compare_files(*paths, thresholds=Thresholds(max_size=size - 1, min_speedup=1e6), options=NO_LAYERS)
    assert failed(report) == ["speed-up", "size"]
    assert [step.flags[0] for step in report.next_steps if step.flags] == ["-o"]  # a busy machine adds a remark


def test_a_baseline_passes_the_same_model_and_fails_one_that_the_defaults_would_pass(tmp_path, rng):
    model, feeds = cnn(rng, 64)
    old = tmp_path / "old.json"
    report_on(tmp_path, model, qdq(model, feeds, CNN_TENSORS), feeds, reports=[old])
    same, worse, larger = (
        report_on(tmp_path, model, other, feeds, thresholds=Thresholds(baseline=old), options=NO_LAYERS)
        for other in (qdq(model, feeds, CNN_TENSORS), qdq(model, feeds, CNN_TENSORS, {"w4": 1.04}), model)
    )
    assert (failed(same), same.warnings) == ([], ())
    assert failed(worse) == ["baseline sqnr of y", "baseline Error / spread of y"]
    assert failed(larger) == ["baseline size"]

    on_other_data = compare_files(*save(tmp_path, model, model)[:2], feeds[:8], thresholds=Thresholds(baseline=old))
    assert any("other samples" in warning for warning in on_other_data.warnings)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not a JSON report"),
        ("[]", "not a JSON report"),
        ('{"format": "calib-report", "version": 1, "comparison": {"outputs": 3}}', "not a JSON report"),
        ('{"format": "calib-report", "version": 99}', "version 99"),
    ],
)
def test_a_baseline_that_cannot_be_used_is_refused(tmp_path, rng, text, cause):
    (tmp_path / "old.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        compare_files(*save_cnn(tmp_path, rng), thresholds=Thresholds(baseline=tmp_path / "old.json"))


METRICS = """
def total(predictions):
    return sum(p.outputs["y"].sum() for p in predictions)

def distance(predictions):
    return max(abs(p.outputs["y"] - p.float_outputs["y"]).max() for p in predictions)

def undefined(predictions):
    return float("nan")

def broken(predictions):
    raise KeyError("boxes")
"""


def metric_failures(report):
    return [name for name in failed(report) if name.startswith("metric")]


@pytest.fixture
def with_metric(tmp_path):
    (tmp_path / "metrics.py").write_text(METRICS)
    halved = parse("g (float[1,8] x) => (float[1,8] y) <float half = {0.5}> { y = Mul(x, half) }")
    feeds = [{"x": np.full((1, 8), value, np.float32)} for value in (1, 2)]

    def gate(name, **limits):
        options = CompareOptions(metric=f"{tmp_path / 'metrics.py'}:{name}")
        return report_on(tmp_path, parse(PLAIN), halved, feeds, options=options, thresholds=Thresholds(**limits))

    return gate


def test_a_metric_scores_both_models_beside_the_defaults(with_metric):
    report = with_metric("total")
    assert (report.comparison.metric.float_value, report.comparison.metric.quantized_value) == (24, 12)
    assert set(failed(report)) == {"metric loss", "sqnr of y", "error of y"}
    assert metric_failures(with_metric("total", max_metric_loss=12)) == []
    assert metric_failures(with_metric("total", metric_bound=12.5)) == ["metric"]


def test_a_metric_may_count_errors_against_the_float_outputs(with_metric):
    assert metric_failures(with_metric("distance", metric_bound=1, metric_lower_is_better=True)) == []
    assert metric_failures(with_metric("distance", metric_bound=0.9, metric_lower_is_better=True)) == ["metric"]


def test_a_metric_that_gives_nan_fails_and_one_that_raises_is_bad_input(with_metric):
    assert metric_failures(with_metric("undefined")) == ["metric"]
    with pytest.raises(InputError, match="KeyError\\('boxes'\\)"):
        with_metric("broken")
    with pytest.raises(InputError, match="Did you mean 'total'"):
        with_metric("totl")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"thresholds": Thresholds(outputs={"Y": OutputThresholds(min_sqnr=1)})}, "Did you mean 'y'"),
        ({"thresholds": Thresholds(outputs={"y": OutputThresholds(ignore=True)})}, "every output"),
        ({"thresholds": Thresholds(max_drop=1)}, "no labels"),
        ({"thresholds": Thresholds(metric_bound=1)}, "no metric"),
        ({"options": CompareOptions(argmax_axis=2)}, "no output has an axis 2"),
        ({"options": CompareOptions(metric="missing.py:f")}, "no such Python file"),
        ({"machine": Machine(provider="Abacus")}, "no provider 'Abacus'"),
        ({"reports": ["report.pdf"]}, "no report format"),
    ],
)
def test_a_gate_that_cannot_be_applied_is_refused_before_any_model_runs(tmp_path, rng, settings, message):
    with pytest.raises(InputError, match=message):
        compare_files(*save_cnn(tmp_path, rng), progress=lambda *_: pytest.fail("work began"), **settings)


def test_models_with_other_outputs_are_refused(tmp_path, rng):
    with pytest.raises(InputError, match="its outputs are z, but the float model's are y"):
        report_on(tmp_path, parse(PLAIN), parse(PLAIN.replace("y)", "z)").replace("y =", "z =")), noise(rng, 1, 1, 8))


def test_an_ignored_output_is_reported_but_not_gated(tmp_path, rng):
    text = "g (float[1,8] x) => (float[1,8] y, float[1,8] z) { y = Identity(x)  z = Identity(x) }"
    pieces = tmp_path, parse(text), parse(text.replace("z = Identity", "z = Neg")), noise(rng, 6, 1, 8)
    assert "sqnr of z" in failed(report_on(*pieces))
    report = report_on(*pieces, thresholds=Thresholds(outputs={"z": OutputThresholds(ignore=True)}))
    assert (report.passed, report.comparison.outputs[1].cosine) == (True, pytest.approx(-1))


def test_strings_and_sequences_are_compared_and_traced(tmp_path, rng):
    text = """g (float[1,8] x) => (string[1] word, seq(float[1,3]) parts) {
        logits = MatMul(x, w)  shares = Softmax(logits)  best = ArgMax<axis=1, keepdims=0>(shares)
        word = ai.onnx.ml.LabelEncoder<keys_int64s=[0, 1, 2], values_strings=["a", "b", "c"]>(best)
        parts = SequenceConstruct(logits, shares)
    }"""
    w, imports = weights(rng, w=(8, 3))["w"], '"": 17, "ai.onnx.ml": 2'
    report = report_on(tmp_path, parse(text, imports, w=w), parse(text, imports, w=-w), noise(rng, 8, 1, 8))

    word, parts = report.comparison.outputs
    assert (word.agreement.percent, parts.values) == (0, 48)
    assert {"agreement of word", "sqnr of parts"} <= set(failed(report))
    assert report.comparison.ranked_layers[0].own_sqnr_db == pytest.approx(-6.02, abs=0.01)


def test_a_huge_model_is_run_in_turns_with_the_same_result(tmp_path, rng, monkeypatch):
    paths = save_cnn(tmp_path, rng)
    usual = compare_files(*paths, options=NO_LAYERS).comparison
    monkeypatch.setattr(runner, "_HUGE_BYTES", 0)
    monkeypatch.setattr(pair, "_HELD_BYTES", 5000)
    loaded_together, original = [], pair.ModelPair.result

    def watch(self, *arguments):
        loaded_together.append(self.reference.runner._session.loaded is not None)
        return original(self, *arguments)

    monkeypatch.setattr(pair.ModelPair, "result", watch)
    frugal = compare_files(*paths).comparison

    assert loaded_together == [False] * 16
    assert frugal.samples_sha256 == usual.samples_sha256
    assert frugal.outputs[0].sqnr_db == pytest.approx(usual.outputs[0].sqnr_db, abs=0.01)
    assert "too large" in frugal.layers_note


def test_a_cluster_gives_the_same_comparison(tmp_path, rng):
    distributed = pytest.importorskip("distributed")
    paths = save_cnn(tmp_path, rng)
    settings = {"n_workers": 1, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**settings, local_directory=str(tmp_path)) as cluster:
        spread = compare_files(*paths, options=NO_LAYERS, machine=Machine(scheduler=cluster.scheduler_address))
    assert spread.comparison.outputs == compare_files(*paths, options=NO_LAYERS, machine=Machine(1)).comparison.outputs
