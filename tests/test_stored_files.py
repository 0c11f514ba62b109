"""Files that a release wrote must open in every later one. Never regenerate them: add a folder for a new version."""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

import calib
from calib.profile.file import load_profile
from decoders import WORDS, logits
from graphs import outputs, sqnr

STORED = Path(__file__).with_name("stored")
LANGUAGE = STORED / "language_v1"
HAS_8_BIT_BLOCKS = tuple(map(int, ort.__version__.split(".")[:2])) >= (1, 23)
TOKENS = np.random.default_rng(0).integers(len(WORDS), size=(2, 12))
each_graph = pytest.mark.parametrize("folder", sorted(STORED.glob("v*")), ids=lambda path: path.name)


def feeds(folder):
    return [{"x": np.load(folder / "samples.npy")}]


@each_graph
def test_statistics_still_give_a_model(folder, tmp_path):
    result = calib.quantize(folder / "model.onnx", folder / "model.stats", tmp_path / "out.onnx")

    assert {layer.form for layer in result.layers.values()} == {"static"}
    assert sqnr(outputs(folder / "model.onnx", feeds(folder)), outputs(result.path, feeds(folder))) > 30


@each_graph
def test_a_plan_still_gives_its_model(folder, tmp_path):
    result = calib.quantize(folder / "model.onnx", output=tmp_path / "out.onnx", plan=folder / "plan.json")

    np.testing.assert_array_equal(
        outputs(result.path, feeds(folder)), outputs(folder / "quantized.onnx", feeds(folder))
    )


@each_graph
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

    assert report.passed == json.loads(thresholds.baseline.read_text())["passed"]
    assert {check.passed for check in report.checks if "baseline" in check.name} == {True}


def test_a_profile_keeps_its_rates_and_still_plans(tmp_path):
    folder = STORED / "v2"
    written, options = json.loads((folder / "profile.json").read_text()), calib.Options(profile=folder / "profile.json")

    kernels = load_profile(folder / "profile.json").rates().kernels
    result = calib.quantize(folder / "model.onnx", folder / "model.stats", tmp_path / "out.onnx", options=options)

    assert all(rates.items() <= asdict(kernels[name]).items() for name, rates in written["threads"]["1"].items())
    assert any("profile.json" in note for note in result.notes)


@pytest.mark.parametrize("name", ["int8", "mixed"])
def test_a_language_plan_still_gives_its_model_and_saves_again(name, tmp_path):
    """The mixed one has rows, blocks of 4 and 8 bits, float, a tied table in blocks, and rotations."""
    if name == "mixed" and not HAS_8_BIT_BLOCKS:
        pytest.skip("this ONNX Runtime cannot run the released model either")
    first, again = tmp_path / "first", tmp_path / "again"

    calib.quantize(LANGUAGE / "model", output=first, plan=LANGUAGE / f"{name}.json", save_plan=tmp_path / "plan.json")
    calib.quantize(LANGUAGE / "model", output=again, plan=tmp_path / "plan.json")

    for folder in (first, again):
        np.testing.assert_array_equal(logits(folder / "model.onnx", TOKENS), logits(LANGUAGE / f"{name}.onnx", TOKENS))


def test_language_statistics_still_give_a_model(tmp_path):
    model, statistics = LANGUAGE / "model", LANGUAGE / "model.stats"

    calib.quantize(model, statistics, tmp_path / "whole")
    aimed = calib.quantize(model, statistics, tmp_path / "aimed", options=calib.Options(aim=20, optimize="size"))

    expected = logits(model / "model.onnx", TOKENS)
    released, *ours = (
        np.linalg.norm(logits(graph, TOKENS) - expected)
        for graph in (LANGUAGE / "int8.onnx", tmp_path / "whole/model.onnx", tmp_path / "aimed/model.onnx")
    )
    assert ours[0] < 1.2 * released and ours[1] < 0.1 * np.linalg.norm(expected)
    assert any("it alone adds" in layer.reason for layer in aimed.layers.values())
    assert calib.merge_statistics([statistics], tmp_path / "merged.stats").samples == 20
