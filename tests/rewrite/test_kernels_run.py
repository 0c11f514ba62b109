"""The fusions that calib relies on. They change between releases of ONNX Runtime."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

import calib
from graphs import all_initializers, filters, matrix, mlp, noise, normal, outputs, parse, quantized, residual_cnn, sqnr

FLOAT_LAYERS = {"Conv", "FusedConv", "Gemm", "FusedGemm", "MatMul", "FusedMatMul"}


def test_a_residual_cnn_is_one_integer_region(tmp_path, rng):
    result = quantized(tmp_path, residual_cnn(rng), noise(rng, 1, 3, 8, 8))

    result.assert_sound(30)
    ran = result.kernels
    assert (ran["QLinearConv"], ran["QLinearAdd"], ran["QGemm"], ran["QuantizeLinear"]) == (3, 1, 1, 1)
    assert not ran.keys() & (FLOAT_LAYERS | {"Relu", "DequantizeLinear"})


def test_the_file_is_standard_qdq(tmp_path, rng):
    model = quantized(tmp_path, residual_cnn(rng), noise(rng, 1, 3, 8, 8)).model

    stored, makers = all_initializers(model.graph), {node.output[0]: node for node in model.graph.node}
    conv = next(node for node in model.graph.node if node.name == "c2_node")
    data, weight, bias = ([stored.get(name) for name in makers[value].input] for value in conv.input)
    assert (data[2].dtype, weight[0].dtype, bias[0].dtype) == (np.uint8, np.int8, np.int32)
    assert weight[1].shape == (8,)
    np.testing.assert_array_equal(bias[1], data[1] * weight[1])
    assert {node.domain for node in model.graph.node} == {""}


@pytest.mark.parametrize(("dims", "shape"), [("N", (5,)), ("2,3", (2, 3)), ("N,T", (2, 3))])
@pytest.mark.parametrize("activations", ["static", "dynamic", "per-sample", "per-row"])
def test_linear_layers_run_as_integer_kernels(tmp_path, rng, dims, shape, activations):
    result = quantized(tmp_path, mlp(rng, dims=dims), noise(rng, *shape, 32), activations=activations)

    result.assert_sound(33)
    assert set(result.forms.values()) == {activations}
    assert not result.kernels.keys() & FLOAT_LAYERS


@pytest.mark.parametrize("tail", ["y = Add(p, x)", "y = Relu(p)", "y = Add(p, rows)", "y = Mul(p, two)"])
@pytest.mark.parametrize("layer", ["MatMul", "Gemm"])
def test_no_reader_pulls_a_product_back_into_float(tmp_path, rng, layer, tail):
    text = f"g (float[4,16] x) => (float[4,16] y) {{ p = {layer}(x, w) {tail} }}"
    model = parse(text, w=matrix(rng, 16, 16), rows=normal(rng, 4, 16), two=np.float32(2))

    result = quantized(tmp_path, model, noise(rng, 4, 16))

    result.assert_sound(33)
    assert not result.kernels.keys() & FLOAT_LAYERS


@pytest.mark.parametrize("scheme", ["qasymmu8", "qsymms8"])
@pytest.mark.parametrize("clamp", ["Relu(c)", "Clip(c, zero, one)", "Clip(c, minus, one)"])
def test_a_clamp_never_keeps_a_conv_in_float(tmp_path, rng, clamp, scheme):
    text = f"g (float[1,4,6,6] x) => (float[1,4,6,6] y) {{ c = Conv(x, w1) r = {clamp} y = Conv(r, w2) }}"
    bounds = {"zero": np.float32(0), "one": np.float32(1), "minus": np.float32(-0.37)}
    model = parse(text, w1=filters(rng, 4, 4, 1, 1), w2=filters(rng, 4, 4, 1, 1), **bounds)

    result = quantized(tmp_path, model, noise(rng, 1, 4, 6, 6), scheme=scheme)

    result.assert_sound(28)
    assert result.kernels["QLinearConv"] == 2


@pytest.mark.parametrize("pattern", ["c2_node", "c2*", "?2_node"])
def test_an_excluded_layer_between_integer_ones_runs_in_float(tmp_path, rng, pattern):
    source = residual_cnn(rng)
    result = quantized(tmp_path, source, noise(rng, 1, 3, 8, 8), exclude=[pattern])

    result.assert_sound(30)
    assert (result.forms["c2"], result.reasons["c2"]) == ("float", "it is excluded")
    assert (result.kernels["QLinearConv"], result.kernels["Conv"] + result.kernels["FusedConv"]) == (2, 1)
    np.testing.assert_array_equal(all_initializers(result.model.graph)["w2"], all_initializers(source.graph)["w2"])


@pytest.mark.parametrize(("op_type", "kernel"), [("Add", "QLinearAdd"), ("gemm", "QGemm")])
def test_an_excluded_op_type_runs_in_float(tmp_path, rng, op_type, kernel):
    result = quantized(tmp_path, residual_cnn(rng), noise(rng, 1, 3, 8, 8), exclude=[op_type])

    assert (result.kernels["QLinearConv"], result.kernels[kernel]) == (3, 0)


@pytest.mark.parametrize("attributes", ["ceil_mode=1, count_include_pad=1", "dilations=[2,2]", "dilations=[1,1]"])
def test_average_pools_that_the_integer_kernel_gets_wrong_are_right(tmp_path, rng, attributes):
    text = f"""g (float[1,4,7,7] x) => (float[1,4,?,?] y) {{
        c = Conv(x, w1, b)
        pooled = AveragePool<kernel_shape=[2,2], strides=[2,2], {attributes}>(c)
        y = Conv(pooled, w2)
    }}"""
    model = parse(text, 19, w1=filters(rng, 4, 4, 1, 1), b=np.full(4, 3, np.float32), w2=filters(rng, 4, 4, 1, 1))

    quantized(tmp_path, model, noise(rng, 1, 4, 7, 7)).assert_sound(30)


@pytest.fixture
def saturating(tmp_path, rng):
    text = """g (float[1,6,8,6] x) => (float[1,4,6,4] y, float[1,6,8,5] z, float[1,4,6,4] odd)
        <int64[1] a = {0}, int64[1] b = {3}, int64[1] c = {1}> {
        y = Conv(x, w)
        z = MatMul(x, m)
        three = Slice(x, a, b, c)
        odd = Conv(three, v)
    }"""
    large = {
        name: rng.uniform(0.7, 1, shape).astype(np.float32)
        for name, shape in {"w": (4, 6, 3, 3), "m": (6, 5), "v": (4, 3, 3, 3)}.items()
    }
    feeds = [{"x": rng.uniform(0.7, 1, (1, 6, 8, 6)).astype(np.float32)} for _ in range(24)]
    result = quantized(tmp_path, parse(text, **large), feeds, thresholds=calib.Thresholds(min_sqnr=0))
    assert set(result.forms.values()) == {"static"}
    return result


def test_large_products_do_not_saturate_on_this_cpu(saturating):
    saturating.assert_sound(40)


@pytest.mark.skipif(not shutil.which("valgrind"), reason="valgrind hides VNNI from the process")
@pytest.mark.slow
def test_large_products_do_not_saturate_without_vnni(saturating, tmp_path):
    script = """if True:
        import sys, numpy as np, onnxruntime as ort
        np.savez(sys.argv[3], *ort.InferenceSession(sys.argv[1]).run(None, {"x": np.load(sys.argv[2])}))"""
    np.save(tmp_path / "x.npy", saturating.feeds[0]["x"])
    files = [saturating.path, tmp_path / "x.npy", tmp_path / "y.npz"]

    subprocess.run(["valgrind", "-q", "--tool=none", sys.executable, "-c", script, *files], check=True)

    got = [array.ravel() for array in np.load(files[2]).values()]
    assert sqnr(outputs(saturating.source, saturating.feeds[:1]), got) > 40
