"""Structures that real exports have."""

import numpy as np
import onnx
import pytest
from onnx import helper

import calib
from graphs import (
    all_initializers,
    filters,
    matrix,
    mlp,
    noise,
    normal,
    outputs,
    parse,
    quantized,
    residual_cnn,
    session,
)

BRANCHES = """g (float[4,16] x, bool first) => (float[4,16] y) {
    outer = MatMul(x, w0)
    y = If(first) <
        then_branch = yes () => (float[4,16] a) { inner = Tanh(outer)  a = MatMul(inner, w1) },
        else_branch = no () => (float[4,16] b) { inner = Relu(outer)  b = Gemm(inner, w2) }
    >
}"""


def three_matrices(rng):
    return {f"w{index}": matrix(rng, 16, 16) for index in range(3)}


def test_both_branches_of_an_if_are_calibrated_apart(tmp_path, rng):
    feeds = [{**feed, "first": np.array(index % 3 == 0)} for index, feed in enumerate(noise(rng, 4, 16))]

    result = quantized(tmp_path, parse(BRANCHES, **three_matrices(rng)), feeds)

    result.assert_sound()
    assert set(result.forms.values()) == {"static"}
    assert (result.tensors["inner"].observed[1] <= 1) != (result.tensors["inner_1"].observed[1] <= 1)
    assert not result.kernels.keys() & {"MatMul", "Gemm"}


def test_excluding_an_if_excludes_what_is_inside(tmp_path, rng):
    feeds = [{**feed, "first": np.array(True)} for feed in noise(rng, 4, 16)]

    result = quantized(tmp_path, parse(BRANCHES, **three_matrices(rng)), feeds, exclude=["If"])

    assert result.forms == {"outer": "static", "a": "float", "b": "float"}


def test_a_branch_that_was_never_taken_gets_no_range(tmp_path, rng):
    feeds = [{**feed, "first": np.array(True)} for feed in noise(rng, 4, 16)]

    result = quantized(tmp_path, parse(BRANCHES, **three_matrices(rng)), feeds)

    assert result.forms["b"] == "weights"
    assert "never reached" in result.reasons["b"]
    assert result.sqnr([{**feed, "first": np.array(False)} for feed in feeds]) > 30


def test_a_range_covers_all_turns_of_nested_loops_whose_shapes_change(tmp_path, rng):
    text = """g (float[1,4,3] x, int64 turns) => (float[1,4,?] y, float[?] sums)
        <bool start = {1}, int64 two = {2}, float three = {3}> {
        y, sums = Loop(turns, start, x) <body = outer (int64 i, bool go, float[1,4,?] state)
            => (bool on, float[1,4,?] next, float total) {
            on = Identity(go)
            next = Loop(two, start, state) <body = inner (int64 j, bool more, float[1,4,?] row)
                => (bool again, float[1,4,?] longer) {
                again = Identity(more)
                louder = Mul(row, three)
                mixed = Conv(row, w)
                longer = Concat<axis=2>(louder, mixed)
            }>
            squares = Mul(next, next)
            total = ReduceMean<keepdims=0>(squares)
        }>
    }"""
    feeds = [{**feed, "turns": np.array(index % 3)} for index, feed in enumerate(noise(rng, 1, 4, 3))]

    result = quantized(tmp_path, parse(text, w=filters(rng, 4, 4, 1)), feeds, aim=20)

    result.assert_sound(20)
    assert result.forms == {"mixed": "static"}
    assert result.tensors["row"].observed[1] >= 27 * max(feed["x"].max() for feed in feeds[2::3]) * 0.999


