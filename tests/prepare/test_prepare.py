from collections import Counter

import numpy as np
import onnx_ir as ir
import pytest

from calib.data.dataset import Sample
from calib.graph.files import load_model
from calib.prepare import prepared as preparing
from graphs import filters, matrix, noise, normal, outputs, parse, save, sqnr


def ops_after(tmp_path, model, feeds):
    """The op types in the prepared model, once it is shown to compute the same."""
    path = save(model, tmp_path)
    result = ir.to_proto(preparing.prepare(path, load_model(path)).model)
    assert sqnr(outputs(path, feeds), outputs(result, feeds, optimize=False)) > 100
    return Counter(node.op_type for node in result.graph.node)


def batch_norm(rng, channels):
    return {
        "g": normal(rng, channels),
        "o": normal(rng, channels),
        "m": normal(rng, channels),
        "v": np.exp(normal(rng, channels)),
    }


@pytest.mark.parametrize(
    ("layer", "weight", "shape"),
    [
        ("Conv<group=2>", (6, 2, 3, 3), (1, 4, 5, 5)),
        ("ConvTranspose<group=2>", (4, 3, 2, 2), (1, 4, 5, 5)),
        ("Gemm<transB=1>", (6, 4), (3, 4)),
        ("Gemm", (4, 6), (3, 4)),
    ],
)
def test_batch_norm_and_arithmetic_fold_into_the_layer_before(tmp_path, rng, layer, weight, shape):
    text = f"""g (float{list(shape)} x) => (float[{",".join("?" * len(shape))}] y) {{
        raw = {layer}(x, w)
        normed = BatchNormalization<epsilon=0.01>(raw, g, o, m, v)
        flipped = Sub(k, normed)
        scaled = Mul(k, flipped)
        y = Div(scaled, three)
    }}"""
    per_channel = normal(rng, 6, *[1] * (len(shape) - 2))
    model = parse(text, w=normal(rng, *weight), k=per_channel, three=np.float32(3), **batch_norm(rng, 6))

    assert ops_after(tmp_path, model, noise(rng, *shape)) == {layer.partition("<")[0]: 1}


@pytest.mark.parametrize(("pads", "left"), [(0, {}), (1, {"Add": 1})], ids=["unpadded", "padded"])
def test_arithmetic_folds_into_the_conv_after_as_far_as_padding_allows(tmp_path, rng, pads, left):
    text = f"""g (float[1,4,5,5] x) => (float[1,6,?,?] y) {{
        scaled = Mul(x, gain)
        shifted = Add(scaled, shift)
        y = Conv<group=2, pads=[{pads},{pads},{pads},{pads}]>(shifted, w)
    }}"""
    model = parse(text, gain=np.exp(normal(rng, 4, 1, 1)), shift=normal(rng, 4, 1, 1), w=filters(rng, 6, 2, 3, 3))

    assert ops_after(tmp_path, model, noise(rng, 1, 4, 5, 5)) == {"Conv": 1, **left}


def test_what_is_not_one_number_a_channel_is_not_folded(tmp_path, rng):
    text = """g (float[1,1,4,4] x) => (float[1,4,4,4] y) {
        widened = Mul(x, channels)
        raw = Conv(widened, w)
        y = Add(raw, columns)
    }"""
    model = parse(text, channels=normal(rng, 4, 1, 1), w=filters(rng, 4, 4, 1, 1), columns=normal(rng, 4))

    assert ops_after(tmp_path, model, noise(rng, 1, 1, 4, 4)) == {"Mul": 1, "Conv": 1, "Add": 1}


@pytest.mark.parametrize(
    "tail", ["p = Mul(x, c) y = Div(p, six)", "p = Div(c, six) y = Mul(p, x)", "p = Mul(c, x) y = Mul(sixth, p)"]
)
def test_a_spelled_out_hard_swish_is_joined(tmp_path, rng, tail):
    text = f"g (float[64] x) => (float[64] y) {{ a = Add(x, three) c = Clip(a, zero, six) {tail} }}"
    model = parse(text, three=np.float32(3), zero=np.float32(0), six=np.float32(6), sixth=np.float32(1 / 6))

    assert ops_after(tmp_path, model, [{"x": 4 * normal(rng, 64)}]) == {"HardSigmoid": 1, "Mul": 1}


def test_constant_arithmetic_is_folded_unless_it_grows(tmp_path, rng):
    text = """g (float[100,100] x) => (float[100,100] y) <int64[2] size = {100, 100}> {
        half = Constant<value_float=0.5>()
        turned = Transpose(w)
        weight = Mul(turned, half)
        wide = Expand(half, size)
        product = MatMul(x, weight)
        y = Add(product, wide)
    }"""

    ops = ops_after(tmp_path, parse(text, w=matrix(rng, 100, 100)), noise(rng, 100, 100, count=1))

    assert ops == {"Expand": 1, "MatMul": 1, "Add": 1}


@pytest.mark.parametrize("bias", ["b", "rows", "x"])
def test_a_gemm_is_left_plain(tmp_path, rng, bias):
    text = f"g (float[4,4] x) => (float[4,4] y) {{ y = Gemm<alpha=-2.0, beta=0.5, transA=1>(x, w, {bias}) }}"
    model = parse(text, w=matrix(rng, 4, 4), b=normal(rng, 1, 4), rows=normal(rng, 4, 1))

    ops = ops_after(tmp_path, model, noise(rng, 4, 4))

    assert (ops["Gemm"], ops["Transpose"], ops["Add"]) == (1, 1, bias != "b")


@pytest.mark.parametrize(("opset", "wanted"), [(9, 13), (13, 13), (18, 18)])
def test_the_opset_rises_only_as_far_as_needed(tmp_path, rng, opset, wanted):
    path = save(parse("g (float[2,4] x) => (float[2,4] y) { y = MatMul(x, w) }", opset, w=matrix(rng, 4, 4)), tmp_path)

    assert preparing.prepare(path, load_model(path)).model.opset_imports[""] == wanted


def test_a_simplification_that_changes_the_outputs_is_not_used(tmp_path, rng, monkeypatch):
    def spoil(editor):
        editor.model.graph.initializers["w"].const_value = ir.tensor(matrix(rng, 4, 4))

    monkeypatch.setattr(preparing, "fold_affine", spoil)
    path = save(parse("g (float[2,4] x) => (float[2,4] y) { y = MatMul(x, w) }", w=matrix(rng, 4, 4)), tmp_path)
    feeds = noise(rng, 2, 4)

    result = preparing.prepare_checked(path, load_model(path), Sample("first", feeds[0]))

    assert not result.simplified
    assert sqnr(outputs(path, feeds), outputs(ir.to_proto(result.model), feeds)) > 100
