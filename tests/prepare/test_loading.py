import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir

from calib.graph import files
from calib.graph.external import stored_tensors
from graphs import all_initializers, matrix, parse, save


def test_a_large_model_keeps_no_tensor_in_its_parsed_file(tmp_path, rng, monkeypatch):
    text = """g (float[4,8] x) => (float[32] y) {
        s = Constant<value=int64[1] {-1}>()  h = MatMul(x, w)  y = Reshape(h, s)
    }"""
    others = {"flags": np.array([True, False]), "nibbles": np.array([-8, 7, 1], ml_dtypes.int4)}
    model = parse(text, 21, w=matrix(rng, 8, 8), **others)
    monkeypatch.setattr(files, "_LEAST_COPIED_OUT", 0)

    loaded = files.load_model(save(model, tmp_path))
    files.save_model(loaded, tmp_path / "again.onnx", external=False)

    assert [type(tensor) for tensor, _ in stored_tensors(loaded)] == [ir.Tensor] * 4
    np.testing.assert_equal(all_initializers(onnx.load(tmp_path / "again.onnx").graph), all_initializers(model.graph))
