import csv
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import calib
from calib_cli.group import cli
from graphs import interface, kernels, noise, parse, residual_cnn, save, save_feeds

SAMPLES = Path(__file__).parents[2] / "sample_models"
COMMAND = [sys.executable, "-c", "from calib_cli.main import main; main()"]


def calib_cli(*words):
    return CliRunner().invoke(
        cli, [word for text in words for word in (text.split() if isinstance(text, str) else [str(text)])]
    )


@pytest.fixture
def here(tmp_path, rng, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(residual_cnn(rng), tmp_path)
    save_feeds(noise(rng, 1, 3, 8, 8, count=20), tmp_path / "data")
    return tmp_path


def listing(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["cnn", "transformer"])
def test_the_sample_models_become_small_accurate_integer_models(tmp_path, name):
    folder = SAMPLES / name

    report = calib.run(
        folder / "model.onnx",
        folder / "data",
        tmp_path / "out.onnx",
        data_options=calib.DataOptions(labels=folder / "labels.csv"),
        thresholds=calib.Thresholds(min_sqnr=30),
    )

    integer, total = report.comparison.integer_layers
    assert report.passed
    assert report.comparison.shrink > 3
    assert integer > total / 2


def test_run_writes_a_model_and_a_report(here):
    result = calib_cli("run model.onnx --data data --report report.json")

    report = json.loads((here / "report.json").read_text())
    assert result.exit_code == 0
    assert re.search(r"model.int8.onnx passed all \d+ checks, on 8 held-back samples", result.stdout)
    assert "\x1b" not in result.output
    assert interface(here / "model.int8.onnx") == interface(here / "model.onnx")
    assert len(report["quantization"]["tensors"][0]["batches"]["scale"]) == 12


def test_with_few_samples_the_report_says_what_it_measured_on(here, rng):
    save_feeds(noise(rng, 1, 3, 8, 8, count=3), here / "few")

    assert "calibration" in calib_cli("run model.onnx --data few").stdout.partition("It is")[0]


def test_a_failed_gate_exits_1_and_still_writes(here):
    result = calib_cli("run model.onnx --data data --min-sqnr 99 -o out.onnx --report report.json")

    assert result.exit_code == 1
    assert (here / "out.onnx").exists()
    assert (here / "report.json").exists()


def test_a_fault_exits_3(here, monkeypatch):
    monkeypatch.setattr("calib.output.file.write_graph", lambda *_: 1 / 0)
    before = listing(here)

    result = calib_cli("run model.onnx --data data")

    assert (result.exit_code, listing(here)) == (3, before)
    assert "A fault in calib" in result.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run gone.onnx --data data", "gone.onnx: cannot be read"),
        ("run cut.onnx --data data", "cut.onnx: not an ONNX model, or a truncated one"),
        ("run data/0000.npz --data data", "not an ONNX model"),
        ("run empty.onnx --data data", "empty.onnx: not an ONNX model"),
        ("run unknown.onnx --data data", "ONNX Runtime cannot load it"),
        ("run plain.onnx --data data", "it has no convolution"),
        ("run model.onnx --data nothing", "nothing"),
        ("run model.onnx --data bad", "0005.npz"),
        ("run model.onnx --data data --eval bad", "0005.npz"),
        ("run model.onnx --data data -o model.onnx", "would replace an input"),
        ("run model.onnx --data data -o data/0003.npz", "would replace an input"),
        ("run model.onnx --data data -o gone/out.onnx", "cannot be written"),
        ("run model.onnx --data data -o a.json --report a.json", "two outputs"),
        ("run model.onnx --data data --exclude *", "every layer would stay in float"),
        ("run model.onnx --data data --range r22=0:1", "Did you mean 'r2'"),
        ("run model.onnx --data data --range x=1", "TENSOR=MIN:MAX"),
        ("run model.onnx --data data --range x=2:1", "not a range"),
        ("run model.onnx --data data --block-size 32", "only int4"),
        ("run model.onnx --data data --provider Warp", "no provider 'Warp'"),
        ("run model.onnx --data data --plan model.onnx", "not a plan"),
        ("collect model.onnx --data data -o s --shard 2/2", "no shard 2 of 2"),
        ("quantize model.onnx", "needs statistics or a plan"),
        ("quantize model.onnx --stats model.onnx", "not a statistics file"),
        ("merge gone -o s", "gone: cannot be read"),
        ("inspect model.onnx --data data --tensor r22 --bins 4 --offset 0 --range 1", "Did you mean 'r2'"),
    ],
)
def test_bad_input_exits_2_and_changes_nothing(here, rng, words, message):
    (here / "cut.onnx").write_bytes((here / "model.onnx").read_bytes()[:900])
    (here / "empty.onnx").touch()
    for name, op in (("plain", "Relu"), ("unknown", "Wobble")):
        save(parse(f"g (float[N,3,8,8] x) => (float[N,3,8,8] y) {{ y = {op}(x) }}"), here, f"{name}.onnx")
    (here / "nothing").mkdir()
    np.savez(save_feeds(noise(rng, 1, 3, 8, 8), here / "bad") / "0005.npz", x=np.full((1, 3, 8, 8), np.nan))
    before = listing(here)

    result = calib_cli(words)

    assert (result.exit_code, listing(here)) == (2, before), result.output
    assert message in result.stderr


