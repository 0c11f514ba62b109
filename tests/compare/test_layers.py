from types import SimpleNamespace

import numpy as np
import pytest
from onnx import numpy_helper

import calib
from calib.compare.layers import analysis, budget
from calib.compare.layers.draw import GatedSamples
from calib.compare.layers.ranking import clear_share
from calib.data.dataset import Dataset, Sample
from calib.objective.options import CompareOptions
from calib.objective.results import SampleComparison
from calib.objective.thresholds import Thresholds
from calib.runtime.session import RuntimeRefusal
from compare.pairs import (
    CNN_TENSORS,
    TRANSFORMER_TENSORS,
    cnn,
    copy,
    detector,
    noise,
    parse,
    qdq,
    report_on,
    run,
    transformer,
    weights,
)


def layers_of(report):
    return {layer.name: layer for layer in report.comparison.layers}


def sqnr(wanted, got):
    return 10 * np.log10(np.sum(np.square(wanted)) / np.sum(np.square(np.subtract(wanted, got))))


@pytest.mark.parametrize(
    ("make", "tensors", "spoil", "culprit"),
    [
        (cnn, CNN_TENSORS, {"w1": 8}, "c1_node"),
        (cnn, CNN_TENSORS, {"w2": 1.3}, "c2_node"),
        (cnn, CNN_TENSORS, {"w4": 0.5}, "y_node"),
        (cnn, CNN_TENSORS, {"r2": 40}, "c2_node"),
        (cnn, CNN_TENSORS, {"r1": 0.1}, "c1_node"),
        (cnn, CNN_TENSORS, {"x": 30}, "c1_node"),
        (transformer, TRANSFORMER_TENSORS, {"wk": 3}, "k_node"),
        (transformer, TRANSFORMER_TENSORS, {"wu": 0.5}, "up_node"),
        (transformer, TRANSFORMER_TENSORS, {"mixed": 0.05}, "mixed_node"),
        (transformer, TRANSFORMER_TENSORS, {"bent": 60}, "down_node"),
    ],
)
def test_the_layer_with_a_spoiled_scale_ranks_first(tmp_path, rng, make, tensors, spoil, culprit):
    model, feeds = make(rng, 6)
    sound = sqnr(*([run(one, feed)["y"] for feed in feeds] for one in (model, qdq(model, feeds, tensors))))
    limits = Thresholds(min_sqnr=float(sound) - 4)
    report = report_on(tmp_path, model, qdq(model, feeds, tensors, spoil), feeds, thresholds=limits)

    first, second, *_ = report.comparison.ranked_layers
    assert first.name == culprit
    assert first.harm_sqnr_db < second.harm_sqnr_db - 6
    assert report.outcome == "failed"
    assert ("--exclude", culprit) in [step.flags[:2] for step in report.next_steps]


def chain(rng):
    text = """g (float[1,8,8,8] x) => (float[1,8,8,8] y) {
        a = Conv(x, w1)  r = Tanh(a)  b = Conv(r, w2)  s = Tanh(b)  y = Conv(s, w3)
    }"""
    return parse(text, **weights(rng, w1=(8, 8, 1, 1), w2=(8, 8, 1, 1), w3=(8, 8, 1, 1))), noise(rng, 24, 1, 8, 8, 8)


@pytest.mark.parametrize("form", ["static", "dynamic"])
def test_a_layer_s_share_is_what_excluding_it_gains(tmp_path, rng, form):
    model, feeds = chain(rng)

    def quantized(*exclude):
        options = calib.Options(effort="fast", optimize="coverage", exclude=exclude, activations=form)
        judged = CompareOptions(layers="default", tasks={"y": "tensor"})
        job = {"evaluation": feeds[:16], "options": options, "compare_options": judged}
        return calib.run(model, feeds, tmp_path / "out.onnx", **job).comparison

    whole = quantized()

    assert len(whole.ranked_layers) == 3
    for layer in whole.ranked_layers:
        before, after = (one.tasks[0].figures[0].value for one in (whole, quantized(layer.name)))
        assert layer.error_share == pytest.approx(1 - 10 ** ((before - after) / 10), abs=0.1)


@pytest.mark.parametrize("count", [3, 8, 24])
def test_a_share_is_shown_only_where_it_stands_out_from_chance(rng, count):
    def shares(true_share):
        """Leaving a layer in float also changes how the later ones round, so part of the error is drawn anew."""
        own, kept, anew = rng.standard_normal((3, 200, count, 16))
        rest = (1 - true_share) ** 0.5 * np.stack([kept, 0.8 * kept + 0.6 * anew])
        before, after = (np.square(error).mean(-1) for error in (rest[0] + true_share**0.5 * own, rest[1]))
        loss = SimpleNamespace(worst=np.mean)
        return [clear_share(loss, *errors, [1] * count) for errors in zip(before, after, strict=True)]

    assert sum(share is not None for share in shares(0)) <= 4
    assert shares(0.9) == pytest.approx([0.9] * 200, abs=0.15)


