"""A single graph's 4-bit weights are rounded as a language model's are."""

import numpy as np
import pytest

import calib
from calib.encode.basis import Basis
from calib.numerics.compensation import damped
from calib.numerics.rounding import Format
from graphs import matrix, normal, outputs, parse, quantized, sqnr


def product(weights):
    rows, columns = weights.shape
    return parse(f"g (float[N,{rows}] x) => (float[N,{columns}] y) {{ y = MatMul(x, w) }}", w=weights)


def test_a_product_is_rounded_with_its_whole_hessian(tmp_path, rng):
    """Its inputs correlate too widely for bands."""
    weights, inputs = matrix(rng, 640, 64), normal(rng, 4096, 200) @ matrix(rng, 200, 640) + normal(rng, 4096, 640) / 4
    seen, other = inputs[:3584], [{"x": inputs[3584:]}]
    directly = Basis(damped(seen.T @ seen, len(seen))).round(weights.T, Format(4, 32)).decoded()

    result = quantized(tmp_path, product(weights), [{"x": x} for x in np.split(seen, 32)], weights="int4")

    wanted = outputs(result.source, other)
    engine, written = sqnr(wanted, [(other[0]["x"] @ directly.T).ravel()]), sqnr(wanted, outputs(result.path, other))
    assert written > engine - 0.7 > 25.5


def test_loud_inputs_with_quiet_weights_are_rotated(tmp_path, rng):
    gains = np.exp(2 * normal(rng, 128))
    feeds = [{"x": normal(rng, 32, 128) * gains} for _ in range(24)]
    model = product(matrix(rng, 128, 64) / gains[:, None])

    result = quantized(tmp_path, model, feeds, weights="int4")
    plain = quantized(tmp_path, model, feeds, weights="int4", effort="fast", name="plain.onnx")

    result.assert_sound(max(plain.sqnr() + 10, 15))
    assert (result.kernels["MatMulNBits"], result.kernels["Mul"]) == (1, 1)


@pytest.mark.parametrize("float_type", ["float32", "float16"])
def test_a_rule_gives_a_table_4_bits_on_disk_and_in_memory(tmp_path, rng, float_type):
    text = "g (int64[N,T] x) => (float[N,T,72] y) { rows = Gather(table, x)  y = Tanh(rows) }"
    model, feeds = (
        parse(text, table=normal(rng, 900, 72) / 4),
        [{"x": rng.integers(900, size=(2, 9))} for _ in range(8)],
    )
    options = {"rules": [calib.Rule("Gather", weights="int4")], "float_type": float_type}

    result = quantized(tmp_path, model, feeds, thresholds=calib.Thresholds(max_memory=62_000), **options)

    result.assert_sound(20)
    assert result.path.stat().st_size < 900 * 72
    assert next(check for check in result.report.checks if check.kind == "memory").passed
