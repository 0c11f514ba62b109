"""Numbers that real models compute."""

import numpy as np
import pytest

import calib
from graphs import filters, matrix, mlp, noise, normal, outputs, parse, quantized, residual_cnn, save, save_feeds, sqnr

EFFORTS = pytest.mark.parametrize("effort", ["fast", "default"])


@EFFORTS
@pytest.mark.parametrize("fill", [-np.inf, np.finfo(np.float32).min, -1e4])
def test_a_mask_sets_no_range(tmp_path, rng, fill, effort):
    text = """g (float[6,16] x) => (float[6,16] y) {
        q = MatMul(x, wq)
        k = Transpose(x)
        scores = MatMul(q, k)
        masked = Add(scores, causal)
        shares = Softmax(masked)
        y = MatMul(shares, x)
    }"""
    model = parse(text, wq=matrix(rng, 16, 16) / 4, causal=np.triu(np.full((6, 6), fill, np.float32), 1))

    result = quantized(tmp_path, model, noise(rng, 6, 16), effort=effort)

    result.assert_sound(30)
    assert set(result.forms.values()) == {"static"}


@pytest.mark.parametrize("activations", ["auto", "dynamic"])
def test_nan_that_the_model_drops_later(tmp_path, rng, activations):
    text = """g (float[6,16] x) => (float[6,16] y) <float zero = {0}> {
        mean = Div(x, counts)
        projected = MatMul(mean, w)
        valid = Greater(counts, zero)
        y = Where(valid, projected, zero)
    }"""
    model = parse(text, w=matrix(rng, 16, 16), counts=np.float32([[1], [2], [0], [3], [0], [1]]))

    result = quantized(tmp_path, model, noise(rng, 6, 16), activations=activations)

    result.assert_sound(30)
    assert result.forms["projected"] == {"auto": "static", "dynamic": "weights"}[activations]


@EFFORTS
def test_tensors_that_are_sometimes_or_always_empty(tmp_path, rng, effort):
    text = """g (float[N,16] x, float[0,16] none) => (float[M,16] y) {
        some = MatMul(x, w1)
        nothing = MatMul(none, w2)
        y = Concat<axis=0>(some, nothing)
    }"""
    feeds = [{"x": normal(rng, index % 3, 16), "none": normal(rng, 0, 16)} for index in range(24)]

    result = quantized(tmp_path, parse(text, w1=matrix(rng, 16, 16), w2=matrix(rng, 16, 16)), feeds, effort=effort)

    result.assert_sound(30)
    assert result.forms == {"some": "static", "nothing": "weights"}


@EFFORTS
@pytest.mark.parametrize("faintness", [0, 1e-9, 1e-30])
@pytest.mark.parametrize("per_tensor", [False, True])
def test_a_bias_survives_beside_dead_or_faint_weights(tmp_path, rng, faintness, per_tensor, effort):
    text = """g (float[1,4,6,6] x) => (float[1,6,6,6] y, float[1,6,6,6] z) {
        y = Conv(x, some, b)
        z = Conv(x, all, b)
    }"""
    weight = filters(rng, 6, 4, 1, 1)
    some = weight * np.float32([1, faintness] * 3).reshape(6, 1, 1, 1)
    model = parse(text, some=some, all=weight * np.float32(faintness), b=normal(rng, 6) + 2)

    result = quantized(tmp_path, model, noise(rng, 1, 4, 6, 6), per_tensor=per_tensor, effort=effort)

    result.assert_sound(35)
    assert result.forms["y"] == "static"


def test_shape_arithmetic_in_float_stays_exact(tmp_path, rng):
    text = """g (float[1,4,L] x) => (float[1,4,M] y) <float[3] zoom = {1, 1, 2.5}> {
        c = Conv(x, w1)
        dims = Shape(c)
        real = Cast<to=1>(dims)
        zoomed = Mul(real, zoom)
        sizes = Cast<to=7>(zoomed)
        longer = Resize(c, "", "", sizes)
        y = Conv(longer, w2)
    }"""
    feeds = [{"x": normal(rng, 1, 4, 250 + 7 * index)} for index in range(12)]

    result = quantized(tmp_path, parse(text, w1=filters(rng, 4, 4, 1), w2=filters(rng, 4, 4, 1)), feeds)

    result.assert_sound(28)


@EFFORTS
def test_small_values_beside_large_ones_in_one_output(tmp_path, rng, effort):
    text = """g (float[1,8,40] x) => (float[1,10,40] y) <float side = {500}> {
        raw_boxes = Conv(x, w1)
        boxes = Mul(raw_boxes, side)
        raw_scores = Conv(x, w2)
        scores = Sigmoid(raw_scores)
        y = Concat<axis=1>(boxes, scores)
    }"""
    model, feeds = parse(text, w1=filters(rng, 4, 8, 1), w2=filters(rng, 6, 8, 1)), noise(rng, 1, 8, 40)

    result = quantized(tmp_path, model, feeds, effort=effort)

    wanted, got = (outputs(path, feeds)[0].reshape(-1, 10, 40)[:, 4:] for path in (result.source, result.path))
    assert sqnr([wanted], [got]) > 30


