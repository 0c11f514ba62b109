import tracemalloc

import numpy as np
import pytest

from calib.objective.results import EXACT_DB
from compare.pairs import measured, noisy


def test_figures_match_plain_numpy_over_samples_of_any_shape(rng):
    wanted = [rng.standard_normal((1, length, 7)).astype(np.float32) for length in (3, 9, 5)]
    got = [noisy(rng, values, 12).astype(np.float32) for values in wanted]

    output = measured(wanted, got)

    a, b = (np.concatenate(side, axis=1)[0].astype(np.float64) for side in (wanted, got))
    assert output.sqnr_db == pytest.approx(10 * np.log10(np.sum(a**2) / np.sum((a - b) ** 2)))
    assert output.cosine == pytest.approx(np.sum(a * b) / np.linalg.norm(a) / np.linalg.norm(b))
    assert output.max_error == pytest.approx(np.abs(a - b).max())
    assert output.agreement.percent == pytest.approx(100 * np.mean(a.argmax(1) == b.argmax(1)))
    assert (output.samples, output.values, output.agreement.count) == (3, 119, 17)


@pytest.mark.parametrize(
    ("options", "percent"),
    [({}, 50), ({"argmin": True}, 100), ({"argmax_axis": 0}, 200 / 3), ({"argmax_axis": -2}, 200 / 3)],
)
def test_agreement_follows_the_axis_and_the_direction(options, percent):
    wanted, got = np.array([[0.0, 5, 4], [9, 1, 6]]), np.array([[0.0, 5, 7], [9, 1, 6]])
    assert measured([wanted], [got], **options).agreement.percent == pytest.approx(percent)


def test_the_first_index_wins_a_tie():
    tied = [np.array([1.0, 3, 3])] * 2
    assert measured([np.array([1.0, 3.1, 3]), np.array([1.0, 3, 3.1])], tied).agreement.percent == 50


@pytest.mark.parametrize("shape", [(), (1,), (4, 1)])
def test_an_output_without_a_choice_has_no_agreement(shape):
    output = measured([np.ones(shape)], [np.ones(shape)])
    assert (output.agreement, output.sqnr_db, output.cosine) == (None, EXACT_DB, 1)


@pytest.mark.parametrize("mask", [-np.inf, np.nan, np.finfo(np.float32).min])
def test_a_mask_that_both_models_give_neither_errs_nor_hides_error(mask):
    output = measured([np.array([3.0, 4, mask])], [np.array([3.0, 3.5, mask])])
    assert output.faults == ()
    assert output.sqnr_db == pytest.approx(20)


@pytest.mark.parametrize(("wanted", "got"), [(1, np.nan), (1, np.inf), (np.nan, 1), (np.inf, -np.inf)])
def test_a_non_finite_value_in_one_model_is_a_fault(wanted, got):
    output = measured([np.ones(2), np.array([1.0, wanted])], [np.ones(2), np.array([1.0, got])])
    assert [(fault.kind, fault.samples, fault.first_sample) for fault in output.faults] == [("non-finite", 1, "s1")]
    assert output.sqnr_db is None


def test_a_changed_shape_is_a_fault_even_where_it_would_broadcast():
    (fault,) = measured([np.ones((3, 4))], [np.ones((1, 4))]).faults
    assert (fault.kind, fault.detail) == ("shape", "[1, 4] where the float model gives [3, 4]")


@pytest.mark.parametrize(
    ("wanted", "got"),
    [([1, 2, 3, 4], [1, 2, 3, 5]), ([True, True, False, False], [True, False, False, False]), ([*"abcd"], [*"abcx"])],
    ids=["integers", "booleans", "strings"],
)
def test_discrete_outputs_agree_value_by_value(wanted, got):
    dtype = object if isinstance(wanted[0], str) else None
    output = measured([np.array(wanted, dtype)], [np.array(got, dtype)])
    assert (output.discrete, output.agreement.percent) == (True, 75)


@pytest.mark.parametrize(
    ("wanted", "got"),
    [
        ([{"a": 3.0, "b": 4.0}], [{"b": 3.5, "a": 3.0}]),
        ([np.array([3.0]), np.array([4.0, 0])], [np.array([3.0]), np.array([3.5, 0])]),
    ],
    ids=["maps", "ragged sequence"],
)
def test_sequences_and_maps_are_compared_by_their_values(wanted, got):
    assert measured([wanted], [got]).sqnr_db == pytest.approx(20)


def test_empty_samples_are_passed_over():
    output = measured([np.ones((0, 2)), np.array([[3.0, 4]])], [np.ones((0, 2)), np.array([[3.0, 3.5]])])
    assert (output.shape, output.sqnr_db) == ((1, 2), pytest.approx(20))


@pytest.mark.parametrize("as_scores", [np.log, lambda chances: chances], ids=["logits", "probabilities"])
def test_the_estimated_drop_is_the_probability_given_up(as_scores):
    wanted = as_scores(np.array([[0.7, 0.2, 0.1]] * 4))
    got = as_scores(np.array([[0.7, 0.2, 0.1]] * 3 + [[0.3, 0.6, 0.1]]))
    assert measured(wanted, got).estimated_drop.percent == pytest.approx(100 * 0.5 / 4)


def test_the_estimated_drop_foretells_the_real_one_of_a_calibrated_model(rng):
    logits = 3 * rng.standard_normal((3000, 10))
    labels, got = (logits + rng.gumbel(size=logits.shape)).argmax(1), noisy(rng, logits, 6)
    real = 100 * (np.mean(logits.argmax(1) == labels) - np.mean(got.argmax(1) == labels))
    assert measured([logits], [got]).estimated_drop.percent == pytest.approx(real, abs=2)
    assert real > 10


@pytest.mark.parametrize("scale", [0.4, 200], ids=["embedding", "coordinates"])
def test_other_values_are_not_taken_for_class_scores(rng, scale):
    wanted = scale * rng.standard_normal((20, 1, 384))
    assert measured(wanted, noisy(rng, wanted, 15)).estimated_drop is None


def test_memory_does_not_grow_with_the_outputs_seen(rng):
    def peak(count):
        values = rng.standard_normal((8, 250))
        tracemalloc.start()
        output = measured((values + i for i in range(count)), (values + i + 0.1 for i in range(count)))
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert len(output.points) < 2000
        return used

    peak(600), peak(100)  # the weightings of the intervals are made once, and have a fixed size
    assert peak(600) - peak(100) < 500 * 16_000 / 20  # each output takes 16,000 bytes


def test_decisions_that_fail_together_count_as_one():
    wanted = np.zeros((50, 100), int)
    together, apart = wanted + (np.arange(50)[:, None] % 10 == 0), wanted + (np.arange(100) % 10 == 0)
    together, apart = (measured(wanted, got).agreement for got in (together, apart))
    assert together.percent == apart.percent == 90
    assert together.low < 80 and apart.low > 89
