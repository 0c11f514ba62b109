"""Each target's models on the runtime that it means."""

import json
from pathlib import Path

import numpy as np
import pytest

import calib
from calib.graph.files import load_model
from calib.runtime.openvino import OpenVinoModel
from calib.runtime.providers import is_installed
from calib.runtime.qnn import QnnModel
from calib.runtime.session import Session
from graphs import ONE_THREAD, filters, matrix, noise, normal, parse, quantized, residual_cnn, save, sqnr

SAMPLE_MODELS = Path(__file__).parents[2] / "sample_models"
needs_qnn = pytest.mark.skipif(not is_installed("qnn"), reason="onnxruntime-qnn is not installed")
needs_openvino = pytest.mark.skipif(not is_installed("openvino"), reason="openvino is not installed")


def sample_model(name):
    files = sorted((SAMPLE_MODELS / name / "data").iterdir())[:32]
    return SAMPLE_MODELS / name / "model.onnx", [dict(np.load(file)) for file in files]


def from_statistics(folder, source, feeds, **options):
    calib.collect_statistics(source, feeds, folder / "model.stats", machine=ONE_THREAD)
    files = folder / "model.stats", folder / "out.onnx"
    return calib.quantize(source, *files, options=calib.Options(**options), save_plan=folder / "plan.json").path


def db(source, runtime, feeds):
    wanted, got = ([np.ravel(v) for f in feeds for v in one.run(f).values()] for one in (Session(source), runtime))
    return sqnr([np.concatenate(wanted)], [np.concatenate(got)])


def swish(rng, body):
    text = f"g (float[N,32,10,10] x) => (float[N,32,10,10] y) {{ a = Conv(x, w1, b)  {body}  y = Conv(m, w2) }}"
    return parse(text, w1=filters(rng, 32, 32, 1, 1), b=normal(rng, 32) / 10, w2=filters(rng, 32, 32, 1, 1))


SWISH = "s = Sigmoid(a)  m = Mul(a, s)"
HARD_SWISH = "u = Sub(a, x)  s = HardSigmoid<alpha=0.16666667, beta=0.5>(u)  m = Mul(u, s)"


def by_the_first_revision(folder, source):
    """The last plan, as calib 0.1 would have built it."""
    plan = folder / "plan.json"
    plan.write_text(json.dumps(json.loads(plan.read_text()) | {"version": 1}))
    return calib.quantize(source, output=folder / "old.onnx", plan=plan).path


@needs_qnn
@pytest.mark.parametrize("name", ["cnn", "transformer"])
@pytest.mark.parametrize(
    "options", [{}, {"scheme": "qasymmu16"}, {"exclude": ["/3/Conv", "/blocks.0/MatMul"]}], ids=["8", "16", "excluded"]
)
def test_the_sample_models_run_wholly_on_qualcomms_emulator(tmp_path, name, options):
    source, feeds = sample_model(name)
    path = from_statistics(tmp_path, source, feeds, target="qnn", **options)
    emulator = QnnModel(load_model(path))

    # Beyond 50 dB, the float16 of the nodes that stay in float sets the limit.
    assert db(source, emulator, feeds[:12]) > min(db(source, Session(path), feeds[:12]), 50) - 5
    assert emulator.fallen_back == {}
    assert any(node.op_type == "Max" for node in load_model(path).graph) == ("exclude" in options)
    assert calib.check_target(path, "qnn").breaches == ()


@needs_qnn
def test_a_model_with_random_ops_gets_the_same_noise_on_the_emulator(tmp_path, rng):
    text = """g (float[1,32] x) => (float[1,32] y) {
        h = MatMul(x, w1)  n = RandomNormalLike(h)  s = Add(h, n)  y = MatMul(s, w2)
    }"""
    model = parse(text, w1=matrix(rng, 32, 32), w2=matrix(rng, 32, 32))

    report = quantized(tmp_path, model, noise(rng, 1, 32, count=24), target="qnn").report

    (check,) = (check for check in report.checks if check.kind == "runs on qnn")
    assert check.passed and check.measured > 30
    assert "ran wholly on Qualcomm's emulator. Its random ops read fixed noise" in " ".join(report.warnings)


@needs_qnn
@pytest.mark.parametrize(("body", "scheme"), [(SWISH, "qasymmu16"), (HARD_SWISH, "qasymmu8")], ids=["soft", "hard"])
def test_a_swish_is_right_on_the_emulator_and_the_spelling_that_is_not_is_named(tmp_path, rng, body, scheme):
    source, feeds = save(swish(rng, body), tmp_path), noise(rng, 1, 32, 10, 10)
    right = from_statistics(tmp_path, source, feeds, target="qnn", scheme=scheme, method="minmax")
    wrong = by_the_first_revision(tmp_path, source) if body == SWISH else source

    for path, is_right in ((right, True), (wrong, False)):
        assert (db(source, QnnModel(load_model(path)), feeds[:2]) > 28) == is_right
        assert any("goes wrong" in breach.rule for breach in calib.check_target(path, "qnn").breaches) != is_right