def test_the_worst_samples_are_tried_but_stand_only_for_themselves():
    samples = Dataset([f"s{index}" for index in range(42)], lambda index: Sample(f"s{index}", {}))
    output = SimpleNamespace(worst_samples=[SampleComparison(f"s{index}", index, False) for index in (9, 5, 7)])

    drawn = [(sample.name, times) for sample, times in GatedSamples(samples, [output], is_passed=True).draw(6)]

    assert drawn[:2] == [("s5", 1), ("s7", 1)]
    assert [times for _, times in drawn[2:]] == [10] * 4


def test_a_convolution_that_runs_as_an_integer_product_is_counted_as_integer(tmp_path, rng):
    text = "g (float[1,16,8,8] x) => (float[1,16,8,8] y) { c = Conv(x, w)  y = Relu(c) }"
    model, options = parse(text, **weights(rng, w=(16, 16, 1, 1))), calib.Options(activations="dynamic", effort="fast")
    made = calib.run(model, noise(rng, 8, 1, 16, 8, 8), tmp_path / "out.onnx", options=options).comparison
    compared = calib.compare_files(model, tmp_path / "out.onnx", noise(rng, 2, 1, 16, 8, 8)).comparison

    for (layer,) in (made.layers, compared.layers):
        assert (layer.form, layer.integer, "MatMul" in layer.kernel) == ("dynamic", True, True)


def test_own_error_stays_with_its_layer_while_accumulated_error_flows_on(tmp_path, rng):
    text = "g (float[4,8] x) => (float[4,8] y) { a = MatMul(x, w1)  b = MatMul(a, w2)  t = Tanh(b)  y = MatMul(t, w3) }"
    stored, feeds = weights(rng, w1=(8, 8), w2=(8, 8), w3=(8, 8)), noise(rng, 4, 4, 8)
    model, spoiled = parse(text, **stored), parse(text, **stored | {"w2": stored["w2"] * np.float32(1.1)})

    report = report_on(tmp_path, model, spoiled, feeds, options=CompareOptions(tasks={"y": "tensor"}))

    first, middle, last = report.comparison.layers
    overall = sqnr([run(model, feed)["y"] for feed in feeds], [run(spoiled, feed)["y"] for feed in feeds])
    assert min(first.own_sqnr_db, first.accumulated_sqnr_db, last.own_sqnr_db) > 100
    assert middle.own_sqnr_db == pytest.approx(20, abs=0.01)
    assert middle.harm_sqnr_db == pytest.approx(report.comparison.tasks[0].figures[0].value, abs=0.01)
    assert last.accumulated_sqnr_db == pytest.approx(overall, abs=0.01)
    assert (first.rank, middle.rank, last.rank) == (None, 1, None)


def test_harm_is_not_the_same_as_own_error(tmp_path, rng):
    text = """g (float[4,8] x) => (float[4,8] y) <float faint = {0.001}> {
        main = MatMul(x, w1)  side = MatMul(x, w2)  bent = Tanh(side)  small = Mul(bent, faint)  y = Add(main, small)
    }"""
    stored = weights(rng, w1=(8, 8), w2=(8, 8))
    spoiled = parse(text, w1=stored["w1"] * np.float32(1.05), w2=stored["w2"] * np.float32(2))
    report = report_on(tmp_path, parse(text, **stored), spoiled, noise(rng, 4, 4, 8))

    assert [layer.name for layer in report.comparison.ranked_layers] == ["main_node", "side_node"]


def test_the_op_that_zeroes_a_slice_ranks_first_though_its_average_error_is_small(tmp_path, rng):
    model, feeds = detector(rng)
    first = report_on(tmp_path, model, qdq(model, feeds, ["y"]), feeds).comparison.ranked_layers[0]
    assert (first.op_type, first.harm_sqnr_db < 0) == ("Concat", True)
    assert first.own_sqnr_db > 40


def test_forms_kernels_and_times_are_those_that_ran(tmp_path, rng):
    model, feeds = cnn(rng, 4)
    comparison = report_on(tmp_path, model, qdq(model, feeds, ("x", "r1", "flat")), feeds).comparison

    assert [(layer.name, layer.form, layer.integer) for layer in comparison.layers] == [
        ("c1_node", "static", True),
        ("c2_node", "static", False),  # a Conv whose result is not quantized runs in float
        ("c3_node", "weights", False),
        ("y_node", "static", True),
    ]
    assert comparison.layers[0].kernel == "QLinearConv"
    assert all(layer.time_ms is not None for layer in comparison.layers)
    assert comparison.integer_layers == (2, 4)


