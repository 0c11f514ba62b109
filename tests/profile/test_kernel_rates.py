from dataclasses import astuple

import numpy as np
import pytest

import calib
from calib.profile import measure, probes
from calib.profile.cpu import architecture
from calib.profile.file import load_profile
from calib.profile.rates import Kernel, KernelRates, Rates, Work
from calib.profile.trace import trace, works_of
from calib.runtime.saturation import saturates
from graphs import filters, matrix, noise, normal, parse, quantized, residual_cnn, save, session


def test_rates_are_found_again_from_the_times_that_they_give(rng):
    true = Rates({Kernel.FLOAT_CONV: KernelRates(2000, 0.1, 0, 0.02, 0.15)})
    works = [Work(Kernel.FLOAT_CONV, *10 ** rng.uniform(2, 7, 4)) for _ in range(20)]

    found = measure.fit_rates([(work, true.time([work])) for work in works])

    assert astuple(found.kernels[Kernel.FLOAT_CONV]) == pytest.approx(astuple(true.kernels[Kernel.FLOAT_CONV]))


def test_no_rate_is_negative():
    timings = [(Work(Kernel.COPY, outputs=count), nanoseconds) for count, nanoseconds in ((1e5, 1e4), (2e5, 9e4))]

    rates = measure.fit_rates(timings).kernels[Kernel.COPY]

    assert rates.per_call == 0 < rates.per_output


@pytest.mark.parametrize("signed", [False, True], ids=["x86", "arm"])
def test_the_probes_reach_every_kernel(signed):
    calls = trace(probes._probe_model(slice(2), np.int8 if signed else np.uint8), probes.FEED)

    reached = {works_of(call)[-1].kernel for call in calls if not call.node.startswith(probes.SCAFFOLD)}

    assert reached | {Kernel.REORDER} == set(Kernel)


@pytest.mark.slow
def test_this_machine_gives_a_profile_that_loads(tmp_path, monkeypatch):
    monkeypatch.setattr(measure, "_RUNS", 2)

    found = calib.profile_machine(tmp_path / "here.json", threads=[1])

    assert found == load_profile(tmp_path / "here.json")
    assert (list(found.threads), found.architecture, found.saturates) == ([1], architecture(), saturates())


def test_more_threads_than_cores_are_refused(tmp_path):
    with pytest.raises(calib.InputError, match="cannot be timed"):
        calib.profile_machine(tmp_path / "here.json", threads=[4096])

    assert not list(tmp_path.iterdir())


def test_saturation_is_what_the_runtime_does():
    text = "g (uint8[8,32] x) => (int32[8,8] y) { y = MatMulInteger(x, w) }"
    (sums,) = session(parse(text, w=np.full((32, 8), 127, np.int8))).run(None, {"x": np.full((8, 32), 255, np.uint8)})

    assert saturates() == (sums[0, 0] < 32 * 255 * 127)


def products(path, feed):
    found = {}
    for work in (work for call in trace(path, feed) for work in works_of(call) if work.products):
        found[work.kernel] = found.get(work.kernel, 0) + work.products
    return found


def test_a_trace_counts_the_products_of_float_and_integer_kernels(tmp_path, rng):
    feeds = noise(rng, 1, 3, 16, 16)
    result = quantized(tmp_path, residual_cnn(rng, 16, 16), feeds, optimize="coverage", effort="fast")
    first, others, head = 16**2 * 16 * 3 * 9, 2 * 16**2 * 16 * 16 * 9, 64 * 10

    assert products(result.source, feeds[0]) == {Kernel.FLOAT_CONV: first + others, Kernel.FLOAT_LINEAR: head}
    assert products(result.path, feeds[0]) == {
        Kernel.UNEVEN_CONV: first,
        Kernel.INTEGER_CONV: others,
        Kernel.INTEGER_LINEAR: head,
    }


def test_a_trace_counts_depthwise_stacked_and_recurrent_products(tmp_path, rng):
    text = """g (float[1,16,4,4] x, float[5,1,8] s) => (float[1,16,4,4] y, float[5,1,1,8] z) {
        d = Conv<group=16, pads=[1,1,1,1]>(x, w)
        y = MatMul(d, x)
        z = LSTM<hidden_size=8>(s, u, r)
    }"""
    model = parse(text, w=filters(rng, 16, 1, 3, 3), u=matrix(rng, 1, 32, 8), r=matrix(rng, 1, 32, 8))

    assert products(save(model, tmp_path), {"x": normal(rng, 1, 16, 4, 4), "s": normal(rng, 5, 1, 8)}) == {
        Kernel.FLOAT_DEPTHWISE: 256 * 9,
        Kernel.FLOAT_PRODUCT: 256 * 4,
        Kernel.FLOAT_STEP: 5 * 2 * 32 * 8,
    }
