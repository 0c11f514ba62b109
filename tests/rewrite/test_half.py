import json

import numpy as np
import onnx
import pytest

import calib
from calib.graph.files import load_model
from calib.runtime.half import HalfSimulation
from calib.runtime.session import Session
from graphs import (
    all_initializers,
    interface,
    matrix,
    mlp,
    noise,
    parse,
    quantized,
    residual_cnn,
    save,
    sqnr,
)


def on_a_gpu(result):
    """The SQNR with float16's rounding and overflow."""
    runs = Session(result.source), HalfSimulation(load_model(result.path))
    wanted, got = ([np.ravel(v) for feed in result.feeds for v in run.run(feed).values()] for run in runs)
    return sqnr([np.concatenate(wanted)], [np.concatenate(got)])


def result_types(result):
    graph = onnx.shape_inference.infer_shapes(result.model, strict_mode=True).graph
    types = {info.name: info.type.tensor_type.elem_type for info in (*graph.value_info, *graph.output)}
    return {
        node.name.removesuffix("_node"): onnx.helper.tensor_dtype_to_np_dtype(types[node.output[0]]).name
        for node in graph.node
    }


def assert_right(result, least_db):
    onnx.checker.check_model(result.path, full_check=True)
    assert interface(result.path) == interface(result.source)
    assert on_a_gpu(result) > least_db


def with_a_norm(rng, dtype=np.float32, name="float"):
    text = f"""g ({name}[N,64] x) => ({name}[N,16] y) {{
        h = MatMul(x, w1)
        square = Pow(h, two)
        mean = ReduceMean<axes=[-1]>(square)
        lifted = Add(mean, eps)
        root = Sqrt(lifted)
        normed = Div(h, root)
        p = MatMul(normed, w2)
        y = Tanh(p)
    }}"""
    weights = {"w1": 200 * matrix(rng, 64, 64), "w2": matrix(rng, 64, 16), "two": 2, "eps": 1e-6}
    return parse(text, **{key: np.asarray(array, dtype) for key, array in weights.items()})


def test_a_norm_that_squares_800_stays_in_float32_while_the_rest_is_halved(tmp_path, rng):
    result = quantized(tmp_path, with_a_norm(rng), noise(rng, 4, 64), weights="float16")

    assert_right(result, 55)
    assert result.report.passed
    types = result_types(result)
    assert [types[name] for name in ("h", "square", "normed", "p", "y")] == [
        "float16",
        *["float32"] * 2,
        *["float16"] * 2,
    ]
    assert result.path.stat().st_size < 0.55 * result.source.stat().st_size


def blindly_halved(rng):
    model = with_a_norm(rng, np.float16, "float16")
    graph = model.graph
    graph.node[0].input[0], graph.node[-1].output[0] = "narrow", "wide"
    graph.node.insert(0, onnx.helper.make_node("Cast", ["x"], ["narrow"], to=onnx.TensorProto.FLOAT16))
    graph.node.append(onnx.helper.make_node("Cast", ["wide"], ["y"], to=onnx.TensorProto.FLOAT))
    for port in (*graph.input, *graph.output):
        port.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return model


def test_the_gate_fails_a_blind_conversion_that_the_cpu_hides(tmp_path, rng):
    source = save(with_a_norm(np.random.default_rng(1)), tmp_path)
    blind, feeds = save(blindly_halved(np.random.default_rng(1)), tmp_path, "blind.onnx"), noise(rng, 4, 64)

    report = calib.compare_files(source, blind, feeds)

    assert sqnr(Session(source).run(feeds[0]).values(), Session(blind).run(feeds[0]).values()) > 50
    assert not report.passed


@pytest.mark.parametrize("target", ["cpu", "tensorrt", "qnn", "openvino", "web"])
@pytest.mark.parametrize("options", [{"float_type": "float16", "exclude": ["c2*"]}, {"weights": "float16"}])
def test_every_target_takes_float16(tmp_path, rng, target, options):
    result = quantized(tmp_path, residual_cnn(rng), noise(rng, 1, 3, 8, 8), target=target, effort="fast", **options)

    assert_right(result, 28 if "exclude" in options else 55)
    assert calib.check_target(result.path, target).breaches == ()
    assert result_types(result)["c2"] == ("float32" if "exclude" in options else "float16")


