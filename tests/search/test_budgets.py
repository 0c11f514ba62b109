import numpy as np
import pytest

import calib
from calib.encode.mix import Rung, fit
from graphs import matrix, noise, normal, parse, quantized


@pytest.fixture
def uneven(rng):
    """Three products, of which b matters most and c least."""
    text = """g (float[N,128] x) => (float[N,128] y) {
        a = MatMul(x, w1)  b = MatMul(x, w2)  c = MatMul(x, w3)  y = Sum(a, b, c)
    }"""
    weights = {f"w{n}": matrix(rng, 128, 128) * np.float32(gain) for n, gain in ((1, 1), (2, 4), (3, 0.25))}
    return parse(text, **weights), noise(rng, 16, 128, count=8)


def within(tmp_path, model, feeds, options=None, **limits):
    name = "-".join(map(str, limits.values()))
    thresholds = calib.Thresholds(**limits)
    return quantized(tmp_path, model, feeds, thresholds=thresholds, name=f"{name}.onnx", **options or {})


def bits(result):
    return {name: int(reason[0]) if reason[0].isdigit() else 8 for name, reason in result.reasons.items()}


def test_bits_go_where_they_buy_most_and_the_kernels_stay(tmp_path, uneven):
    usual, small, large = (within(tmp_path, *uneven, max_size=size) for size in (10**6, 34_000, 44_000))

    assert 31_000 < small.path.stat().st_size <= 34_000 < 41_000 < large.path.stat().st_size <= 44_000
    assert bits(small)["c"] < bits(small)["a"] < bits(small)["b"]
    assert small.sqnr() + 5 < large.sqnr() < usual.sqnr()
    assert small.kernels == large.kernels == usual.kernels
    assert any("bits expanded at load" in note for note in small.report.quantization.notes)


def test_a_rule_pins_a_width(tmp_path, uneven):
    result = within(tmp_path, *uneven, {"rules": [calib.Rule("c_node", weights="int8")]}, max_size=40_000)

    assert (bits(result)["c"], result.path.stat().st_size <= 40_000) == (8, True)


def test_a_size_out_of_reach_gives_the_smallest_and_fails(tmp_path, uneven):
    result = within(tmp_path, *uneven, max_size=1000)

    assert (set(bits(result).values()), result.report.passed) == ({2}, False)


def test_a_branch_that_no_sample_takes_is_not_robbed_of_its_bits(tmp_path, rng):
    text = """g (float[N,128] x) => (float[N,128] y) {
        peak = ReduceMax<keepdims=0>(x)  is_loud = Greater(peak, loud)
        y = If(is_loud) <then_branch = a () => (float[N,128] rare) { rare = MatMul(x, w1) },
                         else_branch = b () => (float[N,128] usual) { usual = MatMul(x, w2) }>
    }"""
    model = parse(text, w1=matrix(rng, 128, 128), w2=matrix(rng, 128, 128), loud=np.float32(100))

    found = bits(within(tmp_path, model, noise(rng, 16, 128, count=8), max_size=30_000))

    assert abs(found["rare"] - found["usual"]) <= 1 and found["usual"] < 8


def test_less_memory_comes_from_blocks(tmp_path, uneven):
    result = within(tmp_path, *uneven, max_memory=46_000)

    assert (bits(result), result.kernels["MatMulNBits"]) == ({"a": 8, "b": 8, "c": 4}, 1)
    assert result.report.passed


def test_room_that_is_left_goes_to_the_table_that_matters(tmp_path, rng):
    text = "g (int64[N] x) => (float[N,64] y) { a = Gather(t1, x)  b = Gather(t2, x)  y = Add(a, b) }"
    model = parse(text, t1=normal(rng, 256, 64), t2=10 * normal(rng, 256, 64))

    result = within(tmp_path, model, [{"x": rng.integers(256, size=8)} for _ in range(8)], max_size=90_000)

    assert result.forms == {"a": "weights", "b": "float"}


def test_the_mix_is_the_best_one_where_ladders_are_convex():
    ladders = {
        gain: [Rung(bits, 100 * bits, gain / 4**bits) for bits in (8, 2, 3, 4, 5, 6, 7)] for gain in (1, 17, 300)
    }

    assert fit(ladders, 1500, lambda chosen: 100 * sum(chosen.values())) == {1: 3, 17: 5, 300: 7}
