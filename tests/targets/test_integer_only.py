import numpy as np
import pytest

import calib
from calib.graph.files import load_model
from calib.runtime.providers import is_installed
from calib.runtime.qnn import QnnModel
from calib.runtime.session import Session
from graphs import matrix, mlp, noise, parse, quantized, save, sqnr

BODIES = {
    "gelu": "d = Div(h, root)  e = Erf(d)  a = Add(e, one)  m = Mul(h, a)  g = Mul(m, half)",
    "gelu, halved first": "d = Div(h, root)  e = Erf(d)  a = Add(one, e)  m = Mul(half, h)  g = Mul(m, a)",
    "norm": "g = LayerNormalization(h, ones, ones)",
    "masked softmax": "k = Greater(x, one)  w = Where(k, lowest, h)  s = Softmax(w)  g = Transpose<perm=[0,1,2]>(s)",
}


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_no_node_is_left_in_float(tmp_path, rng, body):
    text = f"g (float[N,6,32] x) => (float[N,6,8] y) {{ h = MatMul(x, w1)  {body}  y = MatMul(g, w2) }}"
    numbers = {"root": 2**0.5, "one": 1, "half": 0.5, "lowest": np.finfo(np.float32).min, "ones": np.ones(32)}
    constants = {name: np.float32(number) for name, number in numbers.items()}
    model, feeds = parse(text, w1=matrix(rng, 32, 32), w2=matrix(rng, 32, 8), **constants), noise(rng, 1, 6, 32)

    result = quantized(tmp_path, model, feeds, target="qnn", integer_only=True, effort="fast")

    result.assert_sound()
    assert not any("stay in float" in note for note in calib.check_target(result.path, "qnn").notes)
    if is_installed("qnn"):
        without_float16 = QnnModel(load_model(result.path), chip=None)
        assert sqnr(Session(result.source).run(feeds[0]).values(), without_float16.run(feeds[0]).values()) > 25
        assert without_float16.fallen_back == {}


def test_inspect_says_what_needs_a_chip_with_float16(tmp_path, rng):
    text = "g (float[6,32] x) => (float[6,32] y) { h = MatMul(x, w)  y = Softmax(h) }"
    result = quantized(tmp_path, parse(text, w=matrix(rng, 32, 32)), noise(rng, 6, 32), target="qnn", effort="fast")

    assert "needs an NPU with float16: 1 Softmax." in calib.check_target(result.path, "qnn").notes[0]


def test_statistics_alone_are_not_enough(tmp_path, rng):
    source, options = save(mlp(rng), tmp_path), calib.Options(target="qnn", integer_only=True)
    calib.collect_statistics(source, noise(rng, 1, 4, 32), tmp_path / "model.stats")

    with pytest.raises(calib.InputError, match="Use `calib run`"):
        calib.quantize(source, tmp_path / "model.stats", options=options)
