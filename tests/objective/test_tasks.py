import numpy as np
import pytest

from calib.errors import InputError
from calib.objective.options import TASK_NAMES, CompareOptions
from calib.objective.tasks import TASKS
from compare.pairs import assessed, checks, failures, noisy


def pictures(rng, count=8, channels=3, side=32):
    """Smooth, from 0 to 1, with colours that rise together."""
    rows, columns = np.mgrid[:side, :side] / side
    waves = [np.sin(rng.uniform(3, 12) * rows + rng.uniform(3, 12) * columns + rng.uniform(0, 6)) for _ in range(count)]
    tints = rng.uniform(0.8, 1, (count, 1, channels, 1, 1))
    return (0.5 + 0.4 * tints * np.array(waves)[:, None, None]).astype(np.float32)


def regions(rng, count=12, side=48):
    """Classes for each pixel: background, an organ, and a lesion that covers 1% of the picture."""
    rows, columns = np.mgrid[:side, :side]
    distances = np.array([np.hypot(rows - y, columns - x) for y, x in rng.uniform(18, 30, (count, 2))])
    return ((distances < 16) * 1 + (distances < 3))[:, None]


def region_logits(rng, classes):
    logits = np.moveaxis(8 * np.eye(3)[classes] - 4, -1, 2)
    return (logits + 0.3 * rng.standard_normal(logits.shape)).astype(np.float32)


def sounds(rng, count=6):
    times = [np.arange(rng.integers(4000, 6000)) for _ in range(count)]
    return [(0.4 * np.sin(t * rng.uniform(0.1, 0.5)) + 0.05 * rng.standard_normal(len(t)))[None, None] for t in times]


def detections(rng, count=20):
    """Rows of corners, score and class, surest first."""
    tables = []
    for rows in rng.integers(3, 8, count):
        corners = np.arange(rows)[:, None] * 80 + rng.uniform(0, 20, (rows, 2))
        scores = np.sort(rng.uniform(0.25, 1, (rows, 1)), 0)[::-1]
        tables.append(np.hstack([corners, corners + 50, scores, rng.integers(0, 5, (rows, 1))]).astype(np.float32))
    return tables


def anchors(rng, count=12):
    """YOLOv8's head, in which two neighbouring anchors see each of three objects."""
    head = np.concatenate([rng.uniform(20, 600, (count, 1, 4, 200)), rng.uniform(0, 0.02, (count, 1, 6, 200))], 2)
    head[:, :, :4, 1:6:2] = head[:, :, :4, 0:6:2] + 0.5
    for picture in head:
        picture[0, 4 + rng.integers(6, size=3).repeat(2), range(6)] = rng.uniform(0.6, 0.95, 6)
    return head.astype(np.float32)


def figures(wanted, got, **clues):
    (task,) = assessed(wanted, got, **clues)[1].tasks
    return {figure.name: figure for figure in task.figures}


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


def test_the_flag_offers_every_task():
    assert set(TASK_NAMES) == set(TASKS)


CASES = {
    "confident logits": (lambda rng: 4 * rng.standard_normal((30, 1, 10)), {}, "classes"),
    "probabilities": (lambda rng: softmax(rng.standard_normal((30, 1, 10))), {}, "classes"),
    "pooled map": (lambda rng: 4 * rng.standard_normal((30, 1, 10, 1, 1)), {}, "classes"),
    "labelled": (lambda rng: rng.standard_normal((30, 1, 10)), {"labels": [3] * 30}, "classes"),
    "tokens": (lambda rng: rng.standard_normal((8, 1, 12, 50)), {"name": "logits"}, "tokens"),
    "sigmoid": (lambda rng: rng.random((30, 1, 1)), {"op": "Sigmoid"}, "yes-no"),
    "unit rows": (lambda rng: np.sqrt(softmax(rng.standard_normal((30, 1, 64)))), {}, "embeddings"),
    "hidden states": (lambda rng: rng.standard_normal((8, 1, 5, 64)), {"name": "last_hidden_state"}, "embeddings"),
    "pair score": (
        lambda rng: rng.standard_normal((8, 1, 1)),
        {"name": "logits", "feeds": [{"input_ids": np.ones((1, 4), int)}] * 8},
        "ranking",
    ),
    "one number": (lambda rng: 1013 + rng.standard_normal((30, 1, 1)), {}, "regression"),
    "three units": (lambda rng: np.array([20, 5, 1]) + rng.standard_normal((30, 1, 3)), {}, "regression"),
    "picture": (pictures, {}, "image"),
    "picture from -1 to 1": (lambda rng: 2 * pictures(rng) - 1, {}, "image"),
    "bytes, channels last": (lambda rng: np.moveaxis(255 * pictures(rng), 2, -1).astype(np.uint8), {}, "image"),
    "sound": (sounds, {}, "audio"),
    "regions": (lambda rng: region_logits(rng, regions(rng)), {}, "segmentation"),
    "regions, channels last": (lambda rng: np.moveaxis(region_logits(rng, regions(rng)), 2, -1), {}, "segmentation"),
    "mask": (lambda rng: np.clip(regions(rng)[:, None], 0.01, 0.99), {"op": "Sigmoid"}, "segmentation"),
    "map of classes": (regions, {"op": "ArgMax"}, "segmentation"),
    "suppressed": (detections, {"chosen_by": "NonMaxSuppression"}, "boxes"),
    "best few": (lambda rng: [table[None, :3] for table in detections(rng)], {"chosen_by": "TopK"}, "boxes"),
    "best classes": (lambda rng: rng.random((8, 1, 100)).argsort()[..., :5], {"op": "TopK"}, "shortlist"),
    "anchors last": (anchors, {}, "detection"),
    "anchors first": (lambda rng: np.insert(anchors(rng), 4, 1, axis=2).transpose(0, 1, 3, 2), {}, "detection"),
    "indices": (lambda rng: rng.integers(0, 9, (8, 4)), {}, "discrete"),
    "features": (lambda rng: rng.standard_normal((8, 1, 8, 20, 20)), {}, "tensor"),
}


