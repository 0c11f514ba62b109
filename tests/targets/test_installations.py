"""What depends on how ONNX Runtime is installed."""

import pytest
from click.testing import CliRunner

import calib
from calib.graph.files import load_model
from calib.runtime import providers
from calib.runtime.versions import oldest_runtime
from calib_cli.group import cli
from graphs import matrix, mlp, noise, parse, quantized, save, save_feeds


@pytest.fixture
def two_builds(tmp_path, monkeypatch):
    record = tmp_path / "onnxruntime_gpu-1.20.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: onnxruntime-gpu\nVersion: 1.20.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    providers.build_clash.cache_clear()
    yield
    providers.build_clash.cache_clear()


def test_two_builds_of_onnx_runtime_are_named_with_the_cure(tmp_path, rng, two_builds):
    cure = "`pip uninstall -y onnxruntime onnxruntime-gpu`, then `pip install onnxruntime-gpu`"

    with pytest.raises(calib.InputError, match=cure):
        providers.resolve_provider("cuda")
    report = quantized(tmp_path, mlp(rng), noise(rng, 1, 4, 32), effort="fast").report
    assert any(cure in warning for warning in report.warnings)


def test_a_missing_extra_is_named(tmp_path, rng, monkeypatch):
    monkeypatch.setitem(providers.EXTRAS, "qnn", "no_such_module")

    with pytest.raises(calib.InputError, match=r"onnx-calib\[qnn\]"):
        providers.resolve_provider("QNN")
    report = quantized(tmp_path, mlp(rng), noise(rng, 1, 4, 32), target="qnn", effort="fast").report
    assert any("has not run on qnn" in warning for warning in report.warnings)


@pytest.mark.parametrize(
    ("options", "oldest"),
    [
        ({}, "1.15"),
        ({"target": "tensorrt", "float_type": "float16"}, "1.17"),
        ({"scheme": "qsymm16"}, "1.18"),
        ({"weights": "int4"}, "1.20"),
        ({"activations": "static", "rules": [calib.Rule("second_node", scheme="qsymm16")]}, "1.20"),
    ],
)
def test_the_oldest_runtime_follows_the_formats(tmp_path, rng, options, oldest):
    result = quantized(tmp_path, mlp(rng), noise(rng, 1, 4, 32), effort="fast", **options)

    assert oldest_runtime(load_model(result.path)) == oldest


def test_a_model_with_custom_ops_runs_only_with_their_library(tmp_path, rng):
    library = pytest.importorskip("onnxruntime_extensions").get_library_path()
    text = """g (float[N,32] x) => (float[N,8] y) {
        h = MatMul(x, w1)  low, high = ai.onnx.contrib.NegPos(h)  y = MatMul(high, w2)
    }"""
    model = parse(text, imports=', "ai.onnx.contrib": 1', w1=matrix(rng, 32, 32), w2=matrix(rng, 32, 8))
    data = save_feeds(noise(rng, 4, 32, count=64), tmp_path / "data")
    command = ["run", str(save(model, tmp_path)), "--data", str(data)]

    given, missing, wrong = (
        CliRunner().invoke(cli, command + flags)
        for flags in (["--custom-ops", library], [], ["--custom-ops", __file__])
    )

    assert (given.exit_code, missing.exit_code, wrong.exit_code) == (0, 2, 2)
    assert "--custom-ops" in missing.output
    assert "cannot load custom ops" in " ".join(wrong.output.split())
