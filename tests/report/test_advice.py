import click
import onnx

import calib
from calib_cli.main import cli
from compare.pairs import CNN_TENSORS, cnn, noise, parse, qdq, report_on, weights


def test_following_the_advice_turns_a_failed_gate_into_a_pass(tmp_path, rng):
    text = """g (float[16,32] x) => (float[16,32] y) {
        a = MatMul(x, w1)  t = Tanh(a)  b = MatMul(t, w2)  s = Sigmoid(b)  y = MatMul(s, w3)
    }"""
    stored = weights(rng, w1=(32, 32), w2=(32, 32), w3=(32, 32))
    # One huge weight that meets only zeros leaves no steps for the others.
    stored["w1"][:, 0], stored["w2"][0, 0] = 0, 200
    onnx.save(parse(text, **stored), tmp_path / "model.onnx")
    feeds = noise(rng, 40, 16, 32)

    def run(*exclude):
        options = calib.Options(exclude=exclude, effort="fast", per_tensor=True, activations="dynamic")
        limits = calib.Thresholds(min_sqnr=30)
        return calib.run(tmp_path / "model.onnx", feeds, tmp_path / "out.onnx", options=options, thresholds=limits)

    before = run()
    flag, layer = before.next_steps[0].flags
    after = run(layer)

    assert (before.passed, flag, layer, after.passed) == (False, "--exclude", "b_node", True)
    assert after.comparison.outputs[0].sqnr_db > before.comparison.outputs[0].sqnr_db + 15


def test_clipping_is_answered_with_a_wider_range_and_every_flag_is_one_that_run_takes(tmp_path, rng):
    model, feeds = cnn(rng, 4)
    limits = calib.Thresholds(min_speedup=1e6, max_size=1)
    report = report_on(tmp_path, model, qdq(model, feeds, CNN_TENSORS, {"flat": 0.1}), feeds, thresholds=limits)

    offered = [step.flags for step in report.next_steps]
    assert offered[:3] == [("--exclude", "y_node"), ("--method", "minmax"), ("--activations", "dynamic")]
    for flags in offered:
        arguments = [str(tmp_path / "float.onnx"), "--data", str(tmp_path / "data"), *flags]
        cli.commands["run"].make_context("run", arguments, parent=click.Context(cli))