@EFFORTS
@pytest.mark.parametrize(
    "normed",
    [
        "normed = LayerNormalization(x, gain, shift)",
        "scaled = Mul(x, gain)  normed = Add(shift, scaled)",
        "scaled = Mul(x, gain)  normed = LeakyRelu(scaled)",
        "wide = MatMul(x, diagonal)  moved = Add(wide, shift)  normed = Relu(moved)",
    ],
    ids=["layer-norm", "spelled-out", "unfoldable", "layer"],
)
def test_loud_channels_are_moved_into_the_weights(tmp_path, rng, normed, effort):
    gain = np.where(np.arange(32) % 11, 1, 80).astype(np.float32)
    text = f"g (float[16,32] x) => (float[16,8] y) {{ {normed}  y = MatMul(normed, w) }}"
    model = parse(text, gain=gain, diagonal=np.diag(gain), shift=normal(rng, 32), w=matrix(rng, 32, 8) / gain[:, None])
    feeds = noise(rng, 16, 32)

    result = quantized(tmp_path, model, feeds, effort=effort)

    result.assert_sound(28)
    assert result.forms["y"] == "static"
    assert result.tensors["normed"].balanced
    assert sum(node.op_type == "Mul" for node in result.model.graph.node) == normed.count("Mul(x, gain") + (
        "Leaky" in normed
    )


@pytest.mark.parametrize(
    "activation",
    [
        "a = Relu(c)",
        "r = Relu(c)  a = MaxPool<kernel_shape=[2,2], pads=[0,0,1,1]>(r)",
        "gate = HardSigmoid(c)  a = Mul(c, gate)",
    ],
)
def test_uneven_channels_between_convs_are_equalized(tmp_path, rng, activation):
    gain = np.geomspace(0.02, 2, 8, dtype=np.float32).reshape(8, 1, 1, 1)
    text = f"g (float[1,8,8,8] x) => (float[1,8,6,6] y) {{ c = Conv(x, w1)  {activation}  y = Conv<group=8>(a, w2) }}"
    model = parse(text, w1=filters(rng, 8, 8, 1, 1) * gain, w2=filters(rng, 8, 1, 3, 3) / gain)
    feeds = noise(rng, 1, 8, 8, 8)
    loose = calib.Thresholds(min_sqnr=0, limits={"variation": 0})

    plain = quantized(tmp_path, model, feeds, method="minmax", aim=1).sqnr()
    result = quantized(tmp_path, model, feeds, thresholds=loose)

    result.assert_sound(plain + 8)
    assert result.kernels["QLinearConv"] == 2


def test_the_mean_error_of_rounding_is_taken_out_of_the_bias(tmp_path, rng):
    text = "g (float[16,64] x) => (float[16,8] y, float[16,8] z) { y = Gemm(x, w1)  z = MatMul(x, w2) }"
    weight = matrix(rng, 64, 8)
    feeds = [{"x": feed["x"] / 8 + 4} for feed in noise(rng, 16, 64)]

    result = quantized(
        tmp_path, parse(text, w1=weight, w2=weight), feeds, effort="fast", method="minmax", scheme="qasymmu16"
    )

    errors = np.subtract(outputs(result.path, feeds), outputs(result.source, feeds)).reshape(2, -1, 8)
    corrected, uncorrected = np.abs(errors.mean(1)).max(1)
    assert corrected < uncorrected / 10


@pytest.mark.parametrize("position", range(5))
def test_an_outlier_sets_no_range_and_is_named_wherever_it_lands(tmp_path, rng, position):
    feeds = noise(rng, 1, 3, 8, 8, count=20)
    feeds[position]["x"] *= 300
    model, data = save(residual_cnn(rng), tmp_path), save_feeds(feeds, tmp_path / "data")

    report = calib.run(model, data, compare_options=calib.CompareOptions(layers="off"))

    assert report.passed
    assert report.quantization.outliers == (f"{position:04}.npz",)
    assert max(tensor.observed[1] for tensor in report.quantization.tensors) < 20


def test_samples_of_many_sizes_are_no_outliers(tmp_path, rng):
    feeds = [{"x": normal(rng, 1, 4, 32) * gain} for gain in np.geomspace(1, 1000, 24, dtype=np.float32)]

    assert quantized(tmp_path, mlp(rng), feeds).report.quantization.outliers == ()


def test_values_that_a_later_relu_discards_take_no_range(tmp_path, rng):
    text = """g (float[1,4,6,6] x) => (float[1,4,6,6] y) {
        c = Conv(x, w1, b)
        joined = Add(c, x)
        active = Relu(joined)
        y = Conv(active, w2)
    }"""
    model = parse(text, w1=filters(rng, 4, 4, 1, 1), b=np.float32([0, 0, 0, -200]), w2=filters(rng, 4, 4, 1, 1))

    result = quantized(tmp_path, model, noise(rng, 1, 4, 6, 6))

    result.assert_sound(30)
    assert result.forms["c"] == "static"
    assert result.tensors["c"].range[0] == -result.tensors["x"].observed[1]
