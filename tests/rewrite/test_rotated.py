"""The rotated form: a product whose input's channels are mixed before they are rounded."""

import json

import numpy as np
import pytest

import calib
from calib.numerics.compensation import banded_hessian
from calib.numerics.rotation import Rotation
from graphs import filters, matrix, noise, normal, outputs, parse, quantized


def product(rng, channels=128):
    text = f"g (float[N,T,{channels}] x) => (float[N,T,512] y) {{ p = MatMul(x, w)  y = Add(p, b) }}"
    return parse(text, w=matrix(rng, channels, 512), b=normal(rng, 512))


def spiky(rng, channels=128, count=16):
    """Each row has one loud channel, and no gain can serve them all, since it is another in each."""
    feeds = noise(rng, 1, 64, channels, count=count)
    for feed in feeds:
        feed["x"][0, range(64), rng.integers(channels, size=64)] = 60
    return feeds


def test_it_loses_less_than_a_range_for_each_row_where_a_few_values_are_loud(tmp_path, rng):
    model, feeds = product(rng), spiky(rng)

    plain, rotated = (
        quantized(tmp_path, model, feeds, activations=a, name=f"{a}.onnx") for a in ("per-row", "rotated")
    )

    rotated.assert_sound(plain.sqnr() + 4)
    assert rotated.forms == {"p": "rotated"}
    assert rotated.kernels["DynamicQuantizeMatMul"] == 1
    assert not any("float16" in warning for warning in rotated.report.warnings)
    assert {node.domain for node in rotated.model.graph.node} == {""}


def test_the_search_takes_it_before_it_gives_up_an_integer_kernel(tmp_path, rng):
    result = quantized(tmp_path, product(rng), spiky(rng), aim=33)

    assert result.forms == {"p": "rotated"}


@pytest.mark.parametrize("attributes", ["", "<strides=[2,3], pads=[1,0,0,2]>"])
def test_a_pointwise_convolution_can_take_it(tmp_path, rng, attributes):
    text = f"g (float[N,48,H,W] x) => (float[N,8,h,w] y) {{ c = Conv{attributes}(x, k, b)  y = Relu(c) }}"
    model = parse(text, k=filters(rng, 8, 48, 1, 1), b=normal(rng, 8))

    result = quantized(tmp_path, model, noise(rng, 2, 48, 6, 7), activations="rotated")

    assert result.forms == {"c": "rotated"}
    result.assert_sound(35)


@pytest.mark.parametrize(
    ("body", "channels", "reason"),
    [("p = MatMul(x, w)  y = MatMul(p, w)", 32, "another node"), ("y = MatMul(x, w)", 40, "groups of 16")],
)
def test_a_layer_that_cannot_take_it_says_why(tmp_path, rng, body, channels, reason):
    text = f"g (float[N,{channels}] x) => (float[N,{channels}] y) {{ {body} }}"
    model = parse(text, w=matrix(rng, channels, channels))

    result = quantized(tmp_path, model, noise(rng, 4, channels), activations="rotated")

    assert result.forms["y"] == "weights"
    assert reason in result.reasons["y"]
    result.assert_sound(35)


@pytest.mark.parametrize("options", [{}, {"effort": "fast"}, {"weights": "int5"}], ids=str)
def test_its_plan_builds_the_same_bytes(tmp_path, rng, options):
    saving = {"save_plan": tmp_path / "plan.json"}
    result = quantized(
        tmp_path, product(rng, 352), spiky(rng, 352), activations="rotated", run_options=saving, **options
    )

    again = calib.quantize(result.source, plan=tmp_path / "plan.json", output=tmp_path / "again.onnx")

    result.assert_sound(24)
    assert again.path.read_bytes() == result.path.read_bytes()


@pytest.mark.parametrize("forms", [("rotated", "dynamic"), ("dynamic", "rotated")])
def test_a_rounding_is_dropped_when_an_edit_changes_the_basis(tmp_path, rng, forms):
    path = tmp_path / "plan.json"
    result = quantized(tmp_path, product(rng), spiky(rng), activations=forms[0], run_options={"save_plan": path})
    plan = json.loads(path.read_text())
    plan["layers"]["p_node"]["form"] = forms[1]
    path.write_text(json.dumps(plan))

    calib.quantize(result.source, plan=path, output=result.path)

    result.assert_sound(28)


def test_the_bands_of_a_rotated_hessian_are_those_of_rotated_inputs(rng):
    inputs, rotation = normal(rng, 50, 352), Rotation(rng.uniform(0.5, 2, 352).astype(np.float32))

    wanted = banded_hessian(rotation.of_inputs(inputs), 192)

    np.testing.assert_allclose(rotation.of_hessian(banded_hessian(inputs, 192)), wanted, atol=1e-3)


@pytest.mark.parametrize("options", [{"float_type": "float16"}, {"target": "web"}, {"target": "arm"}], ids=str)
def test_it_serves_other_targets_and_float_types(tmp_path, rng, options):
    result = quantized(tmp_path, product(rng), spiky(rng), activations="rotated", **options)

    assert result.forms == {"p": "rotated"}
    assert result.report.passed
    assert result.report.comparison.outputs[0].sqnr_db > 30


def test_it_takes_rows_of_any_rank_and_none_at_all(tmp_path, rng):
    text = """g (float[N,64] x) => (float[N,32] y, float[32] z) <int64[1] axes = {0}> {
        y = Gemm<transB=1>(x, w1)
        total = ReduceSum<keepdims=0>(x, axes)
        z = MatMul(total, w2)
    }"""
    model = parse(text, w1=matrix(rng, 32, 64), w2=matrix(rng, 64, 32))

    result = quantized(tmp_path, model, noise(rng, 8, 64), activations="rotated")

    assert set(result.forms.values()) == {"rotated"}
    result.assert_sound(35)
    assert [one.shape for one in outputs(result.path, [{"x": normal(rng, 0, 64)}])] == [(0,), (32,)]
