import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import calib
from calib.folders.web_config import web_config
from graphs import mlp, noise

KEY = "transformers.js_config"
OTHERS = {
    "dtype": {"model": "q4"},
    "use_external_data_format": True,
    "device_config": {"webgpu": {"dtype": "q4f16", "use_external_data_format": 2}, "webnn": {"free": 1}},
}


@pytest.mark.parametrize(("graph", "dtype"), [("onnx/model.onnx", "fp32"), ("onnx/model_quantized.onnx", "q8")])
def test_every_device_is_sent_to_the_graph_that_is_there(graph, dtype):
    devices = {"webgpu": {"dtype": dtype}, "webnn": {"free": 1}}

    assert web_config({KEY: OTHERS}, {Path(graph): False})[KEY] == {
        "dtype": dtype,
        "use_external_data_format": {},
        "device_config": devices,
    }


def test_no_variant_is_named_where_transformers_js_finds_none():
    assert "dtype" not in json.dumps(web_config({KEY: OTHERS}, {Path("model.onnx"): False}))


@pytest.mark.parametrize(
    ("options", "dtype", "name"),
    [
        ({"weights": "float16"}, "fp16", "model_fp16.onnx"),
        ({"weights": "int4", "float_type": "float16"}, "q4f16", "model_q4f16.onnx"),
        ({"rules": [calib.Rule("MatMul", weights="int4")]}, "q4", "model_q4.onnx"),
        ({"float_type": "float16", "optimize": "coverage"}, "q8", "model_quantized.onnx"),
    ],
)
def test_a_graph_is_named_for_what_it_holds(options, dtype, name, tmp_path):
    rng, root = np.random.default_rng(0), tmp_path / "model"
    root.mkdir()
    onnx.save(mlp(rng), root / "model.onnx")
    (root / "config.json").write_text('{"model_type": "tiny"}')

    asked = calib.Options(effort="fast", file_names="transformers.js", **options)
    report = calib.run(root, noise(rng, 1, 4, 32), tmp_path / "out", options=asked)

    assert [*(tmp_path / "out/onnx").iterdir()] == [tmp_path / "out/onnx" / name]
    assert Path(report.comparison.quantized_model.path).name == name
    assert json.loads((tmp_path / "out/config.json").read_text())[KEY] == {"dtype": dtype}