@pytest.mark.parametrize("rows", [2, 300])
def test_a_scan_is_calibrated_through_an_if_inside_it(tmp_path, rng, rows):
    text = f"""g (float[5,{rows},16] x, float[{rows},16] start)
        => (float[{rows},16] last, float[{rows},5,16] all) <float zero = {{0}}> {{
        last, all = Scan(start, x) <num_scan_inputs=1, scan_output_axes=[1],
            body = step (float[{rows},16] state, float[{rows},16] item)
            => (float[{rows},16] next, float[{rows},16] out) {{
                total = ReduceSum<keepdims=0>(item)
                positive = Greater(total, zero)
                change = If(positive) <
                    then_branch = yes () => (float[{rows},16] a) {{ flipped = Neg(item)  a = MatMul(flipped, w0) }},
                    else_branch = no () => (float[{rows},16] b) {{ b = Identity(item) }}
                >
                next = Add(state, change)
                out = MatMul(item, w1)
            }}>
    }}"""
    feeds = [{**feed, "start": normal(rng, rows, 16)} for feed in noise(rng, 5, rows, 16, count=8)]

    result = quantized(tmp_path, parse(text, **three_matrices(rng)), feeds)

    result.assert_sound()
    assert result.forms == {"a": "static", "out": "static"}
    values = np.array([feed["x"] for feed in feeds])
    assert result.tensors["item"].observed == (values.min(), values.max())


def test_layers_in_local_functions_are_quantized_for_each_call(tmp_path, rng):
    text = """g (float[4,16] x) => (float[4,16] y) { h = own.Dense<gain=9.0>(x, w0)  y = own.Dense<gain=0.5>(h, w1) }
    <domain: "own", opset_import: ["": 17]>
    Dense <gain> (data, weight) => (result) { result = Gemm<alpha: float = @gain>(data, weight) }"""

    result = quantized(tmp_path, parse(text, imports=', "own": 1', **three_matrices(rng)), noise(rng, 4, 16))

    result.assert_sound()
    assert result.kernels["QGemm"] == 2


@pytest.mark.parametrize(
    "body",
    [
        "h = Gemm(x, w, b)  t = Tanh(h)  y = Gemm(t, w, b)",
        "h = MatMul(x, w)  t = Tanh(h)  back = Transpose(w)  y = MatMul(t, back)",
        "h = Gemm(x, w)  t = Tanh(h)  y = Gemm<transB=1>(t, w, b)",
        "ids = ArgMax<axis=1, keepdims=0>(x)  t = Gather(w, ids)  back = Transpose(w)  y = MatMul(t, back)",
    ],
    ids=["shared", "transposed", "transB", "tied-table"],
)
@pytest.mark.parametrize("activations", ["static", "dynamic"])
def test_a_shared_weight_is_stored_once(tmp_path, rng, body, activations):
    weight = matrix(rng, 48, 48) * np.linspace(0.5, 2, 48, dtype=np.float32)
    model = parse(f"g (float[4,48] x) => (float[4,48] y) {{ {body} }}", w=weight, b=normal(rng, 48))

    result = quantized(tmp_path, model, noise(rng, 4, 48), activations=activations)

    result.assert_sound(22)
    assert [array.dtype for array in all_initializers(result.model.graph).values() if array.size == 48 * 48] == [
        np.int8
    ]
    assert not result.kernels.keys() & {"MatMul", "Gemm", "FusedMatMul"}


def as_constant_nodes(model):
    for tensor in model.graph.initializer:
        model.graph.node.insert(0, helper.make_node("Constant", [], [tensor.name], value=tensor))
    model.graph.ClearField("initializer")


def as_inputs(model):
    model.graph.input.extend(
        helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in model.graph.initializer
    )


def without_names(model):
    for node in model.graph.node:
        node.name = ""


def with_our_names(model):
    names = {"c1": "ql", "r1": "dl", "c2": "scale", "r2": "zero", "c3": "w1_q", "joined": "bias", "r3": "a b/ü:0\n"}
    for node in model.graph.node:
        node.name = (
            f"{node.output[0]}" if node.op_type == "Relu" else names.get(node.output[0], "t")[::-1] + node.output[0]
        )
        node.input[:], node.output[:] = ([names.get(name, name) for name in side] for side in (node.input, node.output))


def out_of_order(model):
    nodes = list(model.graph.node)[::-1]
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)


def with_stale_shapes(model):
    model.graph.value_info.append(helper.make_tensor_value_info("r2", onnx.TensorProto.FLOAT, [7, 8, 8, 8]))


