import onnx
import pytest

import calib
import translators
from graphs import all_nodes, kernels

MERGED = "decoder_model_merged.onnx"
SIZE = 98_000  # under that in int8


@pytest.fixture
def run(tmp_path):
    model = translators.write_folder(tmp_path / "model", "merged")
    prompts = translators.write_prompts(tmp_path / "prompts.txt", 40)
    return lambda **given: calib.run(model, prompts, tmp_path / "out", **given)


def divergence(report):
    return next(figure.value for figure in report.comparison.tasks[0].figures if figure.name == "KL divergence")


def test_a_merged_decoder_with_compensated_4_bit_blocks_loads(run, tmp_path):
    report = run(options=calib.Options(weights="int4"))

    assert kernels(tmp_path / "out" / MERGED)["MatMulNBits"]
    assert divergence(report) < 0.1


def test_a_merged_decoder_is_fitted_to_a_size_with_weights_that_fold(run, tmp_path):
    report = run(thresholds=calib.Thresholds(max_size=SIZE))

    assert 0.9 * SIZE < sum(path.stat().st_size for path in (tmp_path / "out").glob("*.onnx")) <= SIZE
    assert "BitShift" in {node.op_type for node in all_nodes(onnx.load(tmp_path / "out" / MERGED).graph)}
    assert "BitShift" not in kernels(tmp_path / "out" / MERGED)
    assert any("expanded at load" in note for note in report.quantization.notes)
