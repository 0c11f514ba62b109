"""calib is killed before each step that moves a file, and must leave the old model or the new one."""

import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import calib
import translators
from graphs import mlp, noise

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only there can two folders be swapped")

# One process imports calib, and forks a run for each line that it reads. The run is killed at the given step.
SERVER = """
import json, os, signal, sys
import calib.jobs.api, calib.families.encoder_decoder.family, calib.landing as landing

def deadly(step):
    def wrapped(*args, **kwargs):
        global left
        if os.path.basename(args[1]) != "lock" and (left := left - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return step(*args, **kwargs)
    return wrapped

os.rename, os.replace, landing._swap = map(deadly, (os.rename, os.replace, landing._swap))
for line in sys.stdin:
    left, arguments = json.loads(line)
    if not (child := os.fork()):
        calib.quantize(**arguments)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


def served(folder):
    """Each graph's weights as ONNX loads them, and the other files that can be seen."""
    found = {}
    for file in folder.glob("[!.]*"):
        if file.suffix == ".onnx":
            found[file.name] = [tensor.raw_data for tensor in onnx.load(file).graph.initializer]
        elif file.suffix not in (".data", ".landing"):
            found[file.name] = file.read_bytes()
    return found


def file_runs(rng):
    for name in ("old", "new"):
        onnx.save(mlp(rng), f"{name}.onnx", save_as_external_data=True, location=f"{name}.weights")
        calib.collect_statistics(f"{name}.onnx", noise(rng, 1, 4, 32), f"{name}.stats")
        yield {"model": f"{name}.onnx", "statistics": f"{name}.stats", "output": "out/model.onnx"}


def folder_runs(rng):
    prompts = translators.write_prompts(Path("prompts.txt"), 4)
    for name, layout in (("old", "merged"), ("new", "separate")):
        calib.collect_statistics(translators.write_folder(Path(name), layout), prompts, f"{name}.stats")
        options = calib.Options(per_tensor=name == "new")
        calib.quantize(name, f"{name}.stats", f"{name}-first", options=options, save_plan=f"{name}.json")
        yield {"model": name, "plan": f"{name}.json", "output": "out"}


@pytest.mark.slow
@pytest.mark.parametrize("runs", [file_runs, folder_runs])
def test_a_kill_at_any_step_leaves_the_old_model_or_the_new_one(runs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (first, second), out = runs(np.random.default_rng(0)), Path("out")
    out.mkdir()
    (out / "results.csv").write_text("mine")
    calib.quantize(**first)
    old, seen = served(shutil.copytree(out, Path("before"))), []
    calib.quantize(**second)
    new, names = served(out), sorted(out.iterdir())

    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", SERVER], stdin=pipe, stdout=pipe, text=True) as server:
        for step in itertools.count():
            shutil.rmtree(out)
            shutil.copytree("before", out)
            print(json.dumps([step, second]), file=server.stdin, flush=True)
            if (status := int(server.stdout.readline())) == 0:
                break
            assert status == -9
            seen.append(served(out))
            assert seen[-1] in (old, new), step
            calib.quantize(**second)
            assert (served(out), sorted(out.iterdir())) == (new, names)

    assert old != new == served(out) and len(seen) > 5
