"""The properties of the gate's one rule, on seeded samples of every task."""

import math

import numpy as np
import pytest

from calib.objective.check import Claim, Limit, Outcome
from calib.objective.intervals import KEPT, PLAIN, SHARE, estimate
from compare.pairs import checks, failures, noisy
from objective.examples import CASES

ORDER = list(Outcome)


def verdict(wanted, got, **settings):
    return ORDER.index(Outcome.worst(check.outcome for check in checks(wanted, got, **settings).values()))


def damaged(wanted, level):
    """The same noise at every level. Whole numbers are swapped for a neighbour, more of them at a higher level."""
    rng, spread = np.random.default_rng(1), np.concatenate([np.ravel(one) for one in wanted]).std()
    for one in wanted:
        draws = rng.standard_normal(one.shape)
        if one.dtype.kind == "f":
            is_label = (one == np.rint(one)).all(axis=tuple(range(one.ndim - 1))) & (one.ndim > 1)
            yield np.where(is_label, one, one + level * np.minimum(spread, np.abs(one)) * draws).astype(one.dtype)
        elif one.dtype == np.uint8:
            yield np.clip(np.rint(one + level * spread * draws), 0, 255).astype(np.uint8)
        else:
            yield np.where(np.abs(draws) < level, one ^ 1, one)


def binomial_tail(hits, trials, chance):
    return sum(math.comb(trials, k) * chance**k * (1 - chance) ** (trials - k) for k in range(hits + 1))


@pytest.mark.parametrize(("wrong", "count"), [(0, 25), (0, 300), (3, 100), (40, 200), (10, 5000)])
def test_for_right_and_wrong_answers_the_interval_is_clopper_and_pearsons(wrong, count):
    high = estimate("", SHARE, np.arange(count) < wrong, 1, unseen=1, most=1).high / 100
    assert binomial_tail(wrong, count, high) == pytest.approx(0.025, abs=0.01)


@pytest.mark.parametrize("count", [8, 25, 100])
@pytest.mark.parametrize("draw", ["exponential", "squared normal", "uniform"])
def test_the_upper_end_is_seldom_under_the_true_mean(rng, draw, count):
    losses = {
        "exponential": rng.exponential(1, (200, count)),
        "squared normal": rng.standard_normal((200, count)) ** 2,
        "uniform": rng.uniform(0, 2, (200, count)),
    }[draw]
    assert np.mean([estimate("", PLAIN, row, 1).high < 1 for row in losses]) <= (0.1 if count < 25 else 0.04)


def test_neither_end_falls_when_any_loss_grows(rng):
    for _ in range(200):
        count = rng.integers(1, 40)
        losses, sizes = rng.standard_normal(count) ** 3 + rng.integers(2), rng.integers(1, 9, count)
        more = losses + rng.exponential(10 ** rng.uniform(-2, 3), count) * (rng.random(count) < rng.random())
        before, after = (estimate("", PLAIN, one, sizes) for one in (losses, more))
        assert after.low >= before.low - 1e-9 and after.high >= before.high - 1e-9


@pytest.mark.parametrize(("make", "info", "task"), CASES.values(), ids=CASES)
def test_more_damage_never_turns_a_verdict_towards_passing(rng, make, info, task):
    wanted = list(make(rng))
    verdicts = [verdict(wanted, list(damaged(wanted, level)), info=info) for level in (0, 0.002, 0.03, 0.1, 0.3, 2)]
    assert verdicts == sorted(verdicts)
    assert verdicts[0] == 0 < verdicts[-1]


@pytest.mark.parametrize(
    ("flag", "limits"),
    [
        ("min_sqnr", [10, 20, 30, 60]),
        ("min_cosine", [0, 0.99, 0.9999, 1]),
        ("min_agreement", [0, 80, 99, 100]),
        ("max_kl", [9, 0.1, 0.001, 0]),
        ("max_drop", [2, 1, 0, -1]),
    ],
)
@pytest.mark.parametrize("level", [0.002, 0.05, 0.2, 1])
def test_a_stricter_flag_never_turns_a_verdict_towards_passing(rng, flag, limits, level):
    wanted = 4 * rng.standard_normal((60, 1, 10))
    got, info = list(damaged(wanted, level)), {"labels": wanted.argmax(2).ravel().tolist()}
    verdicts = [verdict(wanted, got, info=info, **{flag: limit}) for limit in (None, *limits)]
    assert verdicts == sorted(verdicts)


@pytest.mark.parametrize(
    ("limit", "kind"),
    [
        ({"min_sqnr": -50}, "sqnr"),
        ({"min_agreement": 0}, "agreement"),
        ({"max_kl": 99}, "kl"),
        ({"max_drop": 100}, "top-1 drop"),
        ({"limits": {"margin shift": 999}}, "margin shift"),
        ({"limits": {"estimated drop of y": 100}}, "estimated drop"),
    ],
)
def test_a_limit_replaces_only_the_figure_that_it_names(rng, limit, kind):
    wanted = 4 * rng.standard_normal((200, 1, 10))
    got, info = noisy(rng, wanted, 5), {"labels": wanted.argmax(2).ravel().tolist()}
    before = failures(wanted, got, info=info)
    assert before >= {"sqnr", "top-1 drop", "margin shift", "estimated drop"}
    assert failures(wanted, got, info=info, **limit) == before - {kind}


