"""Run a quantized model on its target's runtime, and print the SQNR of its first output there and on this CPU.

    python benchmarks/runtimes.py RUNTIME FLOAT QUANTIZED DATA [SAMPLES]

DATA holds one .npz for each sample. RUNTIME is one of:

    qnn, openvino  need calib's extras of those names
    web            needs Node.js, and `npm install onnxruntime-web` in a folder that NODE_PATH names
    arm            needs ARM_PYTHON, the command of an aarch64 Python with onnxruntime: `qemu-aarch64 -L ROOT ...`.
                   Under qemu, ONNX Runtime crashes unless ROOT/proc/cpuinfo describes an Arm CPU
"""

import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from calib.graph.files import load_model
from calib.runtime.session import Session
from calib.runtime.shipped import RUNTIMES

ON_ARM = """
import platform, sys, numpy as np, onnxruntime as ort
session = ort.InferenceSession(sys.argv[1])
for index, file in enumerate(sys.argv[3:]):
    session.run(None, dict(np.load(file)))[0].tofile(f"{sys.argv[2]}/{index}.out")
print(f"ONNX Runtime {ort.__version__} on {platform.machine()}")
"""


def first_outputs(runtime, files):
    return [next(iter(runtime.run(dict(np.load(file))).values())) for file in files]


def in_process(name, source, model, files):
    runtime = RUNTIMES[name](load_model(model))
    return first_outputs(runtime, files), " ".join(runtime.notes)


def on_the_web(source, model, files):
    with tempfile.TemporaryDirectory() as folder:
        feeds = []
        for index, file in enumerate(files):
            feeds.append([])
            for position, (name, array) in enumerate(np.load(file).items()):
                array.tofile(raw := f"{folder}/{index}.{position}.in")
                feeds[-1].append({"name": name, "type": array.dtype.name, "shape": array.shape, "file": raw})
        Path(folder, "feeds.json").write_text(json.dumps(feeds))
        script = Path(__file__).with_name("web_runner.cjs")
        before, after = json.loads(subprocess.check_output(["node", script, source, model, folder]))
        speedup = statistics.median(slow / fast for slow, fast in zip(before, after, strict=True))
        return written(folder, files), f"{speedup:.2f} times as fast as float"


def on_arm(source, model, files):
    with tempfile.TemporaryDirectory() as folder:
        command = [*shlex.split(os.environ["ARM_PYTHON"]), "-c", ON_ARM, model, folder, *files]
        note = subprocess.check_output(command, text=True).strip()
        return written(folder, files), note


def written(folder, files):
    return [np.fromfile(f"{folder}/{index}.out", np.float32) for index in range(len(files))]


def sqnr(wanted, got):
    signal, other = (np.concatenate([np.ravel(array) for array in arrays]).astype(float) for arrays in (wanted, got))
    return 10 * np.log10(np.sum(signal**2) / np.sum((signal - other) ** 2))


def main(runtime, source, model, data, count="16"):
    runners = {"web": on_the_web, "arm": on_arm} | {name: partial(in_process, name) for name in RUNTIMES}
    source, model, files = Path(source), Path(model), sorted(Path(data).glob("*.npz"))[: int(count)]
    wanted, here = (first_outputs(Session(path), files) for path in (source, model))
    there, note = runners[runtime](source, model, files)
    print(f"{model.name}: {sqnr(wanted, here):.1f} dB here, {sqnr(wanted, there):.1f} dB on {runtime}. {note}")


if __name__ == "__main__":
    main(*sys.argv[1:])