@pytest.mark.parametrize(
    "change", [as_constant_nodes, as_inputs, without_names, with_our_names, out_of_order, with_stale_shapes]
)
def test_packaging_changes_nothing(tmp_path, rng, change):
    model, feeds = residual_cnn(rng), noise(rng, 1, 3, 8, 8)
    wanted = outputs(quantized(tmp_path, model, feeds).path, feeds)
    change(model)

    result = quantized(tmp_path, model, feeds)

    result.assert_sound()
    np.testing.assert_array_equal(outputs(result.path, feeds), wanted)


def test_metadata_is_kept(tmp_path, rng):
    model = parse("g (float[batch,16] x) => (float[batch,16] y) { y = MatMul(x, w0) }", 11, **three_matrices(rng))
    helper.set_model_props(model, {"labels": "cat\ndog"})
    model.doc_string, model.producer_name, model.model_version, model.domain = "Pets", "trainer", 7, "org.example"
    model.graph.input[0].doc_string = "Features"

    written = quantized(tmp_path, model, noise(rng, 4, 16)).model

    for field in ("metadata_props", "doc_string", "producer_name", "model_version", "domain"):
        assert getattr(written, field) == getattr(model, field)
    assert (written.graph.input, written.graph.output) == (model.graph.input, model.graph.output)


@pytest.mark.parametrize("opset", [7, 9, 12, 13, 21, 23])
def test_old_and_new_opsets(tmp_path, rng, opset):
    text = "g (float[1,4,5,5] x) => (float[1,4,5,5] y) { c = Conv(x, w, b)  y = Softmax<axis=1>(c) }"
    model = parse(text, opset, w=filters(rng, 4, 4, 1, 1), b=normal(rng, 4))
    if opset == 7:
        as_inputs(model)

    quantized(tmp_path, model, noise(rng, 1, 4, 5, 5)).assert_sound()


@pytest.mark.parametrize(("name", "dtype"), [("float16", np.float16), ("double", np.float64)])
def test_other_precisions_keep_their_interface(tmp_path, rng, name, dtype):
    text = f"""g ({name}[4,16] x) => ({name}[4,16] y, {name}[4,16] h) {{
        h = MatMul(x, w0)
        size = Shape(h)
        ones = ConstantOfShape<value={name}[1] {{{15360 if name == "float16" else 1}}}>(size)
        moved = Add(h, ones)
        y = MatMul(moved, w1)
    }}"""
    model = parse(text, **{key: array.astype(dtype) for key, array in three_matrices(rng).items()})

    result = quantized(tmp_path, model, [{"x": feed["x"].astype(dtype)} for feed in noise(rng, 4, 16)])

    result.assert_sound(30)
    assert set(result.forms.values()) == {"static"}


def test_vendor_ops_and_outputs_that_are_not_float_pass_through(tmp_path, rng):
    text = """g (float[4,16] x) => (float[4,16] y, int64[4] label, seq(float) parts, seq(map(int64, float)) named) {
        h = MatMul(x, w0)
        active = com.microsoft.FastGelu(h)
        y = MatMul(active, w1)
        label = ArgMax<axis=1, keepdims=0>(x)
        parts = SplitToSequence(y)
        named = ai.onnx.ml.ZipMap<classlabels_int64s=[0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15]>(y)
    }"""
    model = parse(
        text.replace("seq(float)", "seq(float[?,?])"),
        imports=', "com.microsoft": 1, "ai.onnx.ml": 1',
        **three_matrices(rng),
    )

    result = quantized(tmp_path, model, noise(rng, 4, 16))

    assert result.report.passed
    assert result.forms == {"h": "static", "y": "static"}
    assert [len(output) for output in session(result.path).run(None, result.feeds[0])] == [4, 4, 4, 4]


@pytest.mark.parametrize("activations", ["static", "dynamic"])
def test_a_partly_quantized_model_is_finished(tmp_path, rng, activations):
    model, feeds = residual_cnn(rng), noise(rng, 1, 3, 8, 8)
    partly = quantized(tmp_path, model, feeds, exclude=["c2_node"], activations=activations, name="partly.onnx")

    result = quantized(tmp_path, partly.path, feeds)

    result.assert_sound()
    assert result.forms["c2"] == "static"
    assert all("already quantized" in why for name, why in result.reasons.items() if partly.forms[name] != "float")


