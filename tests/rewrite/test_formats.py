import json

import numpy as np
import onnx
import pytest

import calib
from calib.numerics.schemes import SCHEMES, Range
from graphs import (
    all_initializers,
    filters,
    interface,
    matrix,
    mlp,
    noise,
    normal,
    outputs,
    parse,
    quantized,
    residual_cnn,
    session,
    sqnr,
    unseen,
)


def input_parameters(model):
    stored = all_initializers(model.graph)
    node = next(node for node in model.graph.node if "x" in node.input)
    return stored[node.input[1]], stored[node.input[2]]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_runs_with_the_parameters_of_the_seen_range(tmp_path, rng, scheme):
    feeds = noise(rng, 1, 3, 8, 8)
    result = quantized(tmp_path, residual_cnn(rng), feeds, scheme=scheme.upper(), method="minmax")

    result.assert_sound()
    values = np.array([feed["x"] for feed in feeds])
    wanted = SCHEMES[scheme].parameters(Range(values.min(), values.max()))
    scale, zero_point = input_parameters(result.model)
    assert (scale, zero_point, zero_point.dtype) == (wanted.scale, wanted.zero_point, wanted.scheme.dtype)
    assert result.model.opset_import[0].version == (21 if "16" in scheme else 17)


def test_sixteen_bits_are_more_accurate_than_eight(tmp_path, rng):
    model, feeds = residual_cnn(rng), noise(rng, 1, 3, 8, 8)

    narrow, wide = (quantized(tmp_path, model, feeds, scheme=scheme).sqnr() for scheme in ("qasymmu8", "qsymm16"))

    assert wide > narrow + 1.5


def test_sixteen_bit_products_are_not_rounded_to_eight(tmp_path, rng):
    model = parse("g (float[4,32] x) => (float[4,32] y) { y = MatMul(x, w) }", w=np.eye(32, dtype=np.float32))

    assert quantized(tmp_path, model, noise(rng, 4, 32), scheme="qsymm16").sqnr() > 80


def test_a_given_range_is_used_as_it_is(tmp_path, rng):
    options = {"ranges": {"x": (-5.1, 20.4), "r2": (0, 25.5)}, "aim": 9}
    result = quantized(tmp_path, residual_cnn(rng), noise(rng, 1, 3, 8, 8), **options)

    assert input_parameters(result.model) == (np.float32(0.1), 51)
    assert result.tensors["r2"].scale == np.float32(0.1)


def test_per_tensor_leaves_one_scale_for_each_weight(tmp_path, rng):
    result = quantized(tmp_path, residual_cnn(rng), noise(rng, 1, 3, 8, 8), per_tensor=True)

    result.assert_sound()
    stored = all_initializers(result.model.graph)
    assert {stored[node.input[1]].size for node in result.model.graph.node if node.op_type == "DequantizeLinear"} == {1}


@pytest.mark.parametrize("make", [residual_cnn, mlp], ids=["cnn", "mlp"])
def test_quantized_io_takes_and_returns_integers(tmp_path, rng, make):
    feeds = noise(rng, *((1, 3, 8, 8) if make is residual_cnn else (1, 4, 32)))
    result, feeds = quantized(tmp_path, make(rng), feeds, io="quantized"), [*unseen(feeds)]

    assert interface(result.path) == [[("x", "tensor(uint8)")], [("y", "tensor(uint8)")]]
    onnx.checker.check_model(result.path, full_check=True)
    x, y = json.loads(session(result.path).get_modelmeta().custom_metadata_map["calib.quantized_io"]).values()
    codes = [{"x": np.clip(np.rint(f["x"] / x["scale"]) + x["zero_point"], 0, 255).astype(np.uint8)} for f in feeds]
    restored = (outputs(result.path, codes)[0].astype(np.float32) - y["zero_point"]) * y["scale"]
    measured = sqnr(outputs(result.source, feeds), [restored])
    assert measured > 30
    assert result.report.comparison.outputs[0].sqnr_db == pytest.approx(measured, abs=0.2)


@pytest.mark.parametrize("block_size", [16, 128])
@pytest.mark.parametrize(
    "body",
    ["p = MatMul(x, w) y = Add(p, b)", "y = Gemm(x, w, b)", "y = Gemm<transB=1>(x, t, b)", "y = MatMul(x, w)"],
)
def test_int4_runs_as_matmul_n_bits(tmp_path, rng, body, block_size):
    weight = matrix(rng, 200, 96)
    model = parse(f"g (float[N,200] x) => (float[N,96] y) {{ {body} }}", w=weight, t=weight.T, b=normal(rng, 96))

    result = quantized(tmp_path, model, noise(rng, 8, 200), weights="int4", block_size=block_size)

    result.assert_sound(18)
    assert result.kernels["MatMulNBits"] == 1
    assert result.path.stat().st_size < weight.nbytes / 4.5


