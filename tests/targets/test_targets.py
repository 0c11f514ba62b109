import json

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import calib
from calib.numerics.estimators import ESTIMATORS
from calib.numerics.schemes import SCHEMES
from calib.numerics.weights import WEIGHT_FORMATS
from calib.options import CHOICES
from calib.targets.table import TARGETS
from graphs import all_initializers, filters, matrix, mlp, noise, normal, parse, quantized, residual_cnn, save


def breaches(path, target):
    return [(breach.node, breach.rule) for breach in calib.check_target(path, target).breaches]


@pytest.mark.parametrize(("target", "scheme"), [(name, scheme) for name in TARGETS for scheme in TARGETS[name].schemes])
def test_every_offered_combination_passes_its_own_check(tmp_path, rng, target, scheme):
    for model, feeds in ((residual_cnn(rng), noise(rng, 1, 3, 8, 8)), (mlp(rng), noise(rng, 1, 4, 32))):
        result = quantized(tmp_path, model, feeds, target=target, scheme=scheme)

        onnx.checker.check_model(result.path, full_check=True)
        assert result.report.comparison.outputs[0].sqnr_db > 25
        assert set(result.forms.values()) == {"weights" if target == "webgpu" else "static"}
        assert breaches(result.path, target) == []


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("tensorrt", {"scheme": "qasymmu8"}),
        ("qnn", {"activations": "dynamic"}),
        ("openvino", {"weights": "int4"}),
        ("arm", {"scheme": "qsymm16"}),
    ],
)
def test_what_a_target_does_not_accept_is_refused(tmp_path, rng, target, options):
    with pytest.raises(calib.InputError, match=f"the target {target} does not accept"):
        quantized(tmp_path, mlp(rng), [], target=target, **options)


@pytest.mark.parametrize(
    ("made_with", "target", "node", "rule"),
    [
        ({}, "tensorrt", "ql", "not uint8"),
        ({"target": "arm"}, "tensorrt", "ql", "must have a zero point of 0"),
        ({"scheme": "qsymms8"}, "tensorrt", "c1_node", "the bias must stay in float"),
        ({"exclude": ["c2_node"]}, "qnn", "s", "Sum needs at least two inputs"),
        ({"weights": "int4"}, "qnn", "y_node", "not blocks"),
        ({"target": "tensorrt"}, "cpu", "c3_node", "its output must be quantized"),
        ({"target": "tensorrt"}, "arm", "c3_node", "its output must be quantized"),
        ({}, "qnn", "y_node", "its output must be quantized"),
        ({"scheme": "qsymm16"}, "arm", "ql", "not int16"),
        ({"scheme": "qasymmu16"}, "openvino", "ql", "not uint16"),
        ({"activations": "dynamic"}, "qnn", "c1_node", "ConvInteger is not supported"),
        ({"weights": "int4"}, "tensorrt", "y_node", "not uint4"),
    ],
)
def test_a_check_names_the_node_that_breaks_a_rule(tmp_path, rng, made_with, target, node, rule):
    result = quantized(tmp_path, residual_cnn(rng), noise(rng, 1, 3, 8, 8), effort="fast", **made_with)

    assert any(name == node and rule in text for name, text in breaches(result.path, target))


def test_silent_faults_are_caught(tmp_path, rng):
    text = "g (float[4,16] x) => (float[4,16] y) { y = Gemm(x, w, b) }"
    model = quantized(tmp_path, parse(text, w=matrix(rng, 16, 16), b=np.ones(16, np.float32)), noise(rng, 4, 16)).model
    makers = {node.output[0]: node for node in model.graph.node}
    weight, bias = (makers[name] for name in makers["y"].input[1:])
    weight.attribute[0].i = 0
    scale = next(tensor for tensor in model.graph.initializer if tensor.name == bias.input[1])
    scale.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(scale) * 2, scale.name))

    rules = [rule for _, rule in breaches(save(model, tmp_path, "spoiled.onnx"), "cpu")]

    assert ["along axis 1" in rules[0], "the bias's scale" in rules[1]] == [True, True]


def test_a_float_model_passes_no_check(tmp_path, rng):
    assert breaches(save(mlp(rng), tmp_path), "arm") == [("g", "nothing in the model is quantized")]


def test_tensorrt_gets_a_quantized_skip_and_a_float_conv_output(tmp_path, rng):
    model = quantized(tmp_path, residual_cnn(rng), noise(rng, 1, 3, 8, 8), target="tensorrt").model

    makers = {node.output[0]: node.op_type for node in model.graph.node}
    add = next(node for node in model.graph.node if node.name == "joined_node")
    assert [makers[name] for name in add.input] == ["Conv", "DequantizeLinear"]


