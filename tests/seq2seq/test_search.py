import numpy as np
import onnx
import onnx_ir as ir
import pytest

import calib
from calib.families.encoder_decoder.search import _narrowed, range_for_each_token
from calib.graph.files import load_model
from calib.graph.layers import find_layers
from calib.plan.candidates import Candidates
from calib.plan.model import Form, LayerPlan
from calib.runtime.session import Session
from graphs import matrix, parse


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


@pytest.mark.parametrize(
    ("name", "is_stepped", "kept"),
    [
        ("keys", False, "dynamic per-row float"),
        ("keys", True, "dynamic float"),
        ("scores", False, "static float"),
        ("scores", True, "float"),
    ],
)
def test_a_layer_is_offered_only_the_forms_that_can_serve_it(name, is_stepped, kept, rng):
    text = "g (float[8,8] x) => (float[8,8] scores) { keys = MatMul(x, w)  scores = MatMul(x, keys) }"
    layers = find_layers(ir.from_proto(parse(text, w=matrix(rng, 8, 8))))
    layer = next(layer for layer in layers if layer.name == f"{name}_node")
    forms = "static dynamic per-row float" if layer.weights else "static float"
    offered = Candidates(tuple(LayerPlan(Form(form), "qasymmu8") for form in forms.split()))

    narrowed = _narrowed(layer, offered, in_decoder=is_stepped, is_stepped=is_stepped)

    assert [choice.form for choice in narrowed.choices] == kept.split()
