"""Files that were damaged or edited: each gives a result or an InputError, and never a fault."""

import json
import random
from pathlib import Path

import numpy as np
import pytest

import calib
import mutations
from calib.archive import write_archive
from calib.gate.baseline import read_baseline
from calib.runtime.session import Session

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


def outcomes(attempt, count):
    """Of seeded attempts. Both must occur, or the damage is too mild or too wild to show anything."""
    results = [attempt(random.Random(seed).randrange) for seed in range(count)]
    accepted = [result for result in results if result is not None]
    assert 0 < len(accepted) < count
    return accepted


def loaded(path):
    return path and Session(path)


def test_any_damaged_plan_is_refused_or_gives_a_model_that_loads(tmp_path):
    outcomes(lambda pick: loaded(mutations.try_plan(tmp_path, mutations.damaged_plan(pick))), 150)


def test_any_damaged_statistics_are_refused_or_give_a_model_that_loads(tmp_path):
    outcomes(lambda pick: loaded(mutations.try_statistics(tmp_path, pick)), 80)


def test_any_damaged_baseline_is_refused_or_has_a_size(tmp_path):
    assert all(baseline.bytes > 0 for baseline in outcomes(lambda pick: mutations.try_baseline(tmp_path, pick), 60))


@pytest.mark.parametrize(("name", "content"), mutations.TEXTS.items(), ids=list(mutations.TEXTS))
def test_any_damaged_table_or_list_is_refused_or_gives_what_the_model_takes(name, content, tmp_path):
    for feeds in outcomes(lambda pick: mutations.try_text(tmp_path, name, mutations.changed_bytes(content, pick)), 150):
        assert feeds and all(feed["x"].dtype == np.float32 and feed["x"].shape[1:] == (3,) for feed in feeds)