def test_tensorrt_gets_no_cast_between_a_layer_and_its_quantizers(tmp_path, rng):
    result = quantized(
        tmp_path, residual_cnn(rng), noise(rng, 1, 3, 8, 8), target="tensorrt", float_type="float16", method="minmax"
    )

    assert_right(result, 28)
    assert sum(node.op_type == "Cast" for node in result.model.graph.node) == 2


def test_integer_kernels_still_run_beside_float16(tmp_path, rng):
    result = quantized(tmp_path, residual_cnn(rng), noise(rng, 1, 3, 8, 8), float_type="float16")

    assert (result.kernels["QLinearConv"], result.kernels["QLinearAdd"]) == (3, 1)


def test_int4_gets_float16_scales(tmp_path, rng):
    result = quantized(tmp_path, mlp(rng), noise(rng, 1, 4, 32), weights="int4", float_type="float16")

    assert_right(result, 17)
    assert "float32" not in {array.dtype.name for array in all_initializers(result.model.graph).values()}


@pytest.mark.parametrize(
    ("body", "kept"),
    [
        ("m = Mul(x, huge) s = Add(p, m) y = Softmax(s)", "s"),
        ("e = Sigmoid(p) y = Log(e)", "e"),
        ("m = Mul(p, big) y = Div(m, big)", "m"),
        ("a = Mul(p, p) b = Add(a, tiny) y = Div(p, b)", "b"),
        ("y = Add(p, offset)", "y"),
    ],
    ids=["mask", "log", "overflow", "square", "offset"],
)
def test_what_float16_cannot_hold_stays_in_float32(tmp_path, rng, body, kept):
    text = f"g (float[N,16] x) => (float[N,16] y) {{ p = MatMul(x, w) {body} }}"
    numbers = {"huge": -1e30, "big": 3e4, "tiny": 1e-12, "offset": 1013}
    model = parse(text, w=matrix(rng, 16, 16), **{name: np.float32(number) for name, number in numbers.items()})

    result = quantized(tmp_path, model, noise(rng, 4, 16), weights="float16", effort="fast")

    assert result_types(result)[kept] == "float32"
    assert result_types(result)["p"] == "float16"
    assert np.isfinite(on_a_gpu(result))


def test_a_node_whose_rounding_is_measured_to_do_harm_stays_in_float32(tmp_path, rng):
    text = """g (float[N,16] x) => (float[N,16] y) {
        p = MatMul(x, w1)  up = Add(p, lift)  down = Sub(up, lift)  y = MatMul(down, w2)
    }"""
    model = parse(text, w1=matrix(rng, 16, 16), w2=matrix(rng, 16, 16), lift=np.float32(4000))

    result = quantized(tmp_path, model, noise(rng, 4, 16), weights="float16")

    assert_right(result, 55)
    assert [result_types(result)[name] for name in ("p", "up")] == ["float16", "float32"]


def test_layers_inside_a_branch_are_halved_behind_the_same_types(tmp_path, rng):
    text = """g (float[N,16] x) => (float[N,16] y) {
        top = ReduceMax<keepdims=0>(x)  is_high = Greater(top, two)  h = MatMul(x, w1)
        y = If(is_high) <then_branch = a () => (float[N,16] u) { u = MatMul(h, w2) },
                         else_branch = b () => (float[N,16] v) { v = Relu(h) }>
    }"""
    model = parse(text, w1=matrix(rng, 16, 16), w2=matrix(rng, 16, 16), two=np.float32(2))

    result = quantized(tmp_path, model, noise(rng, 2, 16), weights="float16")

    assert_right(result, 55)
    assert {array.dtype.name for array in all_initializers(result.model.graph).values() if array.size > 1} == {
        "float16"
    }


def test_a_saved_plan_gives_the_same_bytes_and_can_be_edited(tmp_path, rng):
    plan = tmp_path / "plan.json"
    result = quantized(
        tmp_path, with_a_norm(rng), noise(rng, 4, 64), weights="float16", run_options={"save_plan": plan}
    )
    written, stored = result.path.read_bytes(), json.loads(plan.read_text())

    assert calib.quantize(result.source, output=result.path, plan=plan).path.read_bytes() == written
    plan.write_text(json.dumps(stored | {"float32_nodes": stored["float32_nodes"] | {"y_node": ""}}))
    calib.quantize(result.source, output=result.path, plan=plan)
    assert result_types(result)["y"] == "float32"
