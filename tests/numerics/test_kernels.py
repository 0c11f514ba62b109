import math
from dataclasses import asdict
from fractions import Fraction

import numpy as np
import pytest

import calib
from calib.collect.accumulator import Accumulator
from calib.graph.topology import Channels
from calib.numerics.schemes import Range

SPECIAL = [0.0, -0.0, np.nan, np.inf, -np.inf, 1e-44, 3e38, -3e38]


def observed(arrays, layout=None):
    accumulator = Accumulator({"t": layout})
    bounds = []
    for index, array in enumerate(arrays):
        accumulator.add(("t",), {"t": array}, index % 2)
        bounds.append(accumulator.end_batch()[0])
    return accumulator.totals()["t"], np.array(bounds)


@pytest.mark.parametrize("size", [1, 7, 64, 65, 10_001])
def test_counts_and_bounds_match_numpy(rng, size):
    values = (rng.standard_normal(size) * 10.0 ** rng.integers(-20, 20, size)).astype(np.float32)
    values[1 : 1 + len(SPECIAL)] = SPECIAL[: size - 1]
    values[100::3] = 0

    totals, bounds = observed([values])

    keys = np.where(np.abs(values) < 1e-39, 0, values.view(np.uint32) >> 16)
    wanted_keys, wanted_counts = np.unique(keys, return_counts=True)
    assert totals.histogram.keys.tolist() == wanted_keys.tolist()
    assert totals.histogram.counts.tolist() == wanted_counts.tolist()
    finite = values[np.isfinite(values)]
    assert bounds.tolist() == [[finite.min(), finite.max()]]
    assert totals.histogram.non_finite == size - finite.size


@pytest.mark.parametrize("values", [[], [np.nan, np.inf]], ids=["empty", "not-finite"])
def test_a_batch_without_finite_values_has_no_bounds(values):
    assert np.isnan(observed([np.array(values, np.float32)])[1]).all()


@pytest.mark.parametrize(
    ("shape", "axis"), [((2, 5, 7, 9), 1), ((3, 5, 1, 1), 1), ((4, 11, 37), -1), ((6,), -1)], ids=str
)
def test_channel_statistics_match_numpy(rng, shape, axis):
    arrays = [rng.standard_normal(shape, dtype=np.float32) + 1 for _ in range(6)]
    arrays[0].flat[0], arrays[1].flat[-1], arrays[2].flat[1] = np.nan, np.inf, -np.inf

    channels = observed(arrays, Channels(axis, shape[axis], None))[0].channels

    rows = np.ma.masked_invalid([np.moveaxis(array, axis, -1).reshape(-1, shape[axis]) for array in arrays])
    for half in (0, 1):
        assert channels.lows[half].tolist() == rows[half::2].min((0, 1)).tolist()
        assert channels.highs[half].tolist() == rows[half::2].max((0, 1)).tolist()
    np.testing.assert_allclose(channels.sums.total(), rows.sum((0, 1)), rtol=1e-5)
    np.testing.assert_allclose(channels.squares.total(), (rows**2).sum((0, 1)), rtol=1e-5)


def added_in_order(values):
    """Sixteen lanes, folded in halves, and then the values left over."""
    whole = len(values) - len(values) % 16
    lanes = sum(values[:whole].reshape(-1, 16), np.zeros(16, np.float32))
    while len(lanes) > 1:
        lanes = np.add(*lanes.reshape(2, -1))
    return sum(values[whole:], lanes[0])


@pytest.mark.parametrize("run", [1, 15, 16, 49, 64, 1001])
def test_channel_sums_round_the_same_however_the_kernel_was_compiled(rng, run):
    array = rng.standard_normal((3, 20, run), dtype=np.float32)

    channels = observed([array], Channels(1, 20, 3))[0].channels

    for sums, terms in ((channels.sums, array), (channels.squares, array * array)):
        assert sums.total().tolist() == [sum(map(added_in_order, planes)) for planes in terms.swapaxes(0, 1)]


def test_tensors_taken_together_give_what_each_gives_alone(rng):
    layouts = {f"t{i}": Channels(1, i + 1, 3) if i % 3 else None for i in range(19)}
    batches = [
        {name: rng.standard_normal((2, i + 1, length), dtype=np.float32) for i, name in enumerate(layouts)}
        for length in (50, 1, 0, 9)
    ]
    batches[0]["t4"].flags.writeable = False
    accumulator, bounds = Accumulator(layouts), []

    for index, batch in enumerate(batches):
        accumulator.add(tuple(layouts), batch, index % 2)
        bounds.append(accumulator.end_batch())

    for row, (name, together) in enumerate(accumulator.totals().items()):
        alone, own_bounds = observed([batch[name] for batch in batches], layouts[name])
        np.testing.assert_equal(asdict(together), asdict(alone))
        np.testing.assert_equal(np.array(bounds)[:, row], own_bounds)


def test_a_bin_counts_past_32_bits():
    accumulator, ones = Accumulator({"t": None}), {"t": np.ones(100, np.float32)}
    accumulator.add(("t",), ones, 0)
    # As if 2**32 - 150 more ones had been counted.
    accumulator._counts[accumulator._counts > 0] += 2**32 - 150
    accumulator._room -= 2**32 - 150

    accumulator.add(("t",), ones, 0)

    assert accumulator.totals()["t"].histogram.counts.tolist() == [2**32 + 50]


def test_sums_over_batches_lose_nothing():
    arrays = [np.array([value], np.float32) for value in (1e18, 3e-9, -1e18, 0.25)]

    sums = observed(arrays, Channels(-1, 1, None))[0].channels.sums

    assert sums.total().tolist() == [float(np.float32(3e-9)) + 0.25]


def test_linear_bins_are_close_to_numpys(rng):
    values = rng.standard_normal(200_000, dtype=np.float32)
    span = Range(float(values.min()), float(values.max()))

    counts = observed([values])[0].histogram.finite.linear(span, 32)

    assert counts.sum() == values.size
    np.testing.assert_allclose(counts, np.histogram(values, 32)[0], rtol=0.01, atol=10)


def test_the_fixed_range_is_half_open():
    values = [-1, 0, 0.999, 1, 3.999, 4, np.nan, np.inf]

    assert calib.histogram(values, 4, 0, 4).tolist() == [2, 1, 0, 1]


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float16, np.float32])
def test_the_fixed_range_follows_its_formula(rng, dtype):
    values = rng.uniform(0, 255, (30, 20)).astype(dtype)[::2]
    inside = [Fraction(float(value)) for value in values.ravel() if 17 <= value < 17 + 200]
    wanted = np.bincount([math.floor((value - 17) * 7 / 200) for value in inside], minlength=7)

    assert calib.histogram(values, num_bins=7, offset=17, range=200).tolist() == wanted.tolist()


@pytest.mark.parametrize("arguments", [(0, 0, 1), (2.5, 0, 1), (4, 0, 0), (4, np.nan, 1), (4, 0, np.inf)])
def test_a_senseless_fixed_range_is_refused(arguments):
    with pytest.raises(calib.InputError):
        calib.histogram([1], *arguments)
