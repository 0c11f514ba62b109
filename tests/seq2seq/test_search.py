import numpy as np
import onnx

import calib
from calib.graph.files import load_model
from calib.runtime.session import Session
from calib.seq2seq.search import range_for_each_token


def test_a_whole_text_is_rounded_as_its_tokens_are_one_at_a_time(rng, tmp_path):
    weights = ", ".join(map(str, rng.standard_normal(32 * 48)))
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 18]>
        g (float[1,T,32] x) => (float[1,T,48] y) <float[32,48] w = {{{weights}}}> {{ [layer] y = MatMul(x, w) }}
    """)
    tokens = (rng.standard_normal((1, 5, 32)) * [[[1], [300], [0], [0.1], [7]]]).astype(np.float32)
    options = calib.Options(activations="dynamic", optimize="coverage", effort="fast")
    calib.run(model, [{"x": tokens}], tmp_path / "q.onnx", options=options)
    real, simulated = Session(tmp_path / "q.onnx"), load_model(tmp_path / "q.onnx")

    range_for_each_token(simulated, {"layer"})

    stepped = np.concatenate([real.run({"x": token})["y"] for token in np.split(tokens, 5, 1)], 1)
    np.testing.assert_allclose(Session(simulated).run({"x": tokens})["y"], stepped, rtol=1e-3, atol=1e-4)
    assert not np.allclose(real.run({"x": tokens})["y"], stepped, rtol=0.1)
