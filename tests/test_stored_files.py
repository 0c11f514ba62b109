"""Files that a release wrote must open in every later one. Never regenerate them: add a folder for a new version."""

from pathlib import Path

import numpy as np
import pytest

import calib
from graphs import outputs, sqnr

pytestmark = pytest.mark.parametrize(
    "folder", sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda path: path.name
)


def feeds(folder):
    return [{"x": np.load(folder / "samples.npy")}]


def test_statistics_still_give_a_model(folder, tmp_path):
    result = calib.quantize(folder / "model.onnx", folder / "model.stats", tmp_path / "out.onnx")

    assert {layer.form for layer in result.layers.values()} == {"static"}
    assert sqnr(outputs(folder / "model.onnx", feeds(folder)), outputs(result.path, feeds(folder))) > 30


def test_a_plan_still_gives_its_model(folder, tmp_path):
    result = calib.quantize(folder / "model.onnx", output=tmp_path / "out.onnx", plan=folder / "plan.json")

    np.testing.assert_array_equal(
        outputs(result.path, feeds(folder)), outputs(folder / "quantized.onnx", feeds(folder))
    )


def test_a_report_still_serves_as_a_baseline(folder, tmp_path):
    thresholds = calib.Thresholds(baseline=folder / "report.json")

    report = calib.run(
        folder / "model.onnx",
        folder / "samples.npy",
        tmp_path / "out.onnx",
        plan=folder / "plan.json",
        evaluation=folder / "samples.npy",
        thresholds=thresholds,
    )

    assert report.passed
    assert any("baseline" in check.name for check in report.checks)