def test_a_limit_on_a_check_that_the_model_lacks_is_no_pass(rng):
    wanted = rng.standard_normal((20, 1, 1))
    check = checks(wanted, wanted, limits={"margin shift": 5})["margin shift"]
    assert check.outcome is Outcome.UNDECIDED
    assert "It has sqnr, error" in check.detail


@pytest.mark.parametrize("size", [1e-3, 1, 100])
def test_near_ties_excuse_nothing_at_any_size_of_the_logits(rng, size):
    wanted = size * np.array([10, 9.9, 0, 0])[rng.random((100, 1, 4)).argsort()]
    got = np.where(wanted > 0, 19.9 * size - wanted, 0)
    assert checks(wanted, got, info={"name": "logits"})["margin shift"].outcome is Outcome.FAILED


def test_a_third_class_that_rises_is_seen(rng):
    wanted = np.array([10.0, 5, 0, 0])[rng.random((100, 1, 4)).argsort()]
    assert "margin shift" in failures(wanted, np.where(wanted == 0, 9.5, wanted))


def test_one_wild_sample_does_not_widen_a_failure_into_doubt(rng):
    wanted = rng.standard_normal((100, 1, 1))
    got = noisy(rng, wanted, 8)
    assert checks(wanted, got)["error"].outcome is Outcome.FAILED
    got[3] = 1e6
    assert checks(wanted, got)["error"].outcome is Outcome.FAILED


@pytest.mark.parametrize("count", [10, 25, 100])
def test_undecided_says_how_many_samples_settle_it(count):
    def check(samples):
        figure = estimate("", KEPT, np.zeros(samples), 1, unseen=1, most=1)
        return Claim(Limit("agreement", "", 99), None, figure).check()

    few = check(count)

    assert (few.outcome, few.passed) == (Outcome.UNDECIDED, False)
    assert few.samples_needed == pytest.approx(368, rel=0.2)  # log(0.025) / log(0.99)
    assert (check(350).passed, check(390).passed) == (False, True)


@pytest.mark.parametrize(
    "feeds",
    [
        [{"x": np.arange(4.0) + number % 3} for number in range(40)],
        [{"x": np.zeros((1, 100 + number))} for number in range(40)],
        [{"input_ids": np.r_[1, [0] * n, 2][None], "attention_mask": np.arange(50)[None] < n} for n in range(1, 41)],
    ],
    ids=["copies of three", "silence", "unknown words"],
)
def test_samples_that_are_all_the_same_show_nothing(rng, feeds):
    wanted = 4 * rng.standard_normal((40, 1, 10))
    assert verdict(wanted, wanted) == 0
    assert ORDER[verdict(wanted, wanted, info={"feeds": feeds})] is Outcome.UNDECIDED


@pytest.mark.parametrize("shares", [[0.25] * 4, [0.91, 0.03, 0.03, 0.03]], ids=["balanced", "lopsided"])
@pytest.mark.parametrize("max_drop", [None, 5])
def test_labels_at_chance_never_give_a_pass(rng, shares, max_drop):
    labels = rng.choice(4, 400, p=shares)
    wanted = 8 * np.eye(4)[labels][:, None] + rng.standard_normal((400, 1, 4))
    assert failures(wanted, wanted, info={"labels": labels.tolist()}, max_drop=max_drop) == set()
    shuffled = {"labels": rng.permutation(labels).tolist()}
    assert failures(wanted, wanted, info=shuffled, max_drop=max_drop) == {"float above chance"}


def test_labels_are_gated_with_no_flag(rng):
    """One answer in ten is a near tie, which the float model gets right and the other wrong."""
    labels = rng.integers(2, size=400)
    leads = np.where(np.arange(400) % 10, 8, 0.01) * (2 * labels - 1)
    wanted = np.stack([-leads, leads], 1)[:, None] / 2
    got = np.where(np.abs(wanted) < 1, -wanted, wanted)
    assert failures(wanted, got, info={"name": "logits"}) == set()
    assert checks(wanted, got, info={"labels": labels.tolist()})["top-1 drop"].outcome is Outcome.FAILED


def test_a_measured_loss_past_the_default_is_no_pass_on_few_samples(rng):
    labels = rng.integers(2, size=25)
    leads = np.r_[0.01, [8] * 24] * (2 * labels - 1)
    wanted = np.stack([-leads, leads], 1)[:, None] / 2
    info = {"labels": labels.tolist()}
    assert failures(wanted, wanted * 1.01, info=info) == set()
    assert failures(wanted, np.where(np.abs(wanted) < 1, -wanted, wanted), info=info) == {"top-1 drop"}
