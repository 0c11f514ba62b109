from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import calib
from calib.graph.edit import Editor
from calib.numerics.rounding import Format, round_matrix
from calib.rewrite.expansion import Expander
from graphs import filters, kernels, matrix, mlp, noise, normal, outputs, parse, quantized, residual_cnn, sqnr

EXPANDING = {"BitShift", "GatherElements", "Round"}
FLOAT4 = tuple(sorted(sign * size / 6 for sign in (-1, 1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)))


@pytest.mark.parametrize(("block", "columns"), [(32, 96), (32, 75), (64, 128)])
@pytest.mark.parametrize(("bits", "levels"), [*((bits, None) for bits in range(2, 8)), (4, FLOAT4)])
def test_the_nodes_give_the_integers_that_rounding_aimed_at(rng, bits, levels, block, columns):
    rounded = round_matrix(normal(rng, 40, columns) ** 3, Format(bits, block, True, levels), None)
    model = ir.Model(ir.Graph([], [], nodes=[], opset_imports={"": 13}, name="g"), ir_version=7)

    model.graph.outputs.append(Expander(Editor(model)).rows(model.graph, rounded))

    model.graph.outputs[0].type = ir.TensorType(ir.DataType.INT8)
    np.testing.assert_array_equal(outputs(ir.to_proto(model), [{}], optimize=False)[0], rounded.integers().ravel())
    assert model.graph.initializers["codes"].const_value.nbytes == rounded.picks.size * block * bits // 8


def table(rng):
    text = "g (int64[N,T] x) => (float[N,T,64] y) { rows = Gather(table, x)  y = Tanh(rows) }"
    return parse(text, table=normal(rng, 200, 64)), [{"x": rng.integers(200, size=(1, 16))} for _ in range(8)]


def in_branches(rng):
    text = """g (float[N,64] x) => (float[N,64] y) {
        total = ReduceSum<keepdims=0>(x)  up = Greater(total, zero)
        y = If(up) <then_branch = a () => (float[N,64] p) { h = MatMul(x, shared)  p = MatMul(h, own) },
                    else_branch = b () => (float[N,64] q) { q = MatMul(x, shared) }>
    }"""
    return parse(text, shared=matrix(rng, 64, 64), own=matrix(rng, 64, 64), zero=np.float32(0)), noise(rng, 4, 64)


def shared(rng):
    text = "g (float[N,64] x) => (float[N,64] y) { h = MatMul(x, w)  r = Relu(h)  y = MatMul(r, w) }"
    return parse(text, w=matrix(rng, 64, 64)), noise(rng, 4, 64)


def transposed_conv(rng):
    text = "g (float[1,32,4,4] x) => (float[1,24,6,6] y) { y = ConvTranspose(x, w) }"
    return parse(text, w=filters(rng, 32, 24, 3, 3)), noise(rng, 1, 32, 4, 4, count=8)


def lstm(rng):
    text = "g (float[T,1,64] x) => (float[T,1,1,32] y) { y = LSTM<hidden_size=32>(x, w, r) }"
    return parse(text, w=normal(rng, 1, 128, 64) / 8, r=normal(rng, 1, 128, 32) / 8), noise(rng, 6, 1, 64, count=8)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda rng: (residual_cnn(rng, 32), noise(rng, 1, 3, 8, 8)), {"activations": "static"}),
        (lambda rng: (residual_cnn(rng, 33), noise(rng, 1, 3, 8, 8)), {"activations": "dynamic", "target": "arm"}),
        (lambda rng: (mlp(rng, 64), noise(rng, 1, 8, 64)), {"activations": "dynamic", "target": "web"}),
        (lambda rng: (mlp(rng, 64), noise(rng, 1, 8, 64)), {"activations": "static", "per_tensor": True}),
        (shared, {"activations": "dynamic"}),
        (table, {}),
        (in_branches, {"activations": "dynamic"}),
        (transposed_conv, {}),
        (lstm, {"activations": "dynamic"}),
    ],
    ids=["static-cnn", "odd-cnn", "dynamic-mlp", "per-tensor", "shared", "table", "branches", "conv-transpose", "lstm"],
)
def test_expanded_weights_fold_and_leave_the_kernels_of_int8(tmp_path, rng, make, options):
    model, feeds = make(rng)

    plain, narrow = (
        quantized(tmp_path, model, feeds, name=f"{weights}.onnx", weights=weights, effort="fast", **options)
        for weights in ("int8", "int5")
    )

    narrow.assert_sound(20)
    assert {node.op_type for node in onnx.load(narrow.path).graph.node} >= EXPANDING
    assert narrow.kernels == plain.kernels + Counter({"Add": make is table})  # which puts a table's mean row back
    assert not narrow.kernels.keys() & EXPANDING


