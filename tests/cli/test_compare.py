import json

import pytest
from click.testing import CliRunner

from calib_cli.group import cli
from compare.pairs import detector, qdq, save, save_cnn


@pytest.fixture
def compare(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *flags: CliRunner().invoke(cli, ["compare", "float.onnx", "quantized.onnx", "--data", "data", *flags])


def thresholds(tmp_path):
    return json.loads((tmp_path / "r.json").read_text())["thresholds"]


def test_a_healthy_model_exits_0(compare, tmp_path, rng):
    save_cnn(tmp_path, rng)
    result = compare()
    assert (result.exit_code, result.stdout.split()[0]) == (0, "PASSED")


def test_a_failed_gate_exits_1_names_the_slice_and_still_writes_every_report(compare, tmp_path, rng):
    model, feeds = detector(rng)
    save(tmp_path, model, qdq(model, feeds, ["y"]), feeds)
    names = ["r.json", "r.md", "r.xml", "r.html"]

    result = compare(*(f"--report={name}" for name in names))

    assert result.exit_code == 1
    assert "y[:, 4:10, :] is lost" in result.stdout
    assert all("4:10" in (tmp_path / name).read_text(encoding="utf-8") for name in names)


def test_flags_become_thresholds(compare, tmp_path, rng):
    save_cnn(tmp_path, rng)
    flags = "--min-sqnr 99 --min-sqnr y=5 --min-agreement 50% --max-size 1.5MiB --layers off --report r.json"

    assert compare(*flags.split()).exit_code == 0

    found = thresholds(tmp_path)
    assert (found["min_sqnr"], found["outputs"]["y"]["min_sqnr"]) == (99, 5)
    assert (found["min_agreement"], found["max_size"]) == (50, 1_572_864)


def test_the_settings_file_sets_thresholds_for_an_output_and_flags_win(compare, tmp_path, rng):
    save_cnn(tmp_path, rng)
    (tmp_path / "calib.toml").write_text('min-sqnr = 5\nlayers = "off"\n[outputs.y]\nmin-sqnr = 99\n')
    assert [compare(*flags).exit_code for flags in ([], ["--min-sqnr", "y=6"], ["--min-sqnr", "6"])] == [1, 0, 0]

    (tmp_path / "calib.toml").write_text("[outputs.y]\nmin-snr = 99\n")
    result = compare()
    assert (result.exit_code, "Did you mean 'min-sqnr'" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--min-sqnr nan", "not a finite number"),
        ("--min-sqnr y=", "neither a number"),
        ("--min-cosine 99", "from -1 to 1"),
        ("--min-sqnr z=3", "no output of this name"),
        ("--max-size big", "not a size"),
        ("--baseline gone.json", "cannot be read"),
        ("--baseline old.json --report old.json", "would replace an input"),
        ("--report nowhere/r.md", "cannot be written"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(compare, tmp_path, rng, flags, message):
    save_cnn(tmp_path, rng)
    (tmp_path / "old.json").write_text("{}")
    before = set(tmp_path.iterdir())

    result = compare("--report", "r.html", *flags.split())

    assert (result.exit_code, set(tmp_path.iterdir())) == (2, before)
    assert message in result.stderr
