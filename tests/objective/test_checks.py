import numpy as np
import pytest

from calib.errors import InputError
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


@pytest.mark.parametrize("count", [1, 3, 25, 200])
@pytest.mark.parametrize(
    ("shape", "scale", "sqnr"),
    [((1, 1000), 2, 24), ((1, 2), 3, 30), ((1, 1), 1, 30), ((1, 16, 384), 0.4, 16), ((1, 3, 16, 16), 100, 25)],
    ids=["logits", "two logits", "regression", "embedding", "image"],
)
def test_healthy_outputs_pass_by_default(rng, shape, scale, sqnr, count):
    wanted = scale * rng.standard_normal((count, *shape))
    clues = {"op": "LayerNormalization"} if shape[-1] == 384 else {}
    assert failures(wanted, noisy(rng, wanted, sqnr), clues=clues) == set()


@pytest.mark.parametrize("count", [1, 25, 200])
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


@pytest.mark.parametrize("count", [1, 8, 100])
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
    assert failures(wanted, got) == {"slices"}
    assert checks(wanted, got)["slices"].detail.startswith("y[:, 17, :] is lost")


@pytest.mark.parametrize("loudness", [1, 0.01], ids=["ordinary", "quiet"])
def test_one_ruined_sample_among_many_fails_and_is_named(rng, loudness):
    wanted = rng.standard_normal((300, 1, 16))
    wanted[41] *= loudness
    got = wanted * (1 + 0.01 * rng.standard_normal(wanted.shape))
    got[41] = 0
    assert failures(wanted, got) == {"worst samples"}
    assert checks(wanted, got)["worst samples"].detail == "1 of 300 lost: s41 (0.0 dB)"


def test_one_loud_sample_does_not_hide_that_all_others_are_ruined(rng):
    wanted = rng.standard_normal((20, 1, 16))
    wanted[0] *= 1000
    got = np.concatenate([wanted[:1], 0 * wanted[1:]])
    assert "worst samples" in failures(wanted, got)


@pytest.mark.parametrize(
    ("count", "wrong", "passes"), [(500, 5, True), (500, 20, False), (25, 2, True), (25, 3, False)]
)
def test_changed_answers_fail_by_default_once_chance_is_ruled_out(count, wrong, passes):
    assert failures(*answers(count, wrong)) == (set() if passes else {"estimated drop"})


def test_an_offset_that_flatters_the_sqnr_does_not_hide_changed_answers(rng):
    wanted = 100 + 4 * rng.standard_normal((100, 1, 10))
    assert failures(wanted, noisy(rng, wanted, 30)) == {"estimated drop"}


@pytest.mark.parametrize(
    ("limit", "kind", "at", "above"),
    [("min_sqnr", "sqnr", 6, 6.1), ("min_cosine", "cosine", 0.87, 0.88), ("min_agreement", "agreement", 87.5, 87.6)],
)
def test_a_threshold_is_exact_and_replaces_the_defaults(limit, kind, at, above):
    wanted, got = answers(400, 50)
    assert failures(wanted, got) == {"estimated drop"}
    assert failures(wanted, got, **{limit: at}) == set()
    assert failures(wanted, got, **{limit: above + 0.1}) == {kind}


def test_a_strict_threshold_keeps_the_slice_check_and_a_loose_one_drops_it(rng):
    wanted = detections(rng)
    assert failures(wanted, rounded(wanted), min_sqnr=30) == {"slices"}
    assert failures(wanted, rounded(wanted), min_sqnr=5) == set()


def test_an_outputs_own_threshold_wins(rng):
    wanted = rng.standard_normal((10, 200))
    got = noisy(rng, wanted, 20)
    assert failures(wanted, got, min_sqnr=30, outputs={"y": OutputThresholds(min_sqnr=15)}) == set()
    assert failures(wanted, got, min_sqnr=15, outputs={"y": OutputThresholds(min_sqnr=30)}) == {"sqnr"}


def test_nan_and_changed_shapes_fail_any_threshold():
    assert failures([np.ones(3)], [np.array([1, 1, np.nan])], min_sqnr=-300) == {"validity", "sqnr"}
    assert "validity" in failures([np.ones(3), np.ones(3)], [np.ones(3), np.ones(2)], min_sqnr=-300)


def test_what_cannot_be_computed_fails():
    assert failures([np.ones((1, 1))], [np.ones((1, 1))], min_agreement=0) == {"agreement"}
    assert failures([np.ones((0, 4))], [np.ones((0, 4))]) == {"outputs"}
    assert failures([np.full(4, np.nan)], [np.full(4, np.nan)]) == {"outputs"}


def test_class_numbers_must_match_but_pixels_may_round_the_other_way(rng):
    classes, pixels = rng.integers(0, 10, (50, 4)), rng.integers(1, 255, (5, 100))
    assert failures(classes, classes) == set()
    assert failures(classes, np.where(rng.random(classes.shape) < 0.3, 0, classes)) == {"agreement"}
    assert failures(pixels, pixels + rng.integers(-1, 2, pixels.shape)) == set()


def test_too_few_samples_for_a_threshold_are_told_with_the_number_needed():
    few, enough = (checks(*answers(count, 0), min_agreement=99)["agreement"] for count in (20, 381))
    assert (few.passed, few.samples_needed) == (True, 381)
    assert few.caveat == "the 95% interval is 83.9 to 100.0%; about 381 samples would settle it."
    assert enough.caveat is None


@pytest.mark.parametrize(
    "limits",
    [{"min_sqnr": float("nan")}, {"min_cosine": 99}, {"min_agreement": 101}, {"max_size": -1}, {"max_drop": "1"}],
)
def test_a_senseless_threshold_is_refused(limits):
    with pytest.raises(InputError, match="--" + next(iter(limits)).replace("_", "-")):
        Thresholds(**limits)
