"""A dynamic convolution as an integer matrix product."""

import numpy as np
import pytest

from graphs import filters, noise, normal, parse, quantized


def conv(rng, kernel, attributes="", channels=16, weights=None):
    sizes = ",".join("HWD"[: len(kernel)])
    text = f"""g (float[N,{channels},{sizes}] x) => (float[N,5,{sizes.lower()}] y) {{
        c = Conv{f"<{attributes}>" if attributes else ""}(x, w, b)
        y = Relu(c)
    }}"""
    w = filters(rng, 5, channels, *kernel)
    return parse(text, w=w if weights is None else np.full_like(w, weights), b=normal(rng, 5))


@pytest.mark.parametrize(
    ("kernel", "attributes"),
    [
        ((1, 1), ""),
        ((1, 1), "strides=[2,3]"),
        ((3, 3), "pads=[1,1,1,1]"),
        ((3, 2), "pads=[2,0,1,3], strides=[2,3], dilations=[2,1]"),
        ((3,), "strides=[2]"),
        ((2,), 'auto_pad="VALID", strides=[2]'),
        ((2, 1, 3), "pads=[1,0,1,0,0,1]"),
    ],
)
@pytest.mark.parametrize("form", ["dynamic", "per-row"])
def test_it_computes_the_convolution_at_any_size(tmp_path, rng, kernel, attributes, form):
    feeds = [feed for size in (8, 9, 10) for feed in noise(rng, 2, 16, *range(size, size + len(kernel)), count=4)]

    result = quantized(tmp_path, conv(rng, kernel, attributes), feeds, activations=form, effort="fast")

    result.assert_sound(35)
    assert result.kernels["MatMulIntegerToFloat"] + result.kernels["DynamicQuantizeMatMul"] == 1
    assert {node.domain for node in result.model.graph.node} == {""}


@pytest.mark.parametrize("target", ["cpu", "arm"])
@pytest.mark.parametrize("channels", [16, 17])
def test_its_sums_do_not_saturate(tmp_path, rng, channels, target):
    model = conv(rng, (3, 3), channels=channels, weights=0.1)
    feeds = [{"x": rng.uniform(0.8, 1, (1, channels, 5, 5)).astype(np.float32)} for _ in range(8)]

    result = quantized(tmp_path, model, feeds, activations="dynamic", effort="fast", target=target)

    assert result.sqnr() > 35


@pytest.mark.parametrize(("channels", "attributes"), [(3, ""), (16, 'auto_pad="SAME_UPPER"')])
def test_any_other_convolution_has_its_own_kernel(tmp_path, rng, channels, attributes):
    model, feeds = conv(rng, (3, 3), attributes, channels), noise(rng, 1, channels, 6, 6)

    result = quantized(tmp_path, model, feeds, activations="dynamic", effort="fast")

    result.assert_sound(35)
    assert result.kernels["ConvInteger"] == 1