@needs_qnn
@pytest.mark.parametrize(
    "options", [{}, {"scheme": "qasymmu16"}, {"float_type": "float16"}], ids=["8", "16", "float16"]
)
def test_a_spelled_out_gelu_stays_on_the_emulator(tmp_path, rng, options):
    text = """g (float[1,6,32] x) => (float[1,6,8] y) {
        h = MatMul(x, w1)  d = Div(h, root)  e = Erf(d)  a = Add(e, one)  m = Mul(h, a)  g = Mul(m, half)
        y = MatMul(g, w2)
    }"""
    numbers = {"root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)}
    source = save(parse(text, w1=matrix(rng, 32, 32), w2=matrix(rng, 32, 8), **numbers), tmp_path)
    feeds = noise(rng, 1, 6, 32)

    path = from_statistics(tmp_path, source, feeds, target="qnn", **options)

    assert db(source, emulator := QnnModel(load_model(path)), feeds[:3]) > db(source, Session(path), feeds[:3]) - 3
    assert emulator.fallen_back == {}
    assert calib.check_target(path, "qnn").breaches == ()
    assert "Erf" in calib.check_target(by_the_first_revision(tmp_path, source), "qnn").breaches[0].rule


@needs_qnn
def test_a_node_that_falls_back_to_the_cpu_is_named(tmp_path, rng):
    text = "g (float[1,4,6,6] x) => (float[1,4,6,6] y) { c = Conv(x, w)  y = Sum(c) }"
    emulator = QnnModel(load_model(save(parse(text, w=filters(rng, 4, 4, 1, 1)), tmp_path)))

    emulator.run(noise(rng, 1, 4, 6, 6)[0])

    assert "fell back to the CPU: 1 Sum (y_node)" in emulator.notes[0]


@needs_qnn
def test_a_model_that_is_right_only_on_the_cpu_fails_the_gate(tmp_path, rng):
    source, feeds = save(swish(rng, SWISH), tmp_path), noise(rng, 1, 32, 10, 10)
    right = from_statistics(tmp_path, source, feeds, target="qnn", scheme="qasymmu16", method="minmax")
    wrong, on_qnn = by_the_first_revision(tmp_path, source), calib.Machine(1, "qnn")

    reports = [calib.compare_files(source, path, feeds, machine=ONE_THREAD) for path in (right, wrong)]
    gated_there = calib.compare_files(source, wrong, feeds[:8], machine=on_qnn)

    failed = [[check.name for check in report.checks if not check.passed] for report in reports]
    assert failed == [[], ["runs on qnn"]]
    assert reports[1].next_steps[0].flags == ("--provider", "qnn")
    assert not gated_there.passed
    assert gated_there.comparison.outputs[0].sqnr_db < 15


@pytest.mark.parametrize("name", [pytest.param("qnn", marks=needs_qnn), pytest.param("openvino", marks=needs_openvino)])
def test_a_run_is_gated_on_the_provider_that_ships(tmp_path, rng, name):
    feeds = [*noise(rng, 1, 3, 8, 8, count=12), *noise(rng, 2, 3, 8, 8, count=4)]
    options = {"target": name, "io": "quantized", "run_options": {"machine": calib.Machine(2, name)}}

    report = quantized(tmp_path, residual_cnn(rng), feeds, effort="fast", **options).report

    assert report.comparison.outputs[0].sqnr_db > 28
    assert any(note.startswith("The quantized model ran") for note in report.warnings)


@needs_openvino
@pytest.mark.parametrize("name", ["cnn", "transformer"])
def test_the_sample_models_run_in_eight_bits_in_openvino(tmp_path, name):
    source, feeds = sample_model(name)
    path = from_statistics(tmp_path, source, feeds, target="openvino")
    runtime = OpenVinoModel(load_model(path))

    assert db(source, runtime, feeds) > db(source, Session(path), feeds) - 3
    assert {"cnn": "5 of its 5", "transformer": "13 of its 13"}[name] in runtime.notes[0]


@needs_openvino
def test_a_first_layer_of_three_channels_does_not_saturate_in_openvino(tmp_path, rng):
    # Neighbours in ONNX Runtime's order cancel, but the first two channels of the second tap do not.
    weight = np.float32([[1, -1, 1], [-1, -1, 1]]).T.reshape(1, 3, 2, 1).repeat(4, 0)
    source = save(parse("g (float[1,3,8,8] x) => (float[1,4,7,8] y) { y = Conv(x, w) }", w=weight), tmp_path)
    feeds = [{"x": rng.uniform(0, 1, (1, 3, 8, 8)).astype(np.float32)} for _ in range(24)]

    path = from_statistics(tmp_path, source, feeds, target="openvino")

    assert db(source, OpenVinoModel(load_model(path)), feeds) > 35
