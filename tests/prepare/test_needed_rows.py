import numpy as np
import onnx_ir as ir
import pytest

import calib
from calib.prepare.prepared import prepare
from graphs import matrix, noise, normal, outputs, parse, quantized, sqnr

BLOCK = """turned = Transpose<perm=[0,2,1]>(x)
    scores = MatMul(x, turned)
    shares = Softmax<axis=2>(scores)
    mixed = MatMul(shares, x)
    up = MatMul(mixed, w1)
    active = Relu(up)
    down = MatMul(active, w2)
    joined = Add(down, x)
    mean = ReduceMean<axes=[{axis}]>(joined)
    normed = Sub(joined, mean)
"""
PICKS = ["Gather<axis=1>(normed, zero)", "Gather<axis=-2>(normed, last)", "Slice(normed, zeros, ones, ones)"]


def classifier(rng, pick=PICKS[0], axis=-1, opset=17, more=""):
    shape = "N,1,16" if pick.startswith("Slice") else "N,16"
    text = f"g (float[N,T,16] x) => (float[{shape}] y {more}) {{ {BLOCK.format(axis=axis)} y = {pick} }}"
    numbers = {"zero": 0, "last": -1, "two": 2, "zeros": [0], "ones": [1]}
    indices = {name: np.array(number, np.int64) for name, number in numbers.items()}
    return parse(text, opset, w1=matrix(rng, 16, 32), w2=matrix(rng, 32, 16), **indices)


def trimmed(rng, model):
    """The prepared model, once it is shown to compute the same."""
    prepared = prepare("model.onnx", ir.from_proto(model), trim=True)
    feeds = [{"x": normal(rng, 2, length, 16)} for length in (3, 7)]
    assert sqnr(outputs(model, feeds), outputs(ir.to_proto(prepared.model), feeds)) > 100
    return prepared


@pytest.mark.parametrize("pick", PICKS)
def test_the_last_block_is_computed_for_the_token_that_is_read(rng, pick):
    prepared = trimmed(rng, classifier(rng, pick))

    shapes = {node.outputs[0].name: node.outputs[0].shape for node in prepared.model.graph}
    cut = {node.inputs[0].name for node in prepared.model.graph if node.name.startswith("needed_row")}
    assert prepared.trimmed
    assert cut == {"mixed", "x"}
    assert shapes["mixed"][1].value == "T"


@pytest.mark.parametrize(
    "changes", [{"axis": 1}, {"pick": "Gather<axis=1>(normed, two)"}, {"more": ", float[N,T,16] joined"}]
)
def test_rows_that_are_needed_stay(rng, changes):
    assert not trimmed(rng, classifier(rng, **changes)).trimmed


def test_an_old_softmax_on_the_last_axis_needs_no_reshaping(rng):
    text = """g (float[N,T,16] x) => (float[N,T,2,8] y, float[N,T,2,8] z) {
        size = Shape(x) rows = Slice(size, zeros, twos) shape = Concat<axis=0>(rows, heads)
        split = Reshape(x, shape)
        y = Softmax<axis=3>(split)
        z = Softmax<axis=2>(split)
    }"""
    model = parse(text, 11, zeros=np.array([0]), twos=np.array([2]), heads=np.array([2, 8]))

    assert [node.op_type for node in trimmed(rng, model).model.graph].count("Flatten") == 1


def test_its_layers_are_traced_and_its_plan_builds_it_again(tmp_path, rng):
    feeds, plan = noise(rng, 1, 12, 16, count=64), tmp_path / "plan.json"
    run_options = {"save_plan": plan, "compare_options": calib.CompareOptions()}

    first = quantized(tmp_path, classifier(rng), feeds, run_options=run_options)
    again = quantized(tmp_path, first.source, feeds, run_options={"plan": plan}, name="again.onnx")

    assert first.path.read_bytes() == again.path.read_bytes()
    traced = {layer.name for layer in first.report.comparison.layers if layer.own_sqnr_db is not None}
    assert "down_node" in traced
