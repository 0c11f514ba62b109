import numpy as np
import pytest

from calib.collect.accumulator import Accumulator
from calib.numerics.estimators import ESTIMATORS
from calib.numerics.schemes import SCHEMES, Range
from graphs import outputs, parse

U8 = SCHEMES["qasymmu8"]


@pytest.mark.parametrize(
    ("scheme", "span", "scale", "zero_point"),
    [
        ("qasymmu8", (-1, 3), 4 / 255, 64),
        ("qasymmu8", (2, 5), 5 / 255, 0),
        ("qasymmu8", (-5, -2), 5 / 255, 255),
        ("qasymmu8", (0, 0), 1 / 255, 0),
        ("qasymmu8", (-126.5, 128.5), 1, 127),
        ("qasymms8", (-126.5, 128.5), 1, -1),
        ("qasymms8", (0, 6), 6 / 255, -128),
        ("qsymms8", (-4, 1), 4 / 127, 0),
        ("qsymms8", (0, 0), 1 / 127, 0),
        ("qsymm16", (-1, 3), 3 / 32767, 0),
        ("qasymmu16", (-1, 3), 4 / 65535, 16384),
    ],
)
def test_parameters_are_armnns(scheme, span, scale, zero_point):
    parameters = SCHEMES[scheme].parameters(Range(*span))

    assert (parameters.scale, parameters.zero_point) == (np.float32(scale), zero_point)


def test_a_reversed_range_is_an_error():
    with pytest.raises(ValueError, match="not a range"):
        U8.parameters(Range(1, 0))


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
def test_rounding_matches_onnx_runtime_bit_for_bit_and_keeps_zero(rng, scheme):
    parameters = scheme.parameters(Range(-1.37, 4.21))
    ties = ((rng.integers(-200, 300, 2000) + 0.5) * parameters.scale).astype(np.float32)
    values = np.concatenate([ties, np.nextafter(ties, 9), np.nextafter(ties, -9), np.float32([0, 3e9, -1e20])])
    text = f"""g (float[N] x) => ({scheme.dtype}[N] q, float[N] y) {{
        q = QuantizeLinear(x, s, z)
        y = DequantizeLinear(q, s, z)
    }}"""
    model = parse(text, 21, s=np.float32(parameters.scale), z=scheme.dtype.type(parameters.zero_point))

    codes, restored = outputs(model, [{"x": values}], optimize=False)

    np.testing.assert_array_equal(parameters.quantize(values), codes)
    np.testing.assert_array_equal(parameters.dequantize(codes), restored)
    assert parameters.dequantize(parameters.quantize(0)) == 0


def estimate(method, values, scheme=U8):
    accumulator = Accumulator({"t": None})
    accumulator.add(("t",), {"t": values}, 0)
    seen = Range(float(values.min()), float(values.max()))
    return ESTIMATORS[method](accumulator.totals()["t"].histogram.finite.within(seen), seen, scheme)


@pytest.fixture
def long_tailed(rng):
    return rng.standard_t(3, 2_000_000).astype(np.float32)


def test_the_methods_differ_on_a_long_tail(long_tailed):
    scales = sorted(U8.parameters(estimate(method, long_tailed)).scale for method in ESTIMATORS)

    assert min(np.divide(scales[1:], scales[:-1])) > 1.02


def test_percentile_matches_numpy(long_tailed):
    np.testing.assert_allclose(
        estimate("percentile", long_tailed), np.quantile(long_tailed, [5e-5, 1 - 5e-5]), rtol=0.03
    )


@pytest.mark.parametrize("scheme", [U8, SCHEMES["qsymms8"]], ids=["asymmetric", "symmetric"])
def test_mse_has_the_least_squared_error(long_tailed, scheme):
    def error(method):
        parameters = scheme.parameters(estimate(method, long_tailed, scheme))
        return np.mean((parameters.dequantize(parameters.quantize(long_tailed)) - long_tailed) ** 2)

    assert min(ESTIMATORS, key=error) == "mse"


@pytest.mark.parametrize("method", ESTIMATORS)
def test_no_method_clips_an_even_spread(rng, method):
    low, high = estimate(method, rng.uniform(-1, 3, 500_000).astype(np.float32))

    assert (low, high) == pytest.approx((-1, 3), abs=0.02)


@pytest.mark.parametrize("method", ESTIMATORS)
@pytest.mark.parametrize("value", [0, 2.5, -1e-3])
def test_a_constant_stays_in_range(method, value):
    parameters = U8.parameters(estimate(method, np.full(100, value, np.float32)))

    assert parameters.dequantize(parameters.quantize(value)) == pytest.approx(value, rel=1e-5)
