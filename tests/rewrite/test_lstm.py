import numpy as np
import pytest

from graphs import filters, noise, normal, parse, quantized

HIDDEN = 32


def lstm(rng, inputs=24, direction="forward", attributes="", weights=None):
    count = 2 if direction == "bidirectional" else 1
    text = f"""g (float[T,2,{inputs}] x) => (float[T,{count},2,{HIDDEN}] y, float[{count},2,{HIDDEN}] cell) {{
        y, last, cell = LSTM<hidden_size={HIDDEN}, direction="{direction}" {attributes}>(
            x, w, r, b, "", start, start, p
        )
    }}"""
    w, r = (np.stack([filters(rng, 4 * HIDDEN, size) for _ in range(count)]) for size in (inputs, HIDDEN))
    model = parse(
        text,
        w=w if weights is None else np.full_like(w, weights),
        r=r,
        b=normal(rng, count, 8 * HIDDEN) / 4,
        start=normal(rng, count, 2, HIDDEN) / 4,
        p=normal(rng, count, 3 * HIDDEN) / 4,
    )
    model.graph.node[0].output[1] = ""
    return model


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_an_lstm_runs_on_integers(tmp_path, rng, direction):
    model = lstm(rng, direction=direction, attributes=", clip=3.0")

    result = quantized(tmp_path, model, noise(rng, 9, 2, 24), activations="dynamic")

    result.assert_sound(35)
    assert result.kernels == {"DynamicQuantizeLSTM": 1}
    assert result.report.comparison.integer_layers == (1, 1)


@pytest.mark.parametrize("target", ["cpu", "arm"])
@pytest.mark.parametrize("inputs", [24, 25])
def test_its_sums_do_not_saturate(tmp_path, rng, inputs, target):
    model = lstm(rng, inputs, "bidirectional", weights=1 / inputs)
    feeds = [{"x": rng.uniform(0.8, 1, (5, 2, inputs)).astype(np.float32)} for _ in range(8)]

    result = quantized(tmp_path, model, feeds, activations="dynamic", target=target, effort="fast")

    result.assert_sound(35)
    assert result.forms == {"y": "dynamic"}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"standard_ops": True}, "not a standard op"),
        ({"activations": "static"}, "only in the dynamic form"),
        ({"target": "openvino"}, "no integer kernel for LSTM"),
    ],
)
def test_otherwise_only_its_weights_are_integers(tmp_path, rng, options, reason):
    result = quantized(tmp_path, lstm(rng), noise(rng, 9, 2, 24), **options)

    assert result.forms == {"y": "weights"}
    assert reason in result.reasons["y"]
    assert {node.domain for node in result.model.graph.node} == {""}
