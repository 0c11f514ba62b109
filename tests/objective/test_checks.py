import numpy as np
import pytest

from calib.errors import InputError
from calib.objective.check import Outcome
from calib.objective.thresholds import OutputThresholds, Thresholds
from compare.pairs import checks, failures, noisy


def detections(rng, count=8):
    boxes, scores = rng.uniform(0, 640, (count, 1, 4, 64)), rng.uniform(0, 1, (count, 1, 6, 64)) ** 4
    return np.concatenate([boxes, scores], axis=2)


def rounded(values, steps=255):
    step = (values.max() - min(values.min(), 0)) / steps
    return np.rint(values / step) * step


def answers(count, wrong):
    """A confident two-class model's probabilities, and the same with some answers changed."""
    wanted = np.array([[0.99, 0.01], [0.01, 0.99]] * count)[:count, None]
    return wanted, np.concatenate([wanted[:wrong, :, ::-1], wanted[wrong:]])


@pytest.mark.parametrize("count", [25, 200])
@pytest.mark.parametrize(
    ("shape", "scale", "sqnr"),
    [((1, 1000), 2, 24), ((1, 2), 3, 30), ((1, 1), 1, 30), ((1, 16, 384), 0.4, 16), ((1, 3, 16, 16), 100, 25)],
    ids=["logits", "two logits", "regression", "embedding", "image"],
)
def test_healthy_outputs_pass_by_default(rng, shape, scale, sqnr, count):
    wanted = scale * rng.standard_normal((count, *shape))
    info = {"op": "LayerNormalization"} if shape[-1] == 384 else {}
    assert failures(wanted, noisy(rng, wanted, sqnr), info=info) == set()


@pytest.mark.parametrize("count", [25, 200])
def test_rare_classes_rounded_to_zero_raise_no_alarm(rng, count):
    powers = np.exp(5 * rng.standard_normal((count, 1, 500)))
    wanted = powers / powers.sum(-1, keepdims=True)
    assert failures(wanted, rounded(wanted)) == set()


def test_dead_constant_and_sparse_channels_raise_no_alarm(rng):
    wanted = rng.standard_normal((25, 1, 8, 6, 6))
    wanted[:, :, 0], wanted[:, :, 1], wanted[:, :, 2] = 0, 1e-4 * wanted[:, :, 1], 2 + 1e-5 * wanted[:, :, 2]
    wanted[:, :, 3] = 0
    wanted[7, 0, 3, 2, 2] = 0.15
    got = rounded(wanted)
    got[7, 0, 3, 2, 2] = 0
    assert failures(wanted, got) == set()


@pytest.mark.parametrize("count", [8, 100])
def test_zeroed_scores_beside_intact_boxes_fail_and_are_named(rng, count):
    wanted = detections(rng, count)
    found = checks(wanted, rounded(wanted))

    assert found["sqnr"].measured > 45
    assert [kind for kind, check in found.items() if not check.passed] == ["slices"]
    assert found["slices"].detail == "y[:, 4:10, :] is lost, at 0.0 dB"


def test_one_ruined_channel_among_equals_fails(rng):
    wanted = rng.standard_normal((25, 1, 64, 5))
    got = noisy(rng, wanted, 40)
    got[:, :, 17] = 0
    assert "slices" in failures(wanted, got)
    assert checks(wanted, got)["slices"].detail.startswith("y[:, 17, :] is lost")


@pytest.mark.parametrize("loudness", [1, 0.01], ids=["ordinary", "quiet"])
def test_one_ruined_sample_among_many_fails_and_is_named(rng, loudness):
    wanted = rng.standard_normal((1000, 1, 16))
    wanted[41] *= loudness
    got = wanted * (1 + 0.01 * rng.standard_normal(wanted.shape))
    got[41] = 0
    assert "worst samples" in failures(wanted, got)
    assert checks(wanted, got)["worst samples"].detail == "1 of 1,000 lost: s41 (0.0 dB)"


