import json

import numpy as np
import pytest

import calib
from graphs import matrix, noise, parse, quantized

PICKS = {
    "gather": "w = Gather(stack, chosen)  e = MatMul(rows, w)",
    "twice": "a = Gather(stack, chosen)  b = Gather(stack, other)  c = MatMul(rows, a)  d = MatMul(rows, b)"
    "  e = Add(c, d)",
    "turned": "t = Gather(stack, chosen)  w = Transpose<perm=[0,2,1]>(t)  e = MatMul(rows, w)",
    "slice": "first = Slice(chosen, zero, one)  end = Add(first, one)  w = Slice(stack, first, end, zero)"
    "  e = MatMul(rows, w)",
    "end to end": "flat = Flatten<axis=2>(stack)  first = Slice(chosen, zero, one)  start = Mul(first, width)"
    "  end = Add(start, width)  w = Slice(flat, start, end, zero)  e = MatMul(rows, w)",
    "einsum": 'w = Gather(stack, chosen)  e = Einsum<equation="tak,tkn->tan">(rows, w)',
    "whole": 'e = Einsum<equation="tak,tkn->tan">(rows, stack)',
}


def experts(rng, pick):
    text = f"""g (float[4,128] x) => (float[4,1,128] e) <int64[1] zero = {{0}}, int64[1] one = {{1}}> {{
        keys = Slice(x, zero, four, one)
        chosen = ArgMax<axis=1, keepdims=0>(keys)  other = ArgMin<axis=1, keepdims=0>(keys)
        mixed = MatMul(x, m)  rows = Unsqueeze(mixed, one)
        {PICKS[pick]}
    }}"""
    # One scale for all experts would round the quiet ones to nothing.
    stack = matrix(rng, 4, 128, 128) * np.array([1, 0.001, 1, 0.001], np.float32)[:, None, None]
    return parse(text, stack=stack, m=matrix(rng, 128, 128), four=[4], width=[128]), noise(rng, 4, 128)


@pytest.mark.parametrize("pick", PICKS)
def test_stacked_experts_are_stored_in_eight_bits(tmp_path, rng, pick):
    model, feeds = experts(rng, pick)
    quiet = feeds[0]["x"].copy()
    quiet[:, :4] = 0, 1, 0, -1

    result = quantized(tmp_path, model, feeds, effort="fast")

    result.assert_sound(30)
    assert result.sqnr([{"x": quiet}]) > 30
    assert result.path.stat().st_size < result.source.stat().st_size / 3.7
    assert not result.report.comparison.weights.in_float
    assert result.forms.get("e", "float") in ("float", "weights")


def test_a_plan_from_before_stacks_were_layers_leaves_them_in_float(tmp_path, rng):
    plan = tmp_path / "plan.json"
    result = quantized(tmp_path, *experts(rng, "gather"), effort="fast", run_options={"save_plan": plan})
    stored = json.loads(plan.read_text())
    del stored["layers"]["w_node"]
    plan.write_text(json.dumps(stored | {"version": 2}))

    calib.quantize(result.source, output=result.path, plan=plan)

    assert result.path.stat().st_size > 4 * 4 * 128 * 128
    result.assert_sound(30)
