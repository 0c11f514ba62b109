import numpy as np
import pytest

import calib
from graphs import filters, noise, normal, parse, quantized


@pytest.mark.parametrize("activation", ["a = Relu(c)", "h = HardSigmoid(c) a = Mul(c, h)"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_a_shift_between_float_convolutions_joins_them(tmp_path, rng, activation, per_channel):
    text = f"""g (float[1,8,6,6] x) => (float[1,8,6,6] y) {{
        c = Conv(x, w1) {activation}
        shifted = Add(a, shift)
        d = Conv<group=8, pads=[1,1,1,1]>(shifted, w2)
        y = Conv(d, w3)
    }}"""
    weights = {"w1": filters(rng, 8, 8, 1, 1), "w2": filters(rng, 8, 1, 3, 3), "w3": filters(rng, 8, 8, 1, 1)}
    model = parse(text, shift=normal(rng, 8, 1, 1) if per_channel else np.float32(0.7), **weights)
    rules = [calib.Rule(name, exclude=True) for name in ("c_node", "d_node")]

    result = quantized(tmp_path, model, noise(rng, 1, 8, 6, 6), rules=rules)

    result.assert_sound(33)
    assert "BatchNormalization" in {node.op_type for node in result.model.graph.node}
    assert "Add" not in result.kernels
