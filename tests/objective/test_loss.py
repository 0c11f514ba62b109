import numpy as np
import pytest

from calib.objective.intervals import decibels
from calib.objective.loss import BROKEN
from compare.pairs import loss_db
from graphs import normal


def test_noise_is_judged_without_the_offset_that_a_softmax_ignores(rng):
    logits = normal(rng, 8, 4, 100)

    assert loss_db(logits - 100, logits - 100 + normal(rng, 8, 4, 100) / 10) == pytest.approx(20, abs=0.5)


def test_noise_in_small_values_is_not_hidden_by_large_ones(rng):
    both = normal(rng, 8, 1, 10, 50) * np.float32([600] * 4 + [1] * 6)[:, None]

    assert loss_db(both, both + normal(rng, *both.shape) / 10) == pytest.approx(20, abs=0.5)


@pytest.mark.parametrize("background", [0, 1e-6])
@pytest.mark.parametrize("top", [1, 1.0000001, 255])
def test_the_quiet_margin_of_a_mask_is_not_a_quantity_of_its_own(rng, top, background):
    mask = np.where(rng.random((8, 1, 40, 40)) < 0.3, top, background).astype(np.float32)
    mask[..., :8] = top / 1e4
    error = normal(rng, *mask.shape) * np.float32(top / 100)

    assert loss_db(mask, mask + error) == pytest.approx(decibels(mask.var(-1).mean(), error.var()), abs=0.5)


def test_probabilities_that_round_past_one_are_still_of_one_kind(rng):
    chances = np.tile(np.float32([1.0000001, 1e-4, 1e-4]), (8, 1, 1))

    assert loss_db(chances, chances + np.float32(1e-3)) > 50


def test_small_values_count_beside_large_ones_that_are_mostly_padding(rng):
    found = normal(rng, 8, 1, 100, 6) * np.float32([600] * 4 + [1] * 2)
    error = normal(rng, *found.shape) / 10
    found[:, :, 20:] = error[:, :, 20:] = 0

    assert loss_db(found, found + error) == pytest.approx(20, abs=1)


def test_a_new_nan_is_broken_and_an_unchanged_mask_is_not(rng):
    values = normal(rng, 2, 1, 20)
    masked = np.where(np.arange(20) < 5, -np.inf, values).astype(np.float32)

    assert loss_db(masked, masked) > 100
    assert loss_db(values, masked) == decibels(1, BROKEN)