@pytest.mark.parametrize(("make", "clues", "task"), CASES.values(), ids=CASES)
def test_a_task_is_recognized_and_a_faithful_copy_passes(rng, make, clues, task):
    wanted = list(make(rng))
    got = [a if a.dtype.kind != "f" else np.where(a == np.rint(a), a, a * (1 + 1e-6)) for a in wanted]

    objective, found = assessed(wanted, got, **clues)

    assert found.tasks[0].task == task
    assert all(check.passed for check in objective.checks(found, with_margin=True))
    assert (found.outputs[0].agreement is not None) == (
        task in ("classes", "tokens", "yes-no", "segmentation") or found.outputs[0].discrete
    )


@pytest.mark.parametrize(("make", "clues", "task"), CASES.values(), ids=CASES)
def test_an_output_that_belongs_to_another_sample_fails(rng, make, clues, task):
    wanted = list(make(rng))
    assert failures(wanted, [*wanted[1:], wanted[0]], clues=clues)


@pytest.mark.parametrize("task", TASK_NAMES)
@pytest.mark.parametrize("case", CASES)
def test_any_declared_task_is_refused_or_finds_a_nan(rng, task, case):
    wanted = list(CASES[case][0](rng))[:4]
    got = [a + np.nan if a.dtype.kind == "f" else a[..., :-1] for a in wanted]
    try:
        assert failures(wanted, got, clues={"tasks": {"*": task}})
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
    got, clues = wanted + rng.standard_normal(wanted.shape), {"labels": truth.tolist()}

    score = figures(wanted, got, **clues)["R2 on labels"]

    plain = [100 * (1 - np.mean((side.ravel() - truth) ** 2) / truth.var()) for side in (wanted, got)]
    assert [score.float_value, score.value] == pytest.approx(plain)
    assert (failures(wanted, got, clues=clues, max_drop=8), failures(wanted, got, clues=clues, max_drop=2)) == (
        set(),
        {"score drop"},
    )


def test_a_yes_or_no_is_decided_at_one_half_and_scored_against_labels():
    wanted = np.array([0.99] * 90 + [0.02] * 10).reshape(-1, 1, 1)
    clues = {"op": "Sigmoid", "labels": [1] * 90 + [0] * 10}

    found = assessed(wanted, 0 * wanted + 0.9, **clues)[1]

    assert (found.outputs[0].agreement.percent, found.accuracy.drop) == (90, 10)
    assert "estimated drop" in failures(wanted, 0 * wanted + 0.9, clues=clues)


def test_divergence_is_the_plain_one_and_can_be_limited(rng):
    wanted = 3 * rng.standard_normal((10, 1, 20, 50))
    got = noisy(rng, wanted, 25)

    plain = np.mean(np.sum(softmax(wanted) * np.log(softmax(wanted) / softmax(got)), -1))

    assert figures(wanted, got)["KL divergence"].value == pytest.approx(plain)
    assert (failures(wanted, got, max_kl=1.1 * plain), failures(wanted, got, max_kl=0.9 * plain)) == (set(), {"kl"})
    assert "kl" in failures(wanted, noisy(rng, wanted, 12))


def test_embeddings_that_share_a_direction_are_judged_by_what_tells_them_apart(rng):
    shared, own = 10 * rng.standard_normal(64), rng.standard_normal((60, 1, 64))
    clues = {"name": "embedding"}

    assert failures(shared + own, shared + noisy(rng, own, 25), clues=clues) == set()
    assert failures(shared + own, shared + noisy(rng, own, 10), clues=clues) == {"similarity"}
    assert figures(own, own, **clues)["Neighbours kept"].value == 100
    assert figures(own, rng.permutation(own), **clues)["Neighbours kept"].value < 30


def test_rank_correlation_is_spearmans():
    wanted, got = np.arange(1.0, 6).reshape(-1, 1, 1), np.array([1.0, 3, 2, 4, 50]).reshape(-1, 1, 1)
    assert figures(wanted, got, tasks={"y": "ranking"})["Rank correlation"].value == pytest.approx(90)


