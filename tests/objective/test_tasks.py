import numpy as np
import pytest

from calib.errors import InputError
from calib.objective.options import TASK_NAMES, CompareOptions
from calib.objective.tasks import TASKS
from compare.pairs import assessed, checks, failures, noisy
from objective.examples import CASES, anchors, detections, pictures, region_logits, regions, softmax, sounds


def figures(wanted, got, **info):
    (task,) = assessed(wanted, got, **info)[1].tasks
    return {figure.name: figure for figure in task.figures}


def test_the_flag_offers_every_task():
    assert set(TASK_NAMES) == set(TASKS) - {"durations"}


@pytest.mark.parametrize(("make", "info", "task"), CASES.values(), ids=CASES)
def test_a_task_is_recognized_and_a_faithful_copy_passes(rng, make, info, task):
    wanted = list(make(rng))
    got = [a if a.dtype.kind != "f" else np.where(a == np.rint(a), a, a * (1 + 1e-6)) for a in wanted]

    objective, found = assessed(wanted, got, **info)

    assert found.tasks[0].task == task
    assert all(check.passed for check in objective.checks(found))
    assert objective.unprovable(found, len(wanted)) == (None, True)
    assert (found.outputs[0].agreement is not None) == (
        task in ("classes", "tokens", "yes-no", "segmentation") or found.outputs[0].discrete
    )


@pytest.mark.parametrize(("make", "info", "task"), CASES.values(), ids=CASES)
def test_an_output_that_belongs_to_another_sample_fails(rng, make, info, task):
    wanted = list(make(rng))
    assert failures(wanted, [*wanted[1:], wanted[0]], info=info)


@pytest.mark.parametrize("task", TASK_NAMES)
@pytest.mark.parametrize("case", CASES)
def test_any_declared_task_is_refused_or_finds_a_nan(rng, task, case):
    wanted = list(CASES[case][0](rng))[:4]
    got = [a + np.nan if a.dtype.kind == "f" else a[..., :-1] for a in wanted]
    try:
        assert failures(wanted, got, info={"tasks": {"*": task}})
    except InputError as error:
        assert f"cannot be measured as {task}" in error.cause


def test_an_unknown_task_is_refused_with_the_nearest():
    with pytest.raises(InputError, match="Did you mean 'segmentation'"):
        CompareOptions(tasks={"y": "segment"})


@pytest.mark.parametrize(
    ("shape", "kind"), [((1, 1), "error"), ((1, 100), "variation"), ((1, 4, 6, 6), "variation")], ids=str
)
def test_what_never_changes_between_samples_is_no_signal(rng, shape, kind):
    level, news = 1000 + 100 * rng.standard_normal(shape), rng.standard_normal((40, *shape))
    assert failures(level + news, level + noisy(rng, news, 25)) == set()
    assert failures(level + news, level + noisy(rng, news, 10)) == {kind}
    assert failures(level + news, level + 0 * news, min_sqnr=40) == {kind}


def test_an_output_that_is_always_the_same_is_judged_as_it_is(rng):
    wanted = np.tile(rng.standard_normal((1, 1, 50)), (8, 1, 1))
    assert failures(wanted, noisy(rng, wanted, 30)) == set()


def test_each_quantity_of_a_regression_is_held_against_its_own_spread(rng):
    wanted = [1013, 0.5] + [5, 0.01] * rng.standard_normal((400, 1, 2))
    got = wanted + [0.05, 0.005] * rng.standard_normal(wanted.shape)

    assert figures(wanted, got)["Error / spread"].value == pytest.approx(50, rel=0.15)
    assert failures(wanted, got) == {"error"}


def test_a_regression_is_scored_against_labels(rng):
    truth = 1013 + 5 * rng.standard_normal(300)
    wanted = (truth + rng.standard_normal(300)).reshape(-1, 1, 1)
    got, info = wanted + rng.standard_normal(wanted.shape), {"labels": truth.tolist()}

    score = figures(wanted, got, **info)["R2 on labels"]

    plain = [100 * (1 - np.mean((side.ravel() - truth) ** 2) / truth.var()) for side in (wanted, got)]
    assert [score.float_value, score.value] == pytest.approx(plain)
    assert (failures(wanted, got, info=info, max_drop=8), failures(wanted, got, info=info, max_drop=2)) == (
        {"error"},
        {"error", "score drop"},
    )


def test_a_yes_or_no_is_decided_at_one_half_and_scored_against_labels():
    wanted = np.array([0.99] * 90 + [0.02] * 10).reshape(-1, 1, 1)
    info = {"op": "Sigmoid", "labels": [1] * 90 + [0] * 10}

    found = assessed(wanted, 0 * wanted + 0.9, **info)[1]

    assert (found.outputs[0].agreement.percent, found.accuracy.drop) == (90, 10)
    assert "estimated drop" in failures(wanted, 0 * wanted + 0.9, info=info)


