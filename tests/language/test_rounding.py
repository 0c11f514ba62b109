import numpy as np
import pytest

from calib.language.rotation import choose_rotation
from calib.language.rounding import Format, compensation, damped, round_matrix

FORMATS = [Format(4, 16), Format(4, 32), Format(8, 32), Format(8, None)]


@pytest.fixture
def layer(rng):
    """Weights, and inputs whose channels go together and differ in size."""
    inputs = rng.standard_normal((2000, 24)) @ rng.standard_normal((24, 96)) + rng.standard_normal((2000, 96))
    inputs = (inputs * np.exp(rng.standard_normal(96))).astype(np.float32)
    return rng.standard_normal((70, 96), np.float32), inputs


def error(rows, rounded, inputs):
    return np.mean((inputs @ (rows - rounded.decoded()).T) ** 2)


@pytest.mark.parametrize("form", FORMATS[:3], ids=str)
def test_the_codes_are_those_of_plain_gptq_on_the_same_scales(form, layer):
    rows, inputs = layer
    hessian = damped(inputs.T @ inputs, len(inputs))
    plan = compensation(hessian, form.block)

    rounded = round_matrix(rows, form, plan)

    scales = np.repeat(rounded.scales[rounded.picks], form.block, axis=1)[:, plan.order]
    left, half = rows[:, plan.order].astype(float), 2 ** (form.bits - 1)
    upper = np.linalg.cholesky(np.linalg.inv(hessian[np.ix_(plan.order, plan.order)].astype(float))).T
    codes = np.zeros_like(left)
    for column in range(rows.shape[1]):
        codes[:, column] = np.clip(np.rint(left[:, column] / scales[:, column]), -half, half - 1)
        missed = left[:, column] - codes[:, column] * scales[:, column]
        left -= np.outer(missed / upper[column, column], upper[column])
    assert np.mean(codes == rounded.codes[:, plan.order]) > 0.97  # one near tie moves the rest of its row


@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_compensation_at_least_halves_the_error_on_other_inputs(form, layer):
    rows, (seen, other) = layer[0], np.split(layer[1], 2)
    plan = compensation(damped(seen.T @ seen, len(seen)), form.block or 32)

    assert error(rows, round_matrix(rows, form, plan), other) < error(rows, round_matrix(rows, form, None), other) / 2


def test_no_pair_of_whole_row_codes_can_saturate(layer):
    rows, inputs = np.abs(layer[0]) + 3, layer[1]

    codes = round_matrix(rows, FORMATS[3], compensation(damped(inputs.T @ inputs, len(inputs)), 32)).codes.astype(int)

    assert np.abs(codes[:, 0::2] + codes[:, 1::2]).max() == 128


@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_dead_rows_and_silent_inputs_stay_finite(form, layer):
    rows = layer[0]
    rows[:5] = 0

    rounded = round_matrix(rows, form, compensation(damped(np.zeros((96, 96), np.float32), 10), form.block or 32))

    assert not rounded.decoded()[:5].any()
    assert np.linalg.norm(rounded.decoded() - rows) < 0.1 * np.linalg.norm(rows)


def test_a_rotation_keeps_the_product(layer):
    rows, inputs = layer
    rotation = choose_rotation([rows], np.mean(inputs**2, 0))

    turned = ((inputs * rotation.gains).reshape(-1, len(rotation.mixer)) @ rotation.mixer).reshape(inputs.shape)

    assert np.allclose(turned @ rotation.of_weights(rows).T, inputs @ rows.T, atol=0.01)
    assert np.allclose(rotation.of_hessian(inputs.T @ inputs), turned.T @ turned, rtol=1e-3, atol=5)
    assert np.allclose(rotation.undone(rotation.of_weights(rows)), rows, atol=1e-4)
