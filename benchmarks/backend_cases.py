"""Put every model of ONNX's backend test suite that ONNX Runtime can run through `calib run`, and count the outcomes.

python benchmarks/backend_cases.py
"""

import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.backend.test
import onnxruntime as ort
from click.testing import CliRunner
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

from calib_cli.group import cli

KINDS = ("node", "simple")


def cases() -> Iterator[tuple[str, onnx.ModelProto, list[Any]]]:
    with warnings.catch_warnings(action="ignore"):
        found = [case for kind in KINDS for case in load_model_tests(kind=kind)]
    for case in found:
        if case.model is not None and case.data_sets:
            yield case.name, case.model, list(case.data_sets[0][0])
        elif case.model_dir:
            files = sorted(Path(case.model_dir, "test_data_set_0").glob("input_*.pb"))
            yield case.name, onnx.load(Path(case.model_dir, "model.onnx")), [onnx.load_tensor(file) for file in files]
    for path in sorted(Path(onnx.backend.test.__file__).parent.glob("data/light/*.onnx")):
        yield path.stem, onnx.load(path), []


def feed_for(session: ort.InferenceSession, inputs: list[Any]) -> dict[str, Any]:
    given = inputs or [np.random.default_rng(0).random(value.shape, np.float32) for value in session.get_inputs()]
    arrays = [numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else item for item in given]
    arrays = [np.asarray(item) if isinstance(item, np.generic) else item for item in arrays]
    return {value.name: array for value, array in zip(session.get_inputs(), arrays, strict=False)}


def outcome(model: onnx.ModelProto, inputs: list[Any], folder: Path) -> tuple[str, str]:
    path, output = folder / "model.onnx", folder / "out.onnx"
    onnx.save(model, path)
    try:
        session = ort.InferenceSession(path)
        feed = feed_for(session, inputs)
        session.run(None, feed)
    except Exception:
        return "ONNX Runtime cannot run it", ""
    (folder / "data").mkdir()
    storable = {
        name: np.asarray(a, str if np.asarray(a).dtype == object else None)
        for name, a in feed.items()
        if isinstance(a, np.ndarray)
    }
    np.savez(folder / "data" / "0.npz", **storable)
    result = CliRunner().invoke(cli, ["run", str(path), "--data", str(folder / "data"), "-o", str(output)])
    if result.exit_code in (0, 1):
        ort.InferenceSession(output).run(None, feed)
    return f"exit {result.exit_code}", result.output


def main() -> None:
    ort.set_default_logger_severity(4)
    counts: Counter[str] = Counter()
    for name, model, inputs in cases():
        with tempfile.TemporaryDirectory() as folder:
            kind, text = outcome(model, inputs, Path(folder))
        counts[kind] += 1
        if kind.startswith("exit"):
            print(name, kind, text.strip().splitlines()[-1].replace(folder, "") if kind in ("exit 2", "exit 3") else "")
    print(dict(counts))
    sys.exit(bool(counts["exit 3"]))


if __name__ == "__main__":
    main()