def test_int4_corrects_the_mean_error_of_a_product_with_no_bias(tmp_path, rng):
    model = parse("g (float[N,64] x) => (float[N,16] y) { y = MatMul(x, w) }", w=matrix(rng, 64, 16))
    feeds = [{"x": feed["x"] / 10 + 1} for feed in noise(rng, 8, 64)]

    quantized(tmp_path, model, feeds, weights="int4", effort="fast").assert_sound(33)


def per_sample_reference(x, weight, scales, bias, product):
    results = []
    for item in x:
        low, high = min(item.min(), np.float32(0)), max(item.max(), np.float32(0))
        scale = (high - low) / np.float32(255) or np.float32(1)
        zero_point = np.rint(-low / scale)
        codes = np.clip(np.rint(item / scale) + zero_point, 0, 255)
        results.append(product((codes - zero_point).astype(np.int64), weight) * scale * scales + bias)
    return np.array(results)


def convolve(item, weight):
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(item, [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2))
    return np.einsum("chwij,ocij->ohw", windows, weight)


@pytest.mark.parametrize(
    ("body", "shape", "weight_shape", "product"),
    [
        ("y = Conv<pads=[1,1,1,1]>(x, w, b)", (4, 5, 5), (6, 4, 3, 3), convolve),
        ("y = Gemm<transB=1>(x, w, b)", (9,), (6, 9), lambda item, weight: item @ weight.T),
        ("p = MatMul(x, w) y = Add(p, b)", (3, 9), (9, 6), np.matmul),
        ("s = Shape(x) r = Squeeze(x) h = Reshape(r, s) p = MatMul(h, w) y = Add(p, b)", (3, 9), (9, 6), np.matmul),
    ],
    ids=["conv", "gemm", "matmul", "reshaped"],
)
def test_per_sample_matches_numpy_whatever_the_batch_mates(tmp_path, rng, body, shape, weight_shape, product):
    dims = ",".join(map(str, shape))
    text = f"g (float[N,{dims}] x) => (float[N,{','.join('?' * len(shape))}] y) {{ {body} }}"
    model = parse(text, w=filters(rng, *weight_shape), b=normal(rng, 6))
    result = quantized(tmp_path, model, noise(rng, 2, *shape), activations="per-sample")
    item = normal(rng, *shape)
    batch = np.stack([item, 1000 * normal(rng, *shape), 0 * item, 0 * item + 7, np.abs(item)])

    together, alone = (session(result.path).run(None, {"x": x})[0] for x in (batch, batch[:1]))

    stored = all_initializers(result.model.graph)
    weight = stored["w_q"].astype(np.int64) - (128 if stored["w_q"].dtype == np.uint8 else 0)
    scales, bias = (
        next(array for name, array in stored.items() if name.startswith(kind)) for kind in ("scale", "bias")
    )
    np.testing.assert_allclose(
        together, per_sample_reference(batch, weight, scales, bias, product), rtol=1e-5, atol=1e-5
    )
    np.testing.assert_array_equal(together[0], alone[0])
    assert {node.domain for node in result.model.graph.node} == {""}


def test_dynamic_follows_inputs_far_outside_the_calibrated_range(tmp_path, rng):
    result = quantized(tmp_path, residual_cnn(rng), noise(rng, 1, 3, 8, 8), activations="dynamic")

    assert result.kernels["ConvInteger"] == 3
    assert result.sqnr([{"x": 100 * normal(rng, 2, 3, 8, 8)}]) > 28


def test_rules_apply_in_order_and_those_that_fail_are_reported(tmp_path, rng):
    rules = [
        calib.Rule("Conv", activations="dynamic"),
        calib.Rule("c2*", activations="static", scheme="qasymmu16"),
        calib.Rule("c3_node", weights="int4"),
        calib.Rule("Gemm", exclude=True),
        calib.Rule("c9_node", per_tensor=True),
    ]

    result = quantized(tmp_path, residual_cnn(rng), noise(rng, 1, 3, 8, 8), rules=rules)

    result.assert_sound()
    assert result.forms == {"c1": "dynamic", "c2": "static", "c3": "dynamic", "y": "float"}
    assert result.tensors["r2"].dtype == "uint16"
    unmatched, unmet = result.report.quantization.notes
    assert "'c9_node' matches nothing" in unmatched
    assert "c3_node cannot follow weights = int4" in unmet


def test_the_report_has_each_batchs_parameters_and_their_spread(tmp_path, rng):
    feeds = [{"x": np.linspace(-1, 3, 32, dtype=np.float32).reshape(1, 1, 32) * gain} for gain in (1, 2, 4)]

    tensor = quantized(tmp_path, mlp(rng), feeds, method="minmax").tensors["x"]

    assert (tensor.batches.min, tensor.batches.max) == ((-1, -2, -4), (3, 6, 12))
    assert tensor.batches.scale == tuple(np.float32([4 / 255, 8 / 255, 16 / 255]))
    assert (tensor.batches.zero_point, tensor.scale_spread) == ((64, 64, 64), 4)
    assert tensor.static_cost_db == pytest.approx(10 * np.log10(16 / 7))