def test_an_upscaler_that_is_no_better_than_interpolation_fails(rng):
    sharp = pictures(rng, side=64)
    feeds = [{"x": picture.reshape(1, 3, 32, 2, 32, 2).mean((3, 5))} for picture in sharp]
    wanted = sharp + 0.02 * rng.standard_normal(sharp.shape).astype(np.float32)

    assert figures(wanted, sharp, feeds=feeds)["PSNR from float"].value == pytest.approx(34, abs=0.1)
    assert failures(wanted, sharp, clues={"feeds": feeds}) == {"correction"}
    assert failures(wanted, sharp + noisy(rng, wanted - sharp, 20), clues={"feeds": feeds}) == set()


def test_sound_is_judged_by_its_spectrum(rng):
    wanted = sounds(rng)
    assert failures(wanted, [-sound for sound in wanted]) == set()
    assert "spectral distance" in failures(wanted, [noisy(rng, sound, 12) for sound in wanted])


@pytest.mark.parametrize("as_scores", [True, False], ids=["logits", "classes"])
def test_a_small_class_that_is_lost_fails(rng, as_scores):
    classes = regions(rng)
    wanted, got = (region_logits(rng, side) if as_scores else side for side in (classes, np.minimum(classes, 1)))
    clues = {} if as_scores else {"op": "ArgMax"}

    found = checks(wanted, got, clues=clues)

    assert assessed(wanted, got, **clues)[1].outputs[0].agreement.percent > 98
    assert not found["estimated IoU drop"].passed
    assert figures(wanted, got, **clues)["IoU, class 2"].value == 0


@pytest.mark.parametrize("lows", [[-1] * 8, [0, 0, 0.5, 0.1, 0.1, 0.1, 0.1, 0.1]], ids=["features", "key points"])
def test_rows_that_hold_no_box_are_matched_by_their_values(rng, lows):
    highs = [640 if low == 0 else 1 for low in lows]
    wanted, clues = [rng.uniform(lows, highs, (rows, 8)) for rows in range(20, 40)], {"chosen_by": "Compress"}
    got = [rng.permutation(table * (1 + 0.003 * rng.standard_normal(table.shape))) for table in wanted]

    assert failures(wanted, got, clues=clues) == set()
    assert failures(wanted, [table[::2] for table in got], clues=clues) == {"matched boxes"}


def test_a_shortlist_may_change_its_order_but_not_its_entries(rng):
    wanted, clues = rng.random((40, 1, 100)).argsort()[..., :5], {"op": "TopK"}
    assert failures(wanted, wanted[..., [0, 2, 1, 4, 3]], clues=clues) == set()
    assert failures(wanted, wanted + np.array([0, 0, 0, 100, 100]), clues=clues) == {"entries kept"}


def test_only_the_boxes_that_survive_count_in_a_raw_head(rng):
    wanted = anchors(rng)
    background, faint = wanted.copy(), wanted.copy()
    background[..., :4, 6:] = 1
    faint[:, :, 4:] *= 0.2

    assert failures(wanted, background[..., ::-1]) == set()
    assert failures(wanted, faint) == {"matched boxes"}


@pytest.mark.parametrize(("has_classes", "failed"), [(True, set()), (False, {"matched boxes"})])
def test_a_crowd_counts_as_one_box_only_where_there_are_other_classes(rng, has_classes, failed):
    wanted = [table * [1, 1, 1, 1, 1, has_classes] for table in detections(rng)]
    crowd = np.array([[20 * at, 900, 20 * at + 15, 915, 0.9, 7 * has_classes] for at in range(30)])
    whole, thinned = ([np.vstack([table, rows]) for table in wanted] for rows in (crowd, crowd[8:]))

    assert failures(whole, thinned, clues={"chosen_by": "NonMaxSuppression"}) == failed


def test_boxes_are_matched_whatever_their_order_and_number(rng):
    wanted, clues = detections(rng), {"chosen_by": "NonMaxSuppression"}
    doubtful = np.float32([[900, 900, 950, 950, 0.26, 1]])
    shuffled = [rng.permutation(np.vstack([table, doubtful])) for table in wanted]
    padded = [[np.pad(table, [(0, 10 - len(table)), (0, 0)]) for table in side] for side in (wanted, shuffled)]

    assert failures(wanted, shuffled, clues=clues) == failures(*padded, clues=clues) == set()
    assert failures(wanted, [table[1:] for table in wanted], clues=clues) == {"matched boxes"}
    assert failures(wanted, [table[1:] for table in wanted], clues=clues, min_sqnr=5) == {"matched boxes"}
    assert "matched boxes" in failures(wanted, [table + np.eye(6)[5] for table in wanted], clues=clues)
    assert failures(wanted, [table + np.array([8, 0, 8, 0, 0, 0]) for table in wanted], clues=clues) == {"box overlap"}