def test_divergence_is_the_plain_one_and_can_be_limited(rng):
    wanted = 3 * rng.standard_normal((10, 1, 20, 50))
    got = noisy(rng, wanted, 35)

    plain = np.mean(np.sum(softmax(wanted) * np.log(softmax(wanted) / softmax(got)), -1))

    assert figures(wanted, got)["KL divergence"].value == pytest.approx(plain)
    assert (failures(wanted, got, max_kl=1.5 * plain), failures(wanted, got, max_kl=0.9 * plain)) == (set(), {"kl"})
    assert "kl" in failures(wanted, noisy(rng, wanted, 12))


def test_embeddings_that_share_a_direction_are_judged_by_what_tells_them_apart(rng):
    shared, own = 10 * rng.standard_normal(64), rng.standard_normal((60, 1, 64))
    info = {"name": "embedding"}

    assert failures(shared + own, shared + noisy(rng, own, 25), info=info) == set()
    assert failures(shared + own, shared + noisy(rng, own, 10), info=info) == {"similarity"}
    assert figures(own, own, **info)["Neighbours kept"].value == 100
    assert figures(own, rng.permutation(own), **info)["Neighbours kept"].value < 30


def test_rank_correlation_is_spearmans():
    wanted, got = np.arange(1.0, 11).reshape(-1, 1, 1), np.array([1.0, 3, 2, 4, 5, 6, 7, 8, 9, 50]).reshape(-1, 1, 1)
    assert figures(wanted, got, tasks={"y": "ranking"})["Rank correlation"].value == pytest.approx(100 - 600 * 2 / 990)


def test_an_upscaler_that_is_no_better_than_interpolation_fails(rng):
    sharp = pictures(rng, side=64)
    feeds = [{"x": picture.reshape(1, 3, 32, 2, 32, 2).mean((3, 5))} for picture in sharp]
    wanted = sharp + 0.02 * rng.standard_normal(sharp.shape).astype(np.float32)

    assert figures(wanted, sharp, feeds=feeds)["PSNR from float"].value == pytest.approx(34, abs=0.1)
    assert failures(wanted, sharp, info={"feeds": feeds}) == {"correction"}
    assert failures(wanted, sharp + noisy(rng, wanted - sharp, 20), info={"feeds": feeds}) == set()


def test_sound_is_judged_by_its_spectrum(rng):
    wanted = sounds(rng)
    assert failures(wanted, [-sound for sound in wanted]) == set()
    assert "spectral distance" in failures(wanted, [noisy(rng, sound, 12) for sound in wanted])


@pytest.mark.parametrize("as_scores", [True, False], ids=["logits", "classes"])
def test_a_small_class_that_is_lost_fails(rng, as_scores):
    classes = regions(rng)
    wanted, got = (region_logits(rng, side) if as_scores else side for side in (classes, np.minimum(classes, 1)))
    info = {} if as_scores else {"op": "ArgMax"}

    found = checks(wanted, got, info=info)

    assert assessed(wanted, got, **info)[1].outputs[0].agreement.percent > 98
    assert not found["estimated IoU drop"].passed
    assert figures(wanted, got, **info)["IoU, class 2"].value == 0


@pytest.mark.parametrize("lows", [[-1] * 8, [0, 0, 0.5, 0.1, 0.1, 0.1, 0.1, 0.1]], ids=["features", "key points"])
def test_rows_that_hold_no_box_are_matched_by_their_values(rng, lows):
    highs = [640 if low == 0 else 1 for low in lows]
    wanted, info = [rng.uniform(lows, highs, (rows, 8)) for rows in range(20, 40)], {"chosen_by": "Compress"}
    got = [rng.permutation(table * (1 + 0.003 * rng.standard_normal(table.shape))) for table in wanted]

    assert failures(wanted, got, info=info) == set()
    assert failures(wanted, [table[::2] for table in got], info=info) == {"detections kept", "score shift"}


def test_a_shortlist_may_change_its_order_but_not_its_entries(rng):
    wanted, info = rng.random((40, 1, 100)).argsort()[..., :5], {"op": "TopK"}
    assert failures(wanted, wanted[..., [0, 2, 1, 4, 3]], info=info) == set()
    assert failures(wanted, wanted + np.array([0, 0, 0, 100, 100]), info=info) == {"entries kept"}


def test_only_the_boxes_that_survive_count_in_a_raw_head(rng):
    wanted = anchors(rng)
    background, faint = wanted.copy(), wanted.copy()
    background[..., :4, 6:] = 1
    faint[:, :, 4:] *= 0.2

    assert failures(wanted, background[..., ::-1]) == set()
    assert failures(wanted, faint) == {"detections kept", "score shift", "weakest class"}


def test_detections_count_at_the_confidence_that_the_user_sets(rng):
    wanted = anchors(rng, 30)
    dimmed = wanted * np.r_[[1] * 4, [0.9] * 6][:, None].astype(np.float32)
    assert failures(wanted, dimmed) == set()
    assert failures(wanted, dimmed, info={"confidence": 0.8}) >= {"detections kept"}
    assert checks(wanted, wanted, info={"confidence": 0.99})["detections kept"].outcome == "undecided"