@pytest.mark.parametrize(
    ("node", "shape", "weight"),
    [
        ("Conv<group=4, dilations=[2]>(x, w)", (2, 4, 9), (8, 1, 3)),
        ('Conv<auto_pad="SAME_LOWER", strides=[2,1,2]>(x, w)', (1, 3, 4, 5, 6), (5, 3, 2, 3, 1)),
        ("Conv<group=3>(x, w)", (1, 6, 5, 5), (9, 2, 2, 3)),
        ("ConvTranspose<group=2, strides=[2,2]>(x, w)", (1, 4, 3, 3), (4, 3, 2, 2)),
        ("Gemm<transA=1, alpha=0.3>(x, w)", (7, 3), (7, 5)),
        ("Gemm<transA=1>(w, x)", (7, 3), (7, 5)),
        ("MatMul(x, w)", (7,), (7, 5)),
        ("MatMul(x, w)", (2, 3, 7), (7,)),
        ("MatMul(x, w)", (2, 3, 7), (2, 7, 5)),
        ("MatMul(w, x)", (2, 7, 3), (5, 7)),
    ],
)
@pytest.mark.parametrize(
    "options", [{}, {"scheme": "qsymms8"}, {"activations": "dynamic"}, {"target": "tensorrt"}], ids=str
)
def test_every_layout(tmp_path, rng, node, shape, weight, options):
    model = parse(f"g (float{list(shape)} x) => (float y) {{ y = {node} }}", w=normal(rng, *weight))
    model.graph.output[0].type.tensor_type.ClearField("shape")
    model = onnx.shape_inference.infer_shapes(model)
    feeds = noise(rng, *shape)
    if options.get("target") and node.startswith("Gemm<transA=1>"):
        with pytest.raises(calib.InputError, match="every layer would stay in float"):
            quantized(tmp_path, model, feeds, **options)
        return

    result = quantized(tmp_path, model, feeds, **options)

    result.assert_sound(28)
    assert result.forms["y"] != "float"


def test_weights_that_are_computed_at_run_time(tmp_path, rng):
    text = """g (float[1,4,6,6] x, float[4,4,1,1] k) => (float[1,4,6,6] y) {
        c = Conv(x, k)
        y = MatMul(c, x)
    }"""
    feeds = [{**feed, "k": filters(rng, 4, 4, 1, 1)} for feed in noise(rng, 1, 4, 6, 6)]

    result = quantized(tmp_path, parse(text), feeds)

    result.assert_sound()
    assert result.forms == {"c": "float", "y": "static"}
    assert result.reasons["c"] == "its weights are computed at run time"


def test_recurrent_weights_and_tables_are_stored_in_8_bits(tmp_path, rng):
    text = """g (int32[6,1] ids) => (float[6,1,1,32] y) {
        embedded = Gather(table, ids)
        y = LSTM<hidden_size=32>(embedded, w, r)
    }"""
    rows = normal(rng, 200, 24) * np.geomspace(0.01, 3, 200, dtype=np.float32)[:, None]
    model = parse(text, table=rows, w=matrix(rng, 1, 128, 24), r=matrix(rng, 1, 128, 32))

    result = quantized(tmp_path, model, [{"ids": rng.integers(-200, 200, (6, 1), np.int32)} for _ in range(24)])

    result.assert_sound(35)
    assert result.forms == {"embedded": "weights", "y": "dynamic"}
    assert result.report.comparison.shrink > 3


def test_external_data_goes_beside_the_output(tmp_path, rng):
    (tmp_path / "in").mkdir()
    source = tmp_path / "in" / "model.onnx"
    onnx.save(mlp(rng, 64), source, save_as_external_data=True, location="all.bin", size_threshold=0)

    result = quantized(tmp_path, source, noise(rng, 1, 4, 64))

    result.assert_sound()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out.onnx", "out.onnx.data"]
