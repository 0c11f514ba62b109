"""What options do to the search over a program's graphs, and plans that a release wrote."""

import json
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

import calib
from calib.families.program.calibration import CalibrationPass
from calib.families.program.float16 import store_in_float16
from graphs import kernels, matrix, normal, outputs, parse, save, sqnr

STORED = Path(__file__).parents[1] / "stored/program_v1"
ONE_THREAD = calib.Machine(threads=1)


def run(app, out, **arguments):
    arguments = {"program": app.labels, "machine": ONE_THREAD} | arguments
    return calib.run(app.models, app.data, out, **arguments)


def in_turn(folder, *names):
    def program(files):
        sessions = [ort.InferenceSession(folder / name) for name in names]
        return [{str(at): one.run(None, {"x": np.load(file)})[0] for at, one in enumerate(sessions)} for file in files]

    return program


def test_a_released_plan_builds_the_same_graphs(app, tmp_path):
    """One graph has the usual plan, and the other is rotated."""
    names, feeds = ("plain.onnx", "loud.onnx"), [{"x": normal(np.random.default_rng(0), 5, 48)}]
    program, models = in_turn(STORED / "models", *names), STORED / "models"

    calib.run(models, app.data, tmp_path / "out", program=program, plan=STORED / "plan.json", machine=ONE_THREAD)

    for name in names:
        np.testing.assert_array_equal(*(outputs(one / name, feeds) for one in (tmp_path / "out", STORED / "quantized")))


def test_a_speed_is_reached_with_the_layers_that_cost_least_error(app, tmp_path, rng, monkeypatch):
    """Two graphs take the same time, and a loud channel makes integers cost one of them more."""
    (models := tmp_path / "models").mkdir()
    text = "g (float[N,48] x) => (float[N,64,256] y) { a = Tile(x, times)\n b = Reshape(a, shape)\n c = Mul(b, gains)\n"
    for name, loudest in (("calm.onnx", 1), ("loud.onnx", 8)):
        gains = np.where(np.arange(384) < 2, loudest, 1).astype(np.float32)[None] * (1 + normal(rng, 64, 1) / 9)
        constants = {"times": np.array([1, 512]), "shape": np.array([-1, 64, 384]), "gains": gains}
        save(parse(text + "y = MatMul(c, w) }", w=matrix(rng, 384, 256) / gains[0, :, None], **constants), models, name)

    def integer(path):
        return any("Integer" in kernel or "Quantize" in kernel for kernel in kernels(path))

    monkeypatch.setattr(CalibrationPass, "speedup", lambda _, swaps: 1 / (1 - sum(map(integer, swaps.values())) / 4))
    program = in_turn(models, "calm.onnx", "loud.onnx")
    own = type(app)(models, app.data, [])

    run(own, tmp_path / "out", program=program, thresholds=calib.Thresholds(min_speedup=1.15))

    assert [integer(tmp_path / "out" / name) for name in ("calm.onnx", "loud.onnx")] == [True, False]


def test_bits_go_to_the_graph_that_needs_them(app, tmp_path, rng):
    (models := tmp_path / "models").mkdir()
    text = "g (float[N,48] x) => (float[N,48] y) { a = MatMul(x, w1)\n y = MatMul(a, w2) }"
    for name in ("a.onnx", "b.onnx"):
        save(parse(text, w1=matrix(rng, 48, 256), w2=matrix(rng, 256, 48)), models, name)
    limits = calib.Thresholds(max_size=46_000, outputs={"a.onnx:y": calib.OutputThresholds(min_sqnr=29)})

    run(
        type(app)(models, app.data, []),
        tmp_path / "out",
        program=in_turn(models, "a.onnx", "b.onnx"),
        thresholds=limits,
    )

    strict, other = ((tmp_path / "out" / name).stat().st_size for name in ("a.onnx", "b.onnx"))
    assert 1.15 * other < strict <= 46_000 - other


def test_the_graphs_are_fitted_to_a_limit_on_memory(app, tmp_path):
    usual = run(app, tmp_path / "usual").comparison.quantized_model.memory_bytes

    report = run(app, tmp_path / "out", thresholds=calib.Thresholds(max_memory=usual - 1000))

    assert 0.7 * usual < report.comparison.quantized_model.memory_bytes <= usual - 1000


def test_a_range_and_the_layer_analysis_know_each_graph(app, tmp_path):
    options = calib.Options(ranges={"inner/items.onnx:active": (-0.01, 0.01)}, activations="static", effort="fast")

    report = run(app, tmp_path / "out", options=options, compare_options=calib.CompareOptions(layers="quick"))

    assert {check.output.partition(":")[0] for check in report.failures} <= {"inner/items.onnx", "label"}
    assert report.comparison.ranked_layers[0].name.startswith("inner/items.onnx:")
    assert report.comparison.ranked_layers[0].harm_sqnr_db < 10


def test_files_that_the_program_fails_on_can_be_skipped(app, tmp_path):
    (bad := tmp_path / "bad.npy").write_text("no array")
    files, options = [*sorted(app.data.iterdir())[:6], bad], calib.DataOptions(skip_bad=True)

    report = calib.compare_files(app.models, app.models, files, program=app.labels, data_options=options)

    assert report.comparison.samples == 6
    assert any(f"Skipped {bad}" in warning for warning in report.warnings)


def test_a_single_graph_has_encodings(app, tmp_path):
    options, file = calib.Options(activations="static", effort="fast"), tmp_path / "encodings.json"
    program, graph = in_turn(app.models, "classes.onnx"), app.models / "classes.onnx"

    calib.run(graph, app.data, tmp_path / "out.onnx", program=program, options=options, export_encodings=file)

    assert "x" in {entry["name"] for entry in json.loads(file.read_text())["encodings"]}


@pytest.mark.parametrize(("scale", "shrink"), [(1, 2), (1e-7, 1), (1e6, 1)], ids=["usual", "tiny", "huge"])
def test_leftover_weights_are_halved_where_float16_holds_them(tmp_path, rng, scale, shrink):
    model = parse("g (float[N,256] x) => (float[N,256] y) { y = MatMul(x, w) }", w=scale * normal(rng, 256, 256))
    before, after, feeds = save(model, tmp_path), tmp_path / "after.onnx", [{"x": normal(rng, 2, 256)}]

    ir.save(store_in_float16(ir.load(before)), after)

    assert round(before.stat().st_size / after.stat().st_size) == shrink
    assert sqnr(outputs(before, feeds), outputs(after, feeds)) > 60
