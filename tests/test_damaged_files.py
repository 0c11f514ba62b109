"""Stored files that were damaged or edited: the result is a model or an InputError, and never a fault."""

import json
from pathlib import Path

import numpy as np
import pytest

import calib
from calib.archive import write_archive
from calib.gate.baseline import read_baseline

STORED = Path(__file__).with_name("stored") / "v1"


def statistics_with(path, edit):
    with np.load(STORED / "model.stats") as archive:
        arrays = dict(archive)
    edit(arrays)
    write_archive(path, arrays.items(), 0)
    return path


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("counts", lambda counts: counts * 0, "counts are zero"),
        ("counts", lambda counts: -counts, "counts are zero, negative"),
        ("counts", lambda counts: counts[:-1], "in counts, the number of values"),
        ("keys", lambda keys: keys[::-1], "keys are out of order"),
        ("bounds", lambda bounds: bounds * np.nan, "bounds are NaN"),
        ("bounds", lambda bounds: bounds * 100, "bounds are not ranges inside"),
        ("batch_ranges", lambda table: table * np.nan, "only one of its counts and its batch_ranges"),
        ("batch_ranges", lambda table: table[..., ::-1], "not a finite minimum and maximum"),
        ("batch_ranges", lambda table: table * 2, "disagree"),
        ("limbs", lambda limbs: limbs + 100, "limbs"),
        ("sums", lambda sums: -sums, "squares are negative"),
    ],
)
def test_statistics_that_no_pass_could_give_are_refused(name, change, message, tmp_path):
    path = statistics_with(tmp_path / "stats", lambda arrays: arrays.update({name: change(arrays[name])}))

    with pytest.raises(calib.InputError, match=message):
        calib.quantize(STORED / "model.onnx", path, tmp_path / "out.onnx")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda found: found.update(outputs=[]), "any model would pass"),
        (lambda found: found["outputs"][0].update(sqnr_db=None, agreement=None), "any model would pass"),
        (lambda found: found["outputs"][0].update(sqnr_db=float("nan")), r"comparison.outputs\[0\].sqnr_db"),
        (lambda found: found["quantized_model"].update(bytes="many"), "comparison.quantized_model.bytes"),
    ],
)
def test_a_baseline_that_holds_a_model_to_nothing_is_refused(edit, message, tmp_path):
    report = json.loads((STORED / "report.json").read_text())
    edit(report["comparison"])
    (tmp_path / "old.json").write_text(json.dumps(report))

    with pytest.raises(calib.InputError, match=message):
        read_baseline(tmp_path / "old.json")