def test_one_loud_sample_does_not_hide_that_all_others_are_ruined(rng):
    wanted = rng.standard_normal((20, 1, 16))
    wanted[0] *= 1000
    got = np.concatenate([wanted[:1], 0 * wanted[1:]])
    assert "worst samples" in failures(wanted, got)


@pytest.mark.parametrize(
    ("count", "wrong", "outcome"),
    [(25, 0, "passed"), (2000, 2, "passed"), (4, 0, "undecided"), (25, 1, "undecided"), (500, 20, "failed")],
)
def test_sure_answers_that_change_are_never_put_down_to_chance(count, wrong, outcome):
    assert Outcome.worst(check.outcome for check in checks(*answers(count, wrong)).values()) == outcome


def test_an_offset_that_flatters_the_sqnr_does_not_hide_changed_answers(rng):
    wanted = 100 + 4 * rng.standard_normal((100, 1, 10))
    assert failures(wanted, noisy(rng, wanted, 30)) == {"estimated drop", "margin shift"}


@pytest.mark.parametrize(
    ("limit", "kind", "values"),
    [
        ("min_sqnr", "sqnr", (4.5, 6, 7.5)),
        ("min_cosine", "cosine", (0.83, 0.87, 0.92)),
        ("min_agreement", "agreement", (83, 87.5, 92)),
    ],
)
def test_a_threshold_is_held_against_the_whole_interval(limit, kind, values):
    outcomes = [checks(*answers(400, 50), **{limit: value})[kind].outcome for value in values]
    assert outcomes == ["passed", "undecided", "failed"]


@pytest.mark.parametrize("limit", [5, 30])
def test_no_threshold_drops_the_slice_check(rng, limit):
    wanted = detections(rng)
    assert failures(wanted, rounded(wanted), min_sqnr=limit) == {"slices"}


def test_an_outputs_own_threshold_wins(rng):
    wanted = rng.standard_normal((10, 200))
    got = noisy(rng, wanted, 22)
    assert failures(wanted, got, min_sqnr=30, outputs={"y": OutputThresholds(min_sqnr=15)}) == set()
    assert failures(wanted, got, min_sqnr=15, outputs={"y": OutputThresholds(min_sqnr=30)}) == {"sqnr"}


def test_nan_and_changed_shapes_fail_any_threshold():
    assert failures([np.ones(3)], [np.array([1, 1, np.nan])], min_sqnr=-300) >= {"validity", "sqnr"}
    assert "validity" in failures([np.ones(3), np.ones(3)], [np.ones(3), np.ones(2)], min_sqnr=-300)


def test_what_cannot_be_computed_is_no_pass():
    assert failures(*[np.ones((8, 1, 1))] * 2, min_agreement=0) == {"agreement"}
    assert failures(*[np.ones((8, 0, 4))] * 2) == {"outputs"}
    assert failures(*[np.full((8, 4), np.nan)] * 2) == {"outputs"}


def test_class_numbers_must_match_but_pixels_may_round_the_other_way(rng):
    classes, pixels = rng.integers(0, 10, (50, 4)), rng.integers(1, 255, (8, 100))
    assert failures(classes, classes) == set()
    assert failures(classes, np.where(rng.random(classes.shape) < 0.3, 0, classes)) == {"agreement"}
    assert failures(pixels, pixels + rng.integers(-1, 2, pixels.shape), info={"op": "Round"}) == set()


def test_full_agreement_is_shown_only_where_no_error_comes_near_a_margin(rng):
    wanted = 10 * np.eye(5)[rng.integers(5, size=(50, 1))]
    assert failures(wanted, noisy(rng, wanted, 50), min_agreement=100) == set()
    assert failures(wanted, noisy(rng, wanted, 25), min_agreement=100) == {"agreement"}


@pytest.mark.parametrize(
    "limits",
    [{"min_sqnr": float("nan")}, {"min_cosine": 99}, {"min_agreement": 101}, {"max_size": -1}, {"max_drop": "1"}],
)
def test_a_senseless_threshold_is_refused(limits):
    with pytest.raises(InputError, match="--" + next(iter(limits)).replace("_", "-")):
        Thresholds(**limits)