@pytest.mark.parametrize(("tensor", "kept", "share"), [("x", 1, 0), ("x", 0.4, 0.6), ("a", 0.4, 0.6), ("y", 0.7, 0.4)])
def test_clipped_share_counts_values_past_the_range(tmp_path, tensor, kept, share):
    read = "a" if tensor == "a" else "x"
    model = parse(f"g (float[1,5] x) => (float[1,5] y) {{ a = Abs(x)  y = MatMul({read}, w) }}", w=np.eye(5, dtype="f"))
    feeds = [{"x": np.array([[0, 1, 2, 4, 4]], np.float32)}]
    (layer,) = report_on(tmp_path, model, qdq(model, feeds, [tensor], {tensor: kept}), feeds).comparison.layers
    assert layer.clipped_share == share


def test_operator_and_dynamic_forms_are_matched_despite_new_names(tmp_path, rng):
    text = "g (float[4,8] x) => (float[4,8] y) { a = MatMul(x, w1)  r = Relu(a)  y = MatMul(r, w2) }"
    stored = weights(rng, w1=(8, 8), w2=(8, 8))
    integers = {name: np.rint(values * 50).astype(np.int8) for name, values in stored.items()}
    other = parse(
        """g (float[4,8] x) => (float[4,8] y) <float sx = {0.03}, float sw = {0.02}, float sa = {0.015},
                                              uint8 middle = {128}, uint8 bottom = {0}, int8 none = {0}> {
            x_quantized = QuantizeLinear(x, sx, middle)
            a_quantized = QLinearMatMul(x_quantized, sx, middle, w1, sw, none, sa, bottom)
            real = DequantizeLinear(a_quantized, sa, bottom)
            again, scale, zero = DynamicQuantizeLinear(real)
            sums = MatMulInteger(again, w2, zero, none)  cast = Cast<to=1>(sums)
            both = Mul(scale, sw)  y = Mul(cast, both)
        }""",
        **integers,
    )
    first, second = report_on(tmp_path, parse(text, **stored), other, noise(rng, 4, 4, 8)).comparison.layers

    assert (first.form, first.kernel, second.form, second.integer) == ("static", "QLinearMatMul", "dynamic", True)
    assert 25 < first.own_sqnr_db < 45
    assert 25 < second.own_sqnr_db < 45


def test_a_layer_whose_result_was_renamed_is_measured_with_the_next(tmp_path, rng):
    text = "g (float[4,8] x) => (float[4,8] y) { a = MatMul(x, w1)  y = MatMul(a, w2) }"
    stored = weights(rng, w1=(8, 8), w2=(8, 8))
    other = parse(text.replace(" a ", " b ").replace("(a", "(b"), **stored | {"w1": -stored["w1"]})
    other.graph.node[0].name = "a_node"
    first, second = report_on(tmp_path, parse(text, **stored), other, noise(rng, 2, 4, 8)).comparison.layers

    assert (first.own_sqnr_db, first.measured_with, first.form) == (None, "y_node", "float")
    assert second.own_sqnr_db == pytest.approx(-6.02, abs=0.01)


def test_channels_rescaled_under_their_old_name_are_not_taken_for_error(tmp_path, rng):
    text = """g (float[4,8] x) => (float[4,8] y) {
        a = MatMul(x, w1)  r = Relu(a)  b = MatMul(r, w2)  c = MatMul(b, w3)  t = Tanh(c)  y = MatMul(t, w4)
    }"""
    w, gains = weights(rng, w1=(8, 8), w2=(8, 8), w3=(8, 8), w4=(8, 8)), np.geomspace(0.2, 5, 8, dtype="f")
    equalized = {"w1": w["w1"] * gains, "w2": w["w2"] / gains[:, None] * gains, "w3": w["w3"] / gains[:, None]}
    other = parse(text, **equalized, w4=w["w4"] * np.float32(1.01))
    comparison = report_on(tmp_path, parse(text, **w), other, noise(rng, 2, 4, 8)).comparison

    assert [layer.name for layer in comparison.ranked_layers] == ["y_node"]
    assert [layer.measured_with for layer in comparison.layers] == ["c_node", "c_node", None, None]


