from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

import calib
from calib.plan.file import load_plan, save_plan
from calib.prepare import prepared
from calib.runtime.session import Session
from graphs import filters, matrix, noise, normal, parse, quantized, session

VENDOR = ', "com.microsoft": 1'


def unfused_ops(model, feed):
    """The ops of the prepared model, which must compute the same as the model does."""
    result = prepared.prepare("model.onnx", ir.from_proto(model))
    for wanted, got in zip(session(model).run(None, feed), Session(result.model).run(feed).values(), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4)
    return {node.op_type for node in result.model.graph}


@pytest.fixture(autouse=True)
def in_memory(monkeypatch):
    monkeypatch.setattr(prepared, "model_files", lambda path, loaded: [path])


@pytest.mark.parametrize(
    ("equation", "shape", "weight", "is_dense"),
    [
        ("abc,cd->abd", (2, 3, 4), (4, 5), True),
        ("abc,cde->abde", (2, 3, 4), (4, 5, 6), True),
        ("abcd,cde->abe", (2, 3, 4, 5), (4, 5, 6), True),
        ("abcd,edb->eac", (2, 3, 4, 5), (6, 5, 3), True),
        ("...cd, cdef -> ...ef", (2, 3, 4, 5), (4, 5, 6, 7), True),
        ("c,cd->d", (4,), (4, 5), True),
        ("abc,bcd->abd", (2, 3, 4), (3, 4, 5), False),
        ("abc,cd->ad", (2, 3, 4), (4, 5), False),
        ("aac,cd->ad", (3, 3, 4), (4, 5), False),
        ("ab,bc", (3, 4), (4, 5), False),
    ],
)
@pytest.mark.parametrize("weight_first", [False, True])
def test_an_einsum_with_a_weight_becomes_a_matmul(rng, equation, shape, weight, is_dense, weight_first):
    given, _, rest = equation.partition(",")
    own, arrow, result = rest.partition("->")
    operands = f'"{own},{given}{arrow}{result}">(w, x)' if weight_first else f'"{equation}">(x, w)'
    model = parse(
        f"g (float{list(shape)} x) => (float[] y) {{ y = Einsum<equation={operands} }}", w=normal(rng, *weight)
    )

    assert ("MatMul" in unfused_ops(model, {"x": normal(rng, *shape)})) == is_dense


@pytest.mark.parametrize(
    ("call", "shape", "weight", "op"),
    [
        ('FusedConv<activation="Relu", pads=[1,1,1,1]>(x, w, b)', (1, 4, 5, 5), (4, 4, 3, 3), "Conv"),
        ('FusedConv<activation="Clip", activation_params=[-0.5,0.7]>(x, w, b, x)', (1, 4, 5, 5), (4, 4, 1, 1), "Conv"),
        ('FusedConv<activation="HardSigmoid", activation_params=[0.3,0.4]>(x, w)', (1, 4, 5, 5), (4, 4, 1, 1), "Conv"),
        ('FusedGemm<activation="LeakyRelu", activation_alpha=0.3, transB=1>(x, w, b)', (3, 6), (4, 6), "Gemm"),
        ("FusedMatMul<alpha=0.25, transB=1>(x, w)", (2, 3, 6), (4, 6), "MatMul"),
    ],
    ids=["relu", "residual", "hard sigmoid", "gemm", "matmul"],
)
def test_a_fused_layer_is_taken_apart(rng, call, shape, weight, op):
    text = f"g (float{list(shape)} x) => (float[] y) {{ y = com.microsoft.{call} }}"
    model = parse(text, 17, VENDOR, w=filters(rng, *weight), b=normal(rng, 4))

    assert op in unfused_ops(model, {"x": normal(rng, *shape)})


def encoder(rng, mask="lengths", attributes=""):
    text = f"""g (int32[N,T] ids, int32[N,T] kinds, int32[N,T] mask) => (float[N,T,32] y, int32[N] lengths) {{
        h, lengths = com.microsoft.EmbedLayerNormalization(ids, kinds, words, places, sorts, gain, shift, mask)
        y = com.microsoft.Attention<num_heads=4{attributes}>(h, qkv, bias, {mask})
    }}"""
    tables = {"words": normal(rng, 200, 32), "places": normal(rng, 16, 32), "sorts": normal(rng, 2, 32)}
    vectors = {"gain": 1 + normal(rng, 32) / 9, "shift": normal(rng, 32), "bias": normal(rng, 96)}
    return parse(text, 17, VENDOR, qkv=matrix(rng, 32, 96), **tables, **vectors)


def padded_text(rng):
    ids, kinds = (rng.integers(0, high, (3, 9), np.int32) for high in (200, 2))
    return {"ids": ids, "kinds": kinds, "mask": (np.arange(9) < [[9], [4], [6]]).astype(np.int32)}


@pytest.mark.parametrize("mask", ["lengths", "mask", '""'])
@pytest.mark.parametrize("attributes", ["", ", unidirectional=1, scale=0.5"])
def test_a_fused_encoder_is_taken_apart_and_keeps_its_mask(rng, mask, attributes):
    assert {"Gather", "MatMul"} <= unfused_ops(encoder(rng, mask, attributes), padded_text(rng))


def test_a_fused_encoder_is_quantized_and_its_plan_builds_it_again(tmp_path, rng):
    settings = {"save_plan": tmp_path / "plan.json", "compare_options": calib.CompareOptions()}

    result = quantized(tmp_path, encoder(rng), [padded_text(rng) for _ in range(16)], run_options=settings)

    assert (result.report.passed, result.forms) == (True, {"h": "weights", "y": "static"})
    assert result.report.comparison.weights.quantized_share > 0.9
    again = calib.quantize(result.source, output=tmp_path / "again.onnx", plan=tmp_path / "plan.json")
    assert again.path.read_bytes() == result.path.read_bytes()


def test_a_plan_from_before_layers_were_unfused_leaves_them_as_they_are(tmp_path, rng):
    text = 'g (float[N,32] x) => (float[N,8] y) { h = Einsum<equation="ab,bc->ac">(x, w1)  y = MatMul(h, w2) }'
    model, path = parse(text, w1=matrix(rng, 32, 64), w2=matrix(rng, 64, 8)), tmp_path / "plan.json"
    source = quantized(tmp_path, model, noise(rng, 4, 32), run_options={"save_plan": path}, effort="fast").source
    plan = load_plan(path)
    kept = {"layers": {"y_node": plan.layers["y_node"]}, "tensors": {name: plan.tensors[name] for name in "hy"}}
    save_plan(replace(plan, origin=replace(plan.origin, unfused=False), **kept), path)

    built = calib.quantize(source, output=tmp_path / "old.onnx", plan=path).path

    assert "Einsum" in {node.op_type for node in ir.load(built).graph}