def test_a_table_loses_no_bits_to_its_mean_row_and_its_frequent_rows_keep_eight(tmp_path, rng):
    text = "g (int64[N] x) => (float[N,64] y) { y = Gather(table, x) }"
    model, plan = parse(text, table=normal(rng, 640, 64) + 10 * normal(rng, 64)), tmp_path / "plan.json"
    feeds = [{"x": np.concatenate([[3, 7, -1], rng.integers(640, size=5)])} for _ in range(24)]

    result = quantized(tmp_path, model, feeds, weights="int3", run_options={"save_plan": plan})
    again = calib.quantize(result.source, output=tmp_path / "again.onnx", plan=plan)

    wanted, got = (outputs(path, [{"x": np.arange(640)}])[0].reshape(640, 64) for path in (result.source, again.path))
    errors = np.sqrt(np.mean((wanted - got) ** 2, 1))
    assert errors[[3, 7, -1]].max() < 0.02 < 0.1 < np.median(errors) < 0.2
    assert not result.kernels.keys() & {*EXPANDING, "ScatterND"}


def test_a_bias_that_would_overflow_coarsens_expanded_rows_too(tmp_path, rng):
    weights = filters(rng, 8, 32, 3, 3) * np.float32([1e-7, 1] * 4)[:, None, None, None]
    model = parse("g (float[1,32,4,4] x) => (float[1,8,2,2] y) { y = Conv(x, w, b) }", w=weights, b=normal(rng, 8) + 4)

    result = quantized(tmp_path, model, noise(rng, 1, 32, 4, 4), weights="int6", activations="static", effort="fast")

    result.assert_sound(30)
    assert kernels(result.path)["QLinearConv"] == 1


@pytest.mark.parametrize("target", ["webgpu", "openvino", "tensorrt", "qnn"])
def test_a_target_without_use_for_expansion_refuses_it(tmp_path, rng, target):
    with pytest.raises(calib.InputError, match=f"{target} does not accept int3"):
        quantized(tmp_path, mlp(rng), noise(rng, 1, 8, 32), weights="int3", target=target)


@pytest.mark.parametrize("weights", ["int3", "int4"])
def test_a_plan_repeats_the_searched_scales_and_an_edit_rounds_anew(tmp_path, rng, weights):
    gains = np.exp(2 * normal(rng, 64))  # uneven enough for a rotation
    model = parse("g (float[N,64] x) => (float[N,48] y) { y = MatMul(x, w) }", w=matrix(rng, 64, 48) / gains[:, None])
    feeds, plan = [{"x": feed["x"] * gains} for feed in noise(rng, 16, 64)], tmp_path / "plan.json"
    first = quantized(tmp_path, model, feeds, weights=weights, activations="dynamic", run_options={"save_plan": plan})

    again = calib.quantize(first.source, output=tmp_path / "again.onnx", plan=plan)
    plan.write_text(plan.read_text().replace(f'"weights": "{weights}"', '"weights": "int6"'))
    edited = calib.quantize(first.source, output=tmp_path / "edited.onnx", plan=plan)

    np.testing.assert_array_equal(outputs(again.path, feeds), outputs(first.path, feeds))
    assert ('"gains"' in plan.read_text()) == (weights == "int4")
    assert kernels(edited.path) and sqnr(outputs(first.path, feeds), outputs(edited.path, feeds)) < 100
