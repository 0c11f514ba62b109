import numpy as np
import pytest

import calib
from calib.objective.intervals import decibels
from calib.search.noise import BROKEN, NoiseMeter
from graphs import filters, matrix, mlp, noise, normal, parse, quantized, residual_cnn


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


@pytest.mark.parametrize("effort", ["fast", "default", "max"])
def test_only_the_layer_at_fault_gives_way(tmp_path, fragile, effort):
    if effort == "fast":
        # Statistics of single channels cannot show that a layer reads their differences.
        assert quantized(tmp_path, *fragile, effort=effort).forms == dict.fromkeys("abc", "static")
        return
    result = quantized(tmp_path, *fragile, effort=effort)

    assert result.forms == {"a": "static", "b": "weights", "c": "static"}
    assert "it alone takes the outputs to" in result.reasons["b"]
    result.assert_sound(30)


def test_the_gates_thresholds_are_the_budget(tmp_path, fragile):
    def integer_layers(db):
        result = quantized(tmp_path, *fragile, thresholds=calib.Thresholds(min_sqnr=db))
        assert result.report.passed
        return sum(form in ("static", "dynamic") for form in result.forms.values())

    assert [integer_layers(db) for db in (5, 30, 44)] == [3, 2, 0]


def test_a_budget_that_nothing_useful_meets_fails_and_names_layers(tmp_path, rng):
    result = quantized(tmp_path, residual_cnn(rng), noise(rng, 1, 3, 8, 8), thresholds=calib.Thresholds(min_sqnr=90))

    assert not result.report.passed
    assert "No useful plan meets the budget" in result.report.quantization.failure
    assert "_node (" in result.report.quantization.failure
    assert set(result.forms.values()) != {"float"}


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


def test_coverage_ignores_speed_and_size_stores_every_weight(tmp_path, separable):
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


def noise_db(expected, actual):
    return decibels(1, NoiseMeter([{"y": array} for array in expected]).worst([{"y": array} for array in actual]))


def test_noise_is_judged_without_the_offset_that_a_softmax_ignores(rng):
    logits = normal(rng, 8, 4, 100)

    assert noise_db(logits - 100, logits - 100 + normal(rng, 8, 4, 100) / 10) == pytest.approx(20, abs=0.5)


def test_noise_in_small_values_is_not_hidden_by_large_ones(rng):
    both = normal(rng, 8, 1, 10, 50) * np.float32([600] * 4 + [1] * 6)[:, None]

    assert noise_db(both, both + normal(rng, *both.shape) / 10) == pytest.approx(20, abs=0.5)


@pytest.mark.parametrize("background", [0, 1e-6])
@pytest.mark.parametrize("top", [1, 1.0000001, 255])
def test_the_quiet_margin_of_a_mask_is_not_a_quantity_of_its_own(rng, top, background):
    mask = np.where(rng.random((8, 1, 40, 40)) < 0.3, top, background).astype(np.float32)
    mask[..., :8] = top / 1e4
    error = normal(rng, *mask.shape) * np.float32(top / 100)

    assert noise_db(mask, mask + error) == pytest.approx(decibels(mask.var(-1).mean(), error.var()), abs=0.5)


def test_probabilities_that_round_past_one_are_still_of_one_kind(rng):
    chances = np.tile(np.float32([1.0000001, 1e-4, 1e-4]), (8, 1, 1))

    assert noise_db(chances, chances + np.float32(1e-3)) > 50


def test_small_values_count_beside_large_ones_that_are_mostly_padding(rng):
    found = normal(rng, 8, 1, 100, 6) * np.float32([600] * 4 + [1] * 2)
    error = normal(rng, *found.shape) / 10
    found[:, :, 20:] = error[:, :, 20:] = 0

    assert noise_db(found, found + error) == pytest.approx(20, abs=1)


def test_a_new_nan_is_broken_and_an_unchanged_mask_is_not(rng):
    values = normal(rng, 2, 1, 20)
    masked = np.where(np.arange(20) < 5, -np.inf, values).astype(np.float32)

    assert noise_db(masked, masked) > 100
    assert noise_db(values, masked) == decibels(1, BROKEN)


@pytest.mark.parametrize(
    ("options", "form"),
    [({}, "dynamic"), ({"method": "mse"}, "static"), ({"ranges": {"x": (-6, 6)}}, "static")],
    ids=["default", "method", "range"],
)
def test_a_request_about_ranges_gets_the_form_that_has_them(tmp_path, rng, options, form):
    result = quantized(tmp_path, mlp(rng, 512), noise(rng, 1, 4, 512), effort="fast", **options)

    assert result.forms["first"] == form