@pytest.mark.parametrize(
    ("spoil", "culprit"), [({"w1": 8}, "c1_node"), ({"other": 80}, "c1_node"), ({"w2": 2}, "c2_node")]
)
def test_blame_is_split_between_a_rescaled_layer_and_the_next(tmp_path, rng, spoil, culprit):
    text = """g (float[1,4,6,6] x) => (float[1,4,6,6] y) {
        c1 = Conv(x, w1)  r1 = Relu(c1)  c2 = Conv(r1, w2)  y = Conv(c2, w3)
    }"""
    w, feeds = weights(rng, w1=(4, 4, 1, 1), w2=(4, 4, 1, 1), w3=(4, 4, 1, 1)), noise(rng, 4, 1, 4, 6, 6)
    gains = np.array([1, 1.5, 2, 2.5], np.float32)[:, None, None]
    rescaled = w | {"w1": w["w1"] * gains[:, None], "w2": w["w2"] / gains}
    other = parse(text.replace("c1", "scaled").replace("r1", "other"), **rescaled)
    other.graph.node[0].name = "c1_node"
    report = report_on(tmp_path, parse(text, **w), qdq(other, feeds, ("x", "other", "c2"), spoil), feeds)

    assert report.comparison.ranked_layers[0].name == culprit
    assert (layers_of(report)["c1_node"].own_sqnr_db > 30) == (culprit == "c2_node")
    assert report.next_steps[1].flags.count("c1_node") == 1


def test_layers_in_a_loop_are_measured_with_it(tmp_path, rng):
    text = """g (float[4,8] x) => (float[4,8] y) <int64 turns = {2}, bool start = {1}> {
        y = Loop(turns, start, x) <body = step (int64 turn, bool go, float[4,8] state) => (bool on, float[4,8] next) {
            on = Identity(go)  next = MatMul(state, w)
        }>
    }"""
    integers = rng.integers(-2, 3, (8, 8), dtype=np.int8)
    stored = parse(text.replace("y = Loop", "w = Cast<to=1>(integers)  y = Loop"), integers=integers)
    report = report_on(tmp_path, parse(text, w=integers / np.float32(2)), stored, noise(rng, 2, 4, 8))

    inner, loop = report.comparison.layers
    assert (inner.op_type, inner.measured_with, loop.rank) == ("MatMul", "y_node", 1)
    assert not any("--exclude" in step.flags for step in report.next_steps)  # it would leave nothing to quantize


def test_unnamed_nodes_get_names_and_kernels(tmp_path, rng):
    model, feeds = cnn(rng, 2)
    for node in model.graph.node:
        node.ClearField("name")
    layers = layers_of(report_on(tmp_path, model, qdq(model, feeds, CNN_TENSORS, {"w2": 3}), feeds))

    convs = [layer for layer in layers.values() if layer.op_type == "Conv"]
    assert [(layer.kernel, layer.rank == 1) for layer in convs] == [("QLinearConv", i == 1) for i in range(3)]


def test_a_long_chain_is_probed_at_intervals(tmp_path, rng, monkeypatch):
    monkeypatch.setitem(budget.DEPTHS, "quick", budget.Depth(samples=1, probes=5, runs=20, products=0))
    nodes = " ".join(f"t{i + 1} = MatMul(t{i}, w{i})" for i in range(20))
    model = parse(
        f"g (float[2,4] t0) => (float[2,4] t20) {{ {nodes} }}", **{f"w{i}": np.eye(4, dtype="f") for i in range(20)}
    )
    spoiled = copy(model)
    spoiled.graph.initializer[9].CopyFrom(numpy_helper.from_array(2 * np.eye(4, dtype="f"), "w9"))
    feeds = [{"t0": feed["x"]} for feed in noise(rng, 2, 2, 4)]
    report = report_on(tmp_path, model, spoiled, feeds, options=CompareOptions(layers="quick"))

    assert sum(layer.own_sqnr_db is not None for layer in report.comparison.layers) == 5
    assert layers_of(report)["t10_node"].measured_with == report.comparison.ranked_layers[0].name == "t12_node"


def test_a_tight_budget_still_finds_the_culprit_and_says_what_it_left_out(tmp_path, rng, monkeypatch):
    monkeypatch.setitem(budget.DEPTHS, "quick", budget.Depth(samples=1, probes=64, runs=5, products=0))
    model, feeds = transformer(rng, 2)
    spoiled = qdq(model, feeds, TRANSFORMER_TENSORS, {"wv": 2})
    comparison = report_on(tmp_path, model, spoiled, feeds, options=CompareOptions(layers="quick")).comparison

    assert [layer.name for layer in comparison.ranked_layers] == ["v_node", "down_node"]
    assert "Harm to the outputs was measured for 2 of" in comparison.layers_note


def test_a_model_that_will_not_run_in_parts_is_still_gated(tmp_path, rng, monkeypatch):
    def refuse(*_):
        raise RuntimeRefusal("no such op")

    monkeypatch.setattr(analysis, "Tracer", refuse)
    model, feeds = cnn(rng, 32)
    report = report_on(tmp_path, model, qdq(model, feeds, CNN_TENSORS), feeds)

    assert report.passed
    assert "not measured, because ONNX Runtime will not run the model in parts" in report.comparison.layers_note
    assert layers_of(report)["c1_node"].kernel == "QLinearConv"
