"""A tiny program of two graphs: one embeds the classes at start-up, and one embeds each file."""

import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper

from graphs import matrix, normal, parse, save

WIDTH, CLASSES = 48, 6
SCRIPT = """
import json, sys, time
from pathlib import Path
import numpy as np, onnxruntime as ort

models, files = Path(sys.argv[1]), [*map(Path, sys.argv[2:])]
names = (models / "names.txt").read_text().split()
classes = ort.InferenceSession(models / "classes.onnx").run(None, {"x": np.load(models / "classes.npy")})[0]
session = ort.InferenceSession((models / "inner/items.onnx").read_bytes())
for file in files:
    scores = classes @ session.run(["embedding"], {"x": np.load(file)})[0][0]
    print(json.dumps({"file": file.name, "label": names[scores.argmax()], "at": time.time()}))
"""


@dataclass
class App:
    models: Path
    data: Path
    command: list

    def session(self, name="inner/items.onnx"):
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        return ort.InferenceSession(self.models / name, options)

    def embed(self, file, session=None):
        return (session or self.session()).run(None, {"x": np.load(file)})[0][0]

    def labels(self, files):
        classes = self.session("classes.onnx").run(None, {"x": np.load(self.models / "classes.npy")})[0]
        session = self.session()
        for file in files:
            yield {"label": f"kind {(classes @ self.embed(file, session)).argmax()}"}

    def noisy(self, folder, noise, graph="inner/items.onnx"):
        """A copy of the folder, with noise of this relative size in one graph's weights."""
        shutil.copytree(self.models, folder)
        model, rng = onnx.load(folder / graph), np.random.default_rng(1)
        for tensor in model.graph.initializer:
            array = numpy_helper.to_array(tensor)
            tensor.CopyFrom(
                numpy_helper.from_array(array + noise * array.std() * normal(rng, *array.shape), tensor.name)
            )
        onnx.save(model, folder / graph)
        return folder


@pytest.fixture(scope="session")
def app(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("app"), np.random.default_rng(0)
    models, data = root / "models", root / "data"
    (models / "inner").mkdir(parents=True)
    data.mkdir()
    text = f"""g (float[N,{WIDTH}] x) => (float[N,{WIDTH}] embedding) {{
        first = MatMul(x, w1)
        active = Tanh(first)
        embedding = MatMul(active, w2)
    }}"""
    tower = parse(text, w1=matrix(rng, WIDTH, 96), w2=matrix(rng, 96, WIDTH))
    for name in ("classes.onnx", "inner/items.onnx", "unused.onnx"):
        save(tower, models, name)
    np.save(models / "classes.npy", centres := normal(rng, CLASSES, WIDTH))
    (models / "names.txt").write_text(" ".join(f"kind{index}" for index in range(CLASSES)))
    for index in range(24):
        np.save(data / f"-{index:02}.npy", centres[[index % CLASSES]] + normal(rng, 1, WIDTH) / 2)
    (root / "app.py").write_text(SCRIPT)
    return App(models, data, [sys.executable, str(root / "app.py"), str(models), "{files}"])