def test_a_detector_that_is_blind_to_one_class_in_ten_fails(rng):
    wanted = [np.column_stack([table[:, :5], rng.random(len(table)) < 0.1]) for table in detections(rng, 60)]
    blind = [table[table[:, 5] == 0] for table in wanted]
    assert "weakest class" in failures(wanted, blind, info={"chosen_by": "NonMaxSuppression"})


@pytest.mark.parametrize("layout", ["queries", "anchors", "rows"])
def test_a_wrong_class_is_found_in_each_layout_even_beside_a_box_that_is_inside_out(rng, layout):
    boxes, scores = rng.uniform(0.1, 0.6, (20, 1, 100, 4)), rng.uniform(0, 0.01, (20, 1, 100, 3))
    boxes[:, :, :3, :2] = [[0.1, 0.1], [0.9, 0.1], [0.5, 0.9]]
    scores[:, :, :3] += 0.8 * np.eye(3)
    boxes[0, 0, -1, 2] = -0.005

    def head(scores):
        if layout == "rows":
            corners = 640 * np.concatenate([boxes[..., :2], boxes[..., :2] + boxes[..., 2:]], 3)
            return np.concatenate([corners, scores.max(3, keepdims=True), scores.argmax(3)[..., None]], 3)
        table = np.concatenate([boxes * (640 if layout == "anchors" else 1), scores], 3)
        return table.swapaxes(2, 3) if layout == "anchors" else table

    info = {} if layout == "anchors" else {"chosen_by": "TopK"}
    assert failures(head(scores), head(scores * 1.001), info=info) == set()
    assert checks(head(scores), head(np.roll(scores, 1, 3)), info=info)["detections kept"].measured == 0


def test_a_tagger_is_judged_on_its_rare_classes(rng):
    tags = rng.integers(1, 4, (60, 1, 100)) * (rng.random((60, 1, 100)) < 0.01)
    wanted = 8 * np.eye(4)[tags] + 0.3 * rng.standard_normal((*tags.shape, 4))
    blind = np.where(tags[..., None] == 3, wanted + np.array([5, 0, 0, -5]), wanted)
    info, no_entity = {"name": "logits"}, wanted + np.array([20, 0, 0, 0])
    assert failures(wanted, noisy(rng, wanted, 30), info=info) == set()
    assert failures(wanted, blind, info=info) == {"rare classes", "estimated drop"}
    assert checks(no_entity, no_entity, info=info)["rare classes"].outcome == "undecided"


def test_a_voice_may_be_a_little_slower_but_not_say_something_else(rng):
    def speak(pitches, pace):
        glide = np.interp(np.linspace(0, 7, round(20_000 * pace)), range(8), pitches)
        return 0.3 * np.sin(np.cumsum(glide))[None, None]

    phrases, info = rng.uniform(0.1, 0.4, (12, 8)), {"name": "audio"}
    wanted = [speak(one, 1) for one in phrases]
    assert failures(wanted, [speak(one, 1.02) for one in phrases], info=info) == set()
    assert "length" in failures(wanted, [speak(one, 0.8) for one in phrases], info=info)
    assert "spectrum" in failures(wanted, [speak(one[::-1], 1.02) for one in phrases], info=info)


def test_a_loud_sample_neither_hides_the_quiet_ones_nor_is_lost_among_them(rng):
    wanted = rng.standard_normal((100, 1, 40))
    wanted[::20] *= 30
    clipped = np.where(np.arange(100)[:, None, None] == 20, 0.45 * wanted, wanted)
    assert failures(wanted, wanted * (1 + 0.02 * rng.standard_normal(wanted.shape))) == set()
    assert "variation" in failures(wanted, wanted + 0.3 * rng.standard_normal(wanted.shape))
    assert "variation" in failures(wanted, clipped)


def test_boxes_are_matched_whatever_their_order_and_number(rng):
    wanted, info = detections(rng), {"chosen_by": "NonMaxSuppression"}
    doubtful = np.float32([[900, 900, 950, 950, 0.24, 1]])
    shuffled = [rng.permutation(np.vstack([table, doubtful])) for table in wanted]
    padded = [[np.pad(table, [(0, 10 - len(table)), (0, 0)]) for table in side] for side in (wanted, shuffled)]

    assert failures(wanted, shuffled, info=info) == failures(*padded, info=info) == set()
    assert "score shift" in failures(wanted, [table[1:] for table in wanted], info=info, min_sqnr=5)
    assert "detections kept" in failures(wanted, [table + np.eye(6)[5] for table in wanted], info=info)
    assert failures(wanted, [table + np.array([8, 0, 8, 0, 0, 0]) for table in wanted], info=info) == {"box overlap"}
