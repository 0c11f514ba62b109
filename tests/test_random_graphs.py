import pytest

from random_graphs import check_seed

ONCE_FAILED = (734, 956)


@pytest.mark.parametrize("seed", [*range(120), *ONCE_FAILED])
def test_a_random_graph_is_valid_and_close_to_float(tmp_path, seed):
    check_seed(seed, tmp_path)
