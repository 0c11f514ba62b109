from pathlib import Path

import numpy as np
import pytest

import calib
from graphs import outputs

STORED = Path(__file__).parents[1] / "stored" / "int4"


@pytest.mark.parametrize("revision", [1, 2])
def test_a_released_plan_with_int4_layers_and_roundings_still_gives_its_model(revision, tmp_path):
    feeds = [{"x": np.load(STORED / "samples.npy")}]

    result = calib.quantize(STORED / "model.onnx", output=tmp_path / "out.onnx", plan=STORED / f"plan_{revision}.json")

    np.testing.assert_array_equal(outputs(result.path, feeds), outputs(STORED / f"quantized_{revision}.onnx", feeds))