@pytest.mark.skipif(os.name != "posix", reason="signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_no_partial_file(here, number):
    (here / "slow.py").write_text(
        "import time\ndef score(predictions):\n    print('in', flush=True)\n    time.sleep(60)\n"
    )
    (here / "out.onnx").write_text("the last good one")
    before = listing(here)
    words = [*COMMAND, *["run", "model.onnx", "-o", "out.onnx", "--data", "data", "--metric", "slow.py:score"]]

    with subprocess.Popen(words, stdout=subprocess.PIPE, env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}) as process:
        assert process.stdout.readline() == b"in\n"
        process.send_signal(number)

    assert (process.returncode, listing(here)) == (130, before)


@pytest.mark.parametrize("words", [[], ["run"], ["inspect"]])
def test_help_imports_nothing_heavy(words):
    ran = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], *words, "--help"], capture_output=True, text=True, check=True
    )

    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in ran.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"numba", "numpy", "onnx", "onnx_ir", "onnxruntime"}


def test_collect_merge_quantize_and_compare(here):
    steps = [f"collect model.onnx --data data --shard {index}/2 -o {index}.stats" for index in (0, 1)]
    steps += ["merge 1.stats 0.stats -o all.stats", "quantize model.onnx --stats all.stats -o out.onnx"]
    steps += ["compare model.onnx out.onnx --data data --min-sqnr 25", "inspect out.onnx --target cpu"]
    steps += ["run model.onnx --data data --eval data --effort fast -o fast.onnx"]

    assert [calib_cli(step).exit_code for step in steps] == [0] * 7
    assert (here / "out.onnx").read_bytes() == (here / "fast.onnx").read_bytes()
    refused = calib_cli("inspect out.onnx --target TensorRT")
    assert (refused.exit_code, "c1_node: the bias must stay in float" in refused.stdout) == (1, True)


def test_settings_and_rules_come_from_the_config_file(here):
    (here / "calib.toml").write_text(
        'data = "data"\noutput = "out.onnx"\n'
        '[[rules]]\nmatch = "c?_node"\nexclude = true\n[[rules]]\nmatch = "c2*"\nexclude = false\n'
    )

    assert calib_cli("run model.onnx").exit_code == 0
    assert kernels(here / "out.onnx")["QLinearConv"] == 1
    refused = calib_cli("collect model.onnx")
    assert (refused.exit_code, "out.onnx" in refused.output) == (2, False)
    (here / "calib.toml").write_text('[[rules]]\nmatch = "Conv"\nschema = "qsymms8"\n')
    assert "Did you mean 'scheme'" in calib_cli("run model.onnx --data data").stderr


def test_every_format_of_the_same_samples_gives_the_same_model(here):
    arrays = [np.load(file)["x"] for file in sorted((here / "data").iterdir())]
    np.save(here / "stacked.npy", np.concatenate(arrays))
    (here / "raw").mkdir()
    for index, array in enumerate(arrays):
        array.tofile(here / "raw" / f"{index}.raw")
        np.savetxt(here / f"{index}.txt", array.reshape(1, -1), "%.9g")
    (here / "list.csv").write_text("".join(f"{index}, 0, {index}.txt\n" for index in range(len(arrays))))

    for source in ("data", "stacked.npy", "raw", "list.csv"):
        assert calib_cli(f"run model.onnx --data {source} -o {source}.onnx").exit_code == 0

    assert len({(here / f"{source}.onnx").read_bytes() for source in ("data", "stacked.npy", "raw", "list.csv")}) == 1


def test_inspect_draws_a_tensor_and_writes_its_batches_as_text(tmp_path, rng, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = parse(
        "g (float[1,4] x) => (float[1,4] y) { h = MatMul(x, w)  y = MatMul(h, w) }", w=np.eye(4, dtype=np.float32)
    )
    model.graph.node[0].output[0] = model.graph.node[1].input[0] = "=[red]1+1"
    save(model, tmp_path)
    save_feeds([{"x": np.float32([[-1, 0, 1, 3]]) * gain} for gain in (1, 2)], tmp_path / "data")
    calib_cli("collect model.onnx --data data -o stats")

    drawn = calib_cli("inspect stats --tensor =[red]1+1 --csv table.csv")
    counted = calib_cli("inspect model.onnx --data data --tensor =[red]1+1 --bins 2 --offset -1 --range 4")

    assert "=[red]1+1\n8 values from -2 to 6" in drawn.stdout
    assert "=[red]1+1" in calib_cli("inspect stats").stdout
    assert list(csv.reader((tmp_path / "table.csv").read_text().splitlines())) == [
        ["tensor", "batch", "min", "max", "scale", "zero_point"],
        ["'=[red]1+1", "0000.npz", "-1.0", "3.0", str(float(np.float32(4 / 255))), "64"],
        ["'=[red]1+1", "0001.npz", "-2.0", "6.0", str(float(np.float32(8 / 255))), "64"],
    ]
    assert [line.split()[:3] for line in counted.stdout.splitlines()[3:]] == [["0", "-1", "3"], ["1", "1", "2"]]
