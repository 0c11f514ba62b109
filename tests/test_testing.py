import pytest

from calib.testing import assert_faithful
from compare.pairs import save_cnn


def test_a_healthy_model_passes_until_the_threshold_is_raised(tmp_path, rng):
    paths = save_cnn(tmp_path, rng)
    assert assert_faithful(*paths).comparison.samples == 16
    with pytest.raises(AssertionError, match=r"sqnr of y: .* needs at least 70 dB"):
        assert_faithful(*paths, min_sqnr=70)


def test_a_failure_names_the_layer_and_the_cure(tmp_path, rng):
    with pytest.raises(AssertionError, match=r"(?s)harm: c2_node.*--exclude c2_node"):
        assert_faithful(*save_cnn(tmp_path, rng, {"w2": 4}))