@pytest.mark.parametrize("target", ["cpu", "tensorrt", "web"])
def test_a_latency_from_another_runtime_than_the_targets_is_marked(tmp_path, rng, target):
    warnings = quantized(tmp_path, residual_cnn(rng), noise(rng, 1, 3, 8, 8), target=target).report.warnings

    assert any(f"Time it again on {target}" in note for note in warnings) == (target != "cpu")


def test_qnn_gives_sixteen_bits_to_the_layer_that_needs_them(tmp_path, rng):
    text = """g (float[1,16,32] x) => (float[1,16,32] y) <float gain = {80}> {
        a = Conv(x, w)
        top = ReduceMax<axes=[1]>(x)
        lift = Mul(top, gain)
        lifted = Add(x, lift)
        b = Conv(lifted, differences)
        y = Add(a, b)
    }"""
    differences = np.eye(16, dtype=np.float32) - np.roll(np.eye(16, dtype=np.float32), 1, 0)
    model = parse(text, w=filters(rng, 16, 16, 1), differences=differences[..., None])

    result = quantized(tmp_path, model, noise(rng, 1, 16, 32), target="qnn")

    assert result.report.comparison.outputs[0].sqnr_db > 30
    assert (result.tensors["x"].dtype, result.tensors["lifted"].dtype) == ("uint8", "uint16")
    assert breaches(result.path, "qnn") == []


def test_qnns_sixteen_bit_sigmoid_has_fixed_parameters(tmp_path, rng):
    text = "g (float[1,4,6,6] x) => (float[1,4,6,6] y) { c = Conv(x, w1)  s = Sigmoid(c)  y = Conv(s, w2) }"
    model, feeds = parse(text, w1=filters(rng, 4, 4, 1, 1), w2=filters(rng, 4, 4, 1, 1)), noise(rng, 1, 4, 6, 6)

    for_cpu = quantized(tmp_path, model, feeds, scheme="qasymmu16", name="cpu.onnx")
    for_qnn = quantized(tmp_path, model, feeds, scheme="qasymmu16", target="qnn")

    assert (for_qnn.tensors["s"].scale, for_qnn.tensors["s"].zero_point) == (2**-16, 0)
    assert any("1/65536" in rule for _, rule in breaches(for_cpu.path, "qnn"))


def test_the_choices_on_offer_are_those_that_exist():
    assert (CHOICES["target"], CHOICES["scheme"]) == (tuple(TARGETS), tuple(SCHEMES))
    assert (CHOICES["weights"], set(CHOICES["method"])) == (tuple(WEIGHT_FORMATS), set(ESTIMATORS))


@pytest.mark.parametrize(
    ("target", "activations", "weights"),
    [
        ("qnn", np.int8, np.int8),
        ("qnn", np.uint8, ml_dtypes.int4),
        ("tensorrt", np.int8, ml_dtypes.int4),
        ("tensorrt", ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fn),
    ],
)
def test_a_target_accepts_more_than_calib_writes(tmp_path, target, activations, weights):
    text = """g (float[4,8] x) => (float[4,6] y) <float s = {0.1}> {
        q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)
        w = DequantizeLinear<axis=1>(codes, scales)
        p = MatMul(d, w)
        r = QuantizeLinear(p, s, z)  y = DequantizeLinear(r, s, z)
    }"""
    model = parse(text, 21, z=np.zeros((), activations), codes=np.ones((8, 6), weights), scales=np.ones(6, np.float32))

    assert breaches(save(model, tmp_path), target) == []


def saturating(rng):
    text = "g (float[1,6,8,6] x) => (float[1,4,6,4] y, float[1,6,8,5] z) { y = Conv(x, w)  z = MatMul(x, m) }"
    w, m = (rng.uniform(0.7, 1, shape).astype(np.float32) for shape in ((4, 6, 3, 3), (6, 5)))
    return parse(text, w=w, m=m), [{"x": rng.uniform(0.7, 1, (1, 6, 8, 6)).astype(np.float32)} for _ in range(24)]


def largest_pair(model):
    return np.abs(all_initializers(model.graph)["m_q"].astype(int).reshape(3, 2, 5).sum(1)).max()


