"""The new folder gets what the program needs, and nothing else of the user's."""

import shutil
import sys

import pytest

import calib

# C's fopen reads as a native library does, unseen by Python.
SCRIPT = """
import ctypes, hashlib, sys
from pathlib import Path
import numpy as np, onnxruntime as ort

models = {models}
is_there = lambda name: ctypes.CDLL(None).fopen(bytes(models / name), b"r") != 0
names, session = (models / "names.txt").read_text().split(), ort.InferenceSession(models / "classes.onnx")
with (models / "log.txt").open("a+") as log:
    log.write(sys.argv[2])
{more}
for file in sys.argv[2:]:
    print(names[int(session.run(None, dict(x=np.load(file)))[0][0, :6].argmax())])
"""
PRIVATE = ("notes.txt", ".env", "train/chats.jsonl", "assets/keys.json")
NEEDED = {"classes.onnx", "inner/items.onnx", "unused.onnx", "names.txt", "LICENSE", "tokenizer.json"}
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the program calls libc")


@pytest.fixture
def run(app, tmp_path):
    root, out = shutil.copytree(app.models, tmp_path / "models"), tmp_path / "out"
    for name in (*PRIVATE, "assets/pieces.bin", "LICENSE", "tokenizer.json"):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text("{}")

    def run(more="", models="Path(sys.argv[1].removeprefix('--models='))", word=f"--models={root}"):
        program = [sys.executable, "-c", SCRIPT.format(models=models, more=more), word, "{files}"]
        few = {"options": calib.Options(effort="fast"), "data_options": calib.DataOptions(limit=6)}
        report = calib.run(root, app.data, out, program=program, machine=calib.Machine(threads=1), **few)
        files = {file.relative_to(out).as_posix() for file in out.rglob("*") if file.is_file()}
        outcome = next((check.outcome for check in report.checks if check.kind == "new folder"), None)
        return files - {".calib-files.json"}, outcome, " ".join(report.warnings)

    return run


def test_a_file_that_only_native_code_reads_is_found_and_no_other_is_copied(run):
    files, outcome, notes = run("names = names if is_there('assets/pieces.bin') else names[::-1]")

    assert files == NEEDED | {"assets/pieces.bin"}
    assert outcome == "passed"
    assert "Left out of the new folder: assets/keys.json, classes.npy, log.txt, notes.txt, train/." in notes


def test_a_program_that_refuses_the_new_graphs_fails(run, app):
    check = f"assert (models / 'classes.onnx').stat().st_size == {(app.models / 'classes.onnx').stat().st_size}"

    assert run(check)[:2] == (NEEDED, "failed")


@pytest.mark.parametrize("word", ["unused", "{root}"], ids=["not named", "named and ignored"])
def test_a_folder_that_could_not_be_tried_is_said_to_be_so(run, tmp_path, word):
    root = tmp_path / "models"

    files, outcome, notes = run("(models / '.env').read_text()", f"Path({str(root)!r})", word.format(root=root))

    assert (files, outcome) == (NEEDED, None)
    assert notes.count("Try the program on the new folder") == 1
    assert ".env, assets, classes.npy" in notes
