import numpy as np
import onnx
import onnx.parser
import pytest

from calib.data.open import open_dataset
from calib.data.options import DataOptions


@pytest.fixture
def model(tmp_path):
    """Save a model with these inputs. Most tests never run it, so by default it only has an output to show."""

    def save(inputs, outputs="float[N,3] y", body="y = Constant<value_float=0.0>()"):
        path = tmp_path / "model.onnx"
        text = f'<ir_version: 10, opset_import: ["": 21]> g ({inputs}) => ({outputs}) {{ {body} }}'
        onnx.save(onnx.parser.parse_model(text), path)
        return path

    return save


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture
def put(folder):
    """Write text, bytes, an array, a dict of arrays or an image into the data folder."""

    def write(name, content):
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str | bytes):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        elif hasattr(content, "save"):
            content.save(path)
        else:
            with path.open("wb") as file:
                np.savez(file, **content) if isinstance(content, dict) else np.save(file, content)
        return path

    return write


@pytest.fixture
def load():
    return lambda source, model, **options: open_dataset(source, model, DataOptions(**options))