@pytest.mark.parametrize(
    ("target", "options"),
    [("arm", {}), ("arm", {"activations": "dynamic"}), ("qnn", {}), ("tensorrt", {}), ("web", {})],
)
def test_only_x86_gets_narrow_weights_and_the_gate_still_sees_no_saturation(tmp_path, rng, target, options):
    result = quantized(tmp_path, *saturating(rng), target=target, effort="fast", **options)

    assert largest_pair(result.model) > 200
    assert min(output.sqnr_db for output in result.report.comparison.outputs) > 40
    assert "may saturate" in calib.check_target(result.path, "cpu").notes[0]


@pytest.mark.parametrize("target", ["arm", "qnn", "tensorrt"])
def test_a_plan_of_the_first_revision_keeps_its_narrow_weights(tmp_path, rng, target):
    plan = tmp_path / "plan.json"
    options = {"target": target, "scheme": TARGETS[target].schemes[0], "run_options": {"save_plan": plan}}
    result = quantized(tmp_path, *saturating(rng), effort="fast", **options)
    plan.write_text(json.dumps(json.loads(plan.read_text()) | {"version": 1}))

    calib.quantize(result.source, output=result.path, plan=plan)

    assert largest_pair(result.model) <= 128


@pytest.mark.parametrize("target", ["qnn", "tensorrt"])
def test_a_table_is_stored_in_eight_bits_and_read_by_a_quantizer(tmp_path, rng, target):
    text = "g (int64[1,9] x) => (float[1,9,8] y) { rows = Gather(table, x)  y = MatMul(rows, w) }"
    table = normal(rng, 500, 64) * rng.uniform(0.1, 1, (500, 1)).astype(np.float32)
    feeds = [{"x": rng.integers(0, 500, (1, 9))} for _ in range(24)]

    result = quantized(tmp_path, parse(text, table=table, w=matrix(rng, 64, 8)), feeds, target=target)

    assert result.report.comparison.outputs[0].sqnr_db > 28
    assert result.path.stat().st_size < result.source.stat().st_size / 3.3
    assert "Cast" not in {node.op_type for node in result.model.graph.node}
    assert breaches(result.path, target) == []


@pytest.mark.parametrize(("target", "activations"), [("arm", "dynamic"), ("web", "static"), ("qnn", "static")])
@pytest.mark.parametrize("second", ["w1", "w2"], ids=["shared", "apart"])
def test_many_tables_and_layers_load_with_the_cure_for_saturation(tmp_path, rng, target, activations, second):
    text = f"""g (int64[1,9] x) => (float[1,9,32] y) {{
        a = Gather(t1, x)  b = Gather(t2, x)  c = Add(a, b)  h = MatMul(c, w1)  y = MatMul(h, {second})
    }}"""
    model = parse(text, t1=normal(rng, 99, 32), t2=normal(rng, 99, 32), w1=matrix(rng, 32, 32), w2=matrix(rng, 32, 32))
    feeds = [{"x": rng.integers(0, 99, (1, 9))} for _ in range(24)]

    result = quantized(tmp_path, model, feeds, target=target, activations=activations, effort="fast")

    assert result.report.comparison.outputs[0].sqnr_db > 28
    if second == "w2":
        assert result.sqnr() > 28


@pytest.mark.parametrize("second", ["w1", "w2"], ids=["shared", "apart"])
@pytest.mark.parametrize("target", ["arm", "web"])
def test_convolutions_written_as_products_load_with_the_cure_for_saturation(tmp_path, rng, target, second):
    text = f"g (float[1,32,6,6] x) => (float[1,32,2,2] y) {{ h = Conv(x, w1)  y = Conv(h, {second}) }}"
    model = parse(text, w1=filters(rng, 32, 32, 3, 3), w2=filters(rng, 32, 32, 3, 3))

    result = quantized(tmp_path, model, noise(rng, 1, 32, 6, 6), target=target, activations="dynamic", effort="fast")

    assert [node.op_type for node in onnx.load(result.path).graph.node].count("MatMulInteger") == 2
    assert result.report.comparison.outputs[0].sqnr_db > 28


@pytest.mark.parametrize("float_type", ["float32", "float16"])
def test_for_webgpu_4_bit_products_are_packed_and_give_what_they_give_on_the_web(tmp_path, rng, float_type):
    model, feeds = mlp(rng), noise(rng, 1, 4, 32)
    web, gpu = (
        quantized(tmp_path, model, feeds, target=target, weights="int4", float_type=float_type)
        for target in ("web", "webgpu")
    )

    ops = {node.op_type for node in onnx.load(gpu.path).graph.node}
    assert "MatMulNBits" in ops and "DequantizeLinear" not in ops
    assert gpu.report.comparison.outputs[0].sqnr_db == pytest.approx(web.report.comparison.outputs[0].sqnr_db, abs=0.5)
