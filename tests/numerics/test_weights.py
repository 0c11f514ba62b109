import numpy as np
import pytest

from calib.numerics import compensation
from calib.numerics.compensation import band_width, banded_hessian, round_compensated
from calib.numerics.weights import int4_grid, int8_grid
from graphs import normal


def pair_sums(codes):
    return np.abs(codes[:, 0::2].astype(int) + codes[:, 1::2])


def correlated(rng, rows, columns):
    return normal(rng, rows, 6) @ normal(rng, 6, columns) + normal(rng, rows, columns) / 4


def test_only_rows_at_risk_of_saturating_are_narrowed():
    rows = np.float32([[1, 1, 0, 0], [1, -1, 0.2, 0.2], [-0.9, -0.6, 1, 0]])

    codes = int8_grid(rows, pair_limit=128).nearest(rows)

    assert pair_sums(codes).max() <= 128
    assert np.abs(codes).max(1).tolist() == [64, 127, 85]


def test_a_row_of_zeros_gets_a_usable_scale():
    assert int8_grid(np.float32([[0, 0], [127, 1]])).scales.ravel().tolist() == [1, 1]


def test_int4_does_no_worse_than_each_blocks_own_range(rng):
    rows = normal(rng, 16, 80)
    blocks = np.pad(rows, [(0, 0), (0, 16)]).reshape(16, 3, 32)
    low = np.minimum(blocks.min(2, keepdims=True), 0)
    scale = (np.maximum(blocks.max(2, keepdims=True), 0) - low) / 15
    zero = np.rint(-low / scale)
    plain = (np.clip(np.rint(blocks / scale) + zero, 0, 15) - zero) * scale

    grid = int4_grid(rows, 32)

    assert np.sum((grid.decode(grid.nearest(rows)) - rows) ** 2) < np.sum((plain - blocks) ** 2)


def test_compensated_rounding_matches_plain_gptq(rng, monkeypatch):
    monkeypatch.setattr(compensation, "_DAMPING", 0)
    rows, inputs = normal(rng, 9, 70), correlated(rng, 500, 70)
    grid = int8_grid(rows)
    remaining, wanted = rows.astype(np.float64), np.empty(rows.shape)
    inverse = np.linalg.inv((inputs.T @ inputs).astype(np.float64))
    for column in range(70):
        wanted[:, column] = np.clip(np.rint(remaining[:, column] / grid.scales[:, 0]), -127, 127)
        error = remaining[:, column] - wanted[:, column] * grid.scales[:, 0]
        remaining -= np.outer(error / inverse[column, column], inverse[column])
        inverse -= np.outer(inverse[column], inverse[column]) / inverse[column, column]

    np.testing.assert_array_equal(round_compensated(rows, grid, banded_hessian(inputs, 70)), wanted)


@pytest.mark.parametrize("bits", [4, 8])
def test_compensation_lowers_the_error_on_unseen_inputs(rng, bits):
    rows, inputs = np.abs(normal(rng, 24, 601)), correlated(rng, 4000, 601)
    grid = int4_grid(rows, 32) if bits == 4 else int8_grid(rows, pair_limit=128)

    codes = round_compensated(rows, grid, banded_hessian(inputs[:3000], band_width(601, 2)))

    errors = [np.sum((inputs[3000:] @ (grid.decode(one) - rows).T) ** 2) for one in (codes, grid.nearest(rows))]
    assert errors[0] < errors[1] / 4
    assert pair_sums(codes[:, :600]).max() <= 128
