import numpy as np
import pytest

from calib.encode.basis import Basis
from calib.numerics.compensation import band_width, banded_hessian, compensation, damped
from calib.numerics.palettes import palettes
from calib.numerics.rotation import choose_rotation
from calib.numerics.rounding import Format, round_matrix
from calib.numerics.weights import GridSpec

EXPANDED = [Format(bits, 32, expanded=True) for bits in range(2, 8)]
FORMATS = [Format(4, 16), Format(4, 32), Format(8, 32), Format(8, None), *EXPANDED]


@pytest.fixture
def layer(rng):
    """Weights, and inputs whose channels go together and differ in size."""
    inputs = rng.standard_normal((2000, 24)) @ rng.standard_normal((24, 96)) + rng.standard_normal((2000, 96))
    inputs = (inputs * np.exp(rng.standard_normal(96))).astype(np.float32)
    return rng.standard_normal((70, 96), np.float32), inputs


def plan_for(inputs, form, width=None):
    return compensation(damped(banded_hessian(inputs, width or inputs.shape[1]), len(inputs)), form.block or 32)


def error(rows, rounded, inputs):
    return np.mean((inputs @ (rows - rounded.decoded()).T) ** 2)


def possible_values(rounded, column):
    """[row, code]"""
    form = rounded.format
    if not form.block:
        return rounded.scales[:, None] * np.arange(-127, 128)
    picks = rounded.picks[:, column // form.block]
    if form.expanded:
        return rounded.scales[:, None] * palettes(form.levels).integers[picks]
    return rounded.scales[picks, None] * np.arange(-(2 ** (form.bits - 1)), 2 ** (form.bits - 1))


@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_the_result_is_that_of_plain_gptq_on_the_same_scales(form, layer):
    rows, inputs = layer
    hessian = damped(inputs.T @ inputs, len(inputs))
    (band,) = plan = compensation(hessian, form.block or 32)

    rounded = round_matrix(rows, form, plan)

    left = rows[:, band.order].astype(float)
    upper = np.linalg.cholesky(np.linalg.inv(hessian[np.ix_(band.order, band.order)].astype(float))).T
    wanted = np.zeros_like(left)
    for place, column in enumerate(band.order):
        values = possible_values(rounded, column)
        wanted[:, column] = values[np.arange(len(rows)), np.abs(values - left[:, place, None]).argmin(1)]
        left -= np.outer((left[:, place] - wanted[:, column]) / upper[place, place], upper[place])
    assert np.mean(np.isclose(wanted, rounded.decoded(), atol=1e-5)) > 0.97  # one near tie moves the rest of its row


@pytest.mark.parametrize("columns", [96, 75])
@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_bands_lower_the_error_on_other_inputs_and_a_whole_hessian_more(form, columns, layer):
    rows, (seen, other) = layer[0][:, :columns], np.split(layer[1][:, :columns], 2)
    plans = plan_for(seen, form), plan_for(seen, form, band_width(columns, 32)), None

    whole, banded, alone = (error(rows, round_matrix(rows, form, plan), other) for plan in plans)

    assert whole < banded < alone
    assert whole < alone / 2


def test_each_bit_takes_most_of_six_decibels_off_the_error(layer):
    rows = layer[0]

    noise = [np.mean((round_matrix(rows, form, None).decoded() - rows) ** 2) for form in EXPANDED]

    # The best grid with one scale for all Gaussian weights leaves 20.2 dB at 4 bits (Max, 1960).
    assert -10 * np.log10(noise[2]) > 22
    assert (-10 * np.diff(np.log10(noise)) > 5).all()


@pytest.mark.parametrize("form", FORMATS[3:], ids=str)
def test_no_pair_of_integers_can_saturate(form, layer):
    rows, plan = np.abs(layer[0]) + 3, plan_for(layer[1], form)

    paired, halved = (
        round_matrix(rows, form, plan, spec=spec).integers().astype(int)
        for spec in (GridSpec(pair_limit=128), GridSpec(limit=64))
    )

    assert 100 < np.abs(paired[:, 0::2] + paired[:, 1::2]).max() <= 128
    assert 50 < np.abs(halved).max() <= 64


@pytest.mark.parametrize("size", [1e-18, 1, 1e25])
@pytest.mark.parametrize("form", [*FORMATS[:4], EXPANDED[2]], ids=str)
def test_dead_rows_silent_inputs_and_any_size_stay_finite(form, size, layer):
    rows = layer[0] * np.float32(size)
    rows[:5] = 0

    decoded = round_matrix(rows, form, plan_for(np.zeros((10, 96), np.float32), form)).decoded().astype(float)

    assert not decoded[:5].any()
    assert np.linalg.norm(decoded - rows) < 0.1 * np.linalg.norm(rows.astype(float))


def test_the_error_of_a_few_rows_foretells_that_of_all(layer):
    rows, inputs = np.tile(layer[0], (4, 1))[:, ::-1] + np.repeat(layer[0], 4, 0), layer[1]
    basis = Basis(banded_hessian(inputs, 96))

    whole = error(rows, basis.round(rows, EXPANDED[1]), inputs) * len(inputs) * len(rows)

    assert basis.error(rows, EXPANDED[1]) == pytest.approx(whole, rel=0.15)


def test_a_rotation_keeps_the_product(layer):
    rows, inputs = layer
    rotation = choose_rotation([rows], np.mean(inputs**2, 0))

    turned = rotation.of_inputs(inputs)

    assert np.allclose(turned @ rotation.of_weights(rows).T, inputs @ rows.T, atol=0.01)
    assert np.allclose(rotation.of_hessian(inputs.T @ inputs), turned.T @ turned, rtol=1e-3, atol=5)
    assert np.allclose(rotation.undone(rotation.of_weights(rows)), rows, atol=1e-4)
