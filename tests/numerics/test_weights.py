import numpy as np

from calib.numerics.weights import GridSpec, int8_grid


def test_only_rows_at_risk_of_saturating_are_narrowed():
    rows = np.float32([[1, 1, 0, 0], [1, -1, 0.2, 0.2], [-0.9, -0.6, 1, 0]])

    codes = int8_grid(rows, GridSpec(pair_limit=128)).nearest(rows)

    assert np.abs(codes[:, 0::2].astype(int) + codes[:, 1::2]).max() <= 128
    assert np.abs(codes).max(1).tolist() == [64, 127, 85]


def test_a_row_of_zeros_gets_a_usable_scale():
    assert int8_grid(np.float32([[0, 0], [127, 1]])).scales.ravel().tolist() == [1, 1]
