"""Models whose plain error misleads, from their files to a verdict."""

import logging

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import calib
from calib.data.dataset import Sample
from calib.prepare.noise import feed_for, with_pinned_noise
from calib.runtime.session import Session
from graphs import ONE_THREAD, all_nodes, filters, matrix, mlp, noise, normal, outputs, parse, quantized, sqnr

QUICK = {"options": calib.CompareOptions(layers="off"), "machine": ONE_THREAD}
BODY = "h = MatMul(x, w1)  r = Relu(h)  e = MatMul(r, w2)"


def failed(report):
    return [check.name for check in report.failures]


def two_layers(rng, tail, columns=32, shape="N,32", gain=1.0, **constants):
    """A model, and the same with its last layer zeroed."""
    w1, w2 = matrix(rng, 32, 64), matrix(rng, 64, columns)
    text = f"g (float[N,32] x) => (float[{shape}] y) {{ {BODY}  {tail} }}"
    return [parse(text, w1=w1, w2=w2 * np.float32(scale), **constants) for scale in (gain, 0)]


@pytest.mark.parametrize(
    ("tail", "columns", "check"),
    [
        ("y = Add(x, e)", 32, "correction"),
        ("s = Add(x, e)  t = Tanh(s)  y = Mul(t, level)", 32, "correction"),
        ("last = Slice(x, start, end, axis)  y = Add(last, e)", 4, "error"),
        ("n = RandomNormalLike(e)  y = Add(e, n)", 32, "correction"),
        ("y = Add(e, level)", 1, "error"),
    ],
    ids=["residual", "squashed residual", "forecast", "noise", "offset"],
)
def test_a_dead_layer_fails_behind_what_passes_it_by(tmp_path, rng, tail, columns, check):
    constants = {"level": np.float32(1000), "start": [28], "end": [32], "axis": [1]}
    model, dead = two_layers(rng, tail, columns, f"N,{columns}", 0.03, **constants)
    feeds = noise(rng, 1, 32, count=40)

    report = calib.compare_files(model, dead, feeds, **QUICK)

    assert report.comparison.outputs[0].sqnr_db > 25
    assert failed(report) == [f"{check} of y"]
    assert calib.compare_files(model, model, feeds, **QUICK).passed
    assert quantized(tmp_path, model, feeds).report.passed


@pytest.mark.parametrize(
    ("draw", "mean", "spread"),
    [
        ("RandomNormalLike<mean=2.0, scale=3.0>(x)", 2, 3),
        ("RandomNormal<shape=[4000,2]>()", 0, 1),
        ("RandomUniformLike<low=1.0, high=5.0>(x)", 3, 4 / 12**0.5),
        ("RandomUniform<shape=[4000,2]>()", 0.5, 1 / 12**0.5),
        ("Bernoulli(x)", 0.2, 0.4),
        ("Dropout(x, half, yes)", 0.2, 0.2),
        ("Multinomial<sample_size=2>(odds)", 0.75, 0.433),
    ],
    ids=lambda value: str(value).partition("<")[0].partition("(")[0],
)
def test_pinned_noise_has_its_ops_distribution_and_follows_from_the_sample(tmp_path, draw, mean, spread):
    text = f"g (float[4000,2] x) => (float[4000,2] y) {{ odds = Mul(x, tilt)  n = {draw}  y = Cast<to=1>(n) }}"
    model = parse(text, half=np.float32(0.5), yes=True, tilt=np.float32([0, 5 * np.log(3)]))
    pinned = with_pinned_noise(tmp_path, ir.from_proto(model), ["n_node"])
    session, feed = Session(pinned), {"x": np.full((4000, 2), 0.2, np.float32)}

    first, other, again = (session.run(feed_for(pinned, Sample(name, feed)))["y"] for name in "aba")

    assert (first.mean(), first.std()) == pytest.approx((mean, spread), abs=0.05 * spread)
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_a_random_model_is_written_random_and_the_same_each_time(tmp_path, rng):
    text = """g (float[N,32] x) => (float[N,32] y) {
        h = MatMul(x, w1)  n = RandomNormalLike(h)  z = Add(h, n)  y = MatMul(z, w2)
    }"""
    model, feeds = parse(text, w1=matrix(rng, 32, 64), w2=matrix(rng, 64, 32)), noise(rng, 4, 32)

    traced = {"compare_options": calib.CompareOptions()}
    first, second = (quantized(tmp_path, model, feeds, name=f"{n}.onnx", run_options=traced) for n in range(2))

    assert first.report.passed
    assert min(layer.own_sqnr_db for layer in first.report.comparison.layers) > 30
    assert "RandomNormalLike" in {node.op_type for node in all_nodes(first.model.graph)}
    assert first.path.read_bytes() == second.path.read_bytes()


def test_what_decides_a_length_stays_exact(tmp_path, rng):
    text = """g (float[8,32] x) => (float[T,32] y) <int64 zero = {0}, int64 one = {1}, int64 eight = {8}> {
        shared = MatMul(x, w0)
        durations = MatMul(shared, w1)
        positive = Exp(durations)
        whole = Ceil(positive)
        total = ReduceMax<keepdims=0>(whole)
        length = Cast<to=7>(total)
        steps = Range(zero, length, one)
        places = Mod(steps, eight)
        frames = Gather(shared, places)
        y = MatMul(frames, w2)
    }"""
    model = parse(text, w0=matrix(rng, 32, 32), w1=matrix(rng, 32, 4), w2=matrix(rng, 32, 32))

    result = quantized(tmp_path, model, noise(rng, 8, 32))

    assert result.forms == {"shared": "float", "durations": "float", "y": "static"}
    assert result.reasons["shared"] == "it decides the length of an output"
    assert result.report.passed


def test_boxes_in_several_outputs_are_one_task(tmp_path, rng):
    text = """g (float[1,3,8,8] x) => (float[K,4] boxes, float[K] scores, int64[K] anchors)
        <int64[3] rows = {1,-1,64}, int64[2] table = {64,4}, int64[1] line = {64}, int64[1] most = {64},
         float[1] overlap = {0.5}, float[1] least = {0.7}, int64 two = {2}> {
        shifts = Conv(x, wb)  shift_rows = Reshape(shifts, rows)  turned = Transpose<perm=[0,2,1]>(shift_rows)
        placed = Add(turned, grid)
        logits = Conv(x, ws)  logit_rows = Reshape(logits, rows)  chances = Sigmoid(logit_rows)
        chosen = NonMaxSuppression(placed, chances, most, overlap, least)
        anchors = Gather<axis=1>(chosen, two)
        all_boxes = Reshape(placed, table)  boxes = Gather(all_boxes, anchors)
        all_scores = Reshape(chances, line)  scores = Gather(all_scores, anchors)
    }"""
    grid = np.float32(40 * np.arange(64)[:, None] + [0, 0, 30, 30])
    model = parse(text, wb=filters(rng, 4, 3, 1, 1), ws=filters(rng, 1, 3, 1, 1), grid=grid)

    result = quantized(tmp_path, model, noise(rng, 1, 3, 8, 8, count=40))

    (task,) = result.report.comparison.tasks
    assert (task.task, task.outputs, result.report.passed) == ("boxes", ("boxes", "scores", "anchors"), True)
    assert 95 < task.figures[0].value < 100


def test_a_double_model_keeps_the_digits_that_it_is_in_doubles_for(tmp_path, rng):
    text = f"g (double[N,32] t) => (double[N,32] y) {{ x = Sub(t, epoch)  {BODY}  y = Add(e, epoch) }}"
    weights = {"w1": matrix(rng, 32, 64).astype(float), "w2": matrix(rng, 64, 32).astype(float)}
    feeds = [{"t": 1.7e9 + rng.standard_normal((4, 32))} for _ in range(24)]

    saved = {"save_plan": tmp_path / "plan.json"}
    result = quantized(tmp_path, parse(text, epoch=np.float64(1.7e9), **weights), feeds, run_options=saved)

    assert sqnr(*([outputs(path, feeds)[0] - 1.7e9] for path in (result.source, result.path))) > 30
    again = calib.quantize(result.source, output=tmp_path / "again.onnx", plan=tmp_path / "plan.json")
    assert again.path.read_bytes() == result.path.read_bytes()


def test_an_open_batch_axis_is_tried_stacked(tmp_path, rng):
    text = f"g (float[N,256] x) => (float[N,256] y) {{ {BODY}  y = LpNormalization(e) }}"
    model = parse(text, w1=matrix(rng, 256, 1024), w2=matrix(rng, 1024, 256))
    feeds = [{"x": normal(rng, 1, 256) * np.float32(10 ** rng.uniform(-1.2, 1.2))} for _ in range(48)]
    one_at_a_time = {"compare_options": calib.CompareOptions(layers="off", batches=False)}

    alone = quantized(tmp_path, model, feeds, run_options=one_at_a_time, name="alone.onnx")
    served = quantized(tmp_path, model, feeds)

    assert (set(alone.forms.values()), alone.report.passed) == ({"dynamic"}, True)
    assert failed(calib.compare_files(alone.source, alone.path, feeds, **QUICK)) == ["batches"]
    assert served.report.passed
    assert served.sqnr([{"x": np.concatenate([feed["x"] for feed in feeds])}]) > 20


def test_an_open_axis_along_which_the_model_mixes_is_not_a_batch(rng):
    model = parse(
        "g (float[T,8] x) => (float[T,8] y) { h = MatMul(x, w)  y = Softmax<axis=0>(h) }", w=matrix(rng, 8, 8)
    )
    assert calib.compare_files(model, model, noise(rng, 3, 8), **QUICK).comparison.batches is None


def test_weights_that_calib_cannot_reach_are_counted_and_named(tmp_path, rng):
    text = """g (float[N,32] x) => (float[N,32,8] y) { h = Einsum<equation="ab,bc->abc">(x, w1)  y = MatMul(h, w2) }"""
    model, feeds = parse(text, w1=matrix(rng, 32, 64), w2=matrix(rng, 64, 8)), noise(rng, 4, 32)

    result = quantized(tmp_path, model, feeds)

    comparison, (check,) = result.report.comparison, result.report.failures
    assert (comparison.weights.total, comparison.integer_layers) == (2560, (1, 2))
    assert comparison.weights.quantized_share == pytest.approx(0.2)
    assert check.detail.startswith("80% stay in float, inside Einsum (h_node)")
    assert failed(calib.compare_files(result.source, result.path, feeds, **QUICK)) == ["weights"]
    assert quantized(tmp_path, model, feeds, thresholds=calib.Thresholds(max_size=10**4)).report.passed


@pytest.mark.parametrize(("flags", "missed"), [([True], ["else"]), ([False], ["then"]), ([True, False], [])])
def test_a_branch_that_no_sample_reached_is_named(rng, flags, missed):
    text = """g (float[1,8] x, bool flag) => (float[1,8] y) <int64 trips = {2}> {
        y = Loop(trips, "", x) <body = step (int64 i, bool go, float[1,8] v) => (bool on, float[1,8] next) {
            on = Identity(go)
            next = If(flag) <then_branch = a () => (float[1,8] p) { p = MatMul(v, w1) },
                             else_branch = b () => (float[1,8] q) { q = MatMul(v, w2) }>
        }>
    }"""
    model = parse(text, w1=matrix(rng, 8, 8), w2=matrix(rng, 8, 8))
    feeds = [{"x": normal(rng, 1, 8), "flag": np.array(flag)} for flag in flags * 3]

    warnings = calib.compare_files(model, model, feeds, **QUICK).warnings

    assert [text.partition(",")[0] for text in warnings] == [
        f"No sample reached the {m} branch of next_node" for m in missed
    ]


def test_outputs_are_ignored_and_given_tasks_by_pattern(rng):
    text = """g (float[1,8] x) => (float[1,8] y, float[1,8] "cache[0]", float[1,8] "cache[1]") {
        y = Identity(x)  "cache[0]" = OP(x)  "cache[1]" = OP(x) }"""
    models, feeds = [parse(text.replace("OP", op)) for op in ("Relu", "Neg")], noise(rng, 1, 8)
    ignored = calib.Thresholds(outputs={"cache[*": calib.OutputThresholds(ignore=True)})

    report = calib.compare_files(
        *models, feeds, thresholds=ignored, options=calib.CompareOptions(tasks={"*": "classes"})
    )

    assert (report.passed, [(task.task, task.outputs) for task in report.comparison.tasks]) == (
        True,
        [("classes", ("y",))],
    )
    assert not calib.compare_files(*models, feeds).passed
    with pytest.raises(calib.InputError, match="no output of this name"):
        calib.compare_files(*models, feeds, thresholds=calib.Thresholds(outputs={"z*": ignored.outputs["cache[*"]}))


def test_config_json_tells_a_task(tmp_path, rng):
    onnx.save(parse("g (float[1,1] x) => (float[1,1] y) { y = Identity(x) }"), path := tmp_path / "model.onnx")

    def task():
        return calib.compare_files(path, path, noise(rng, 1, 1), **QUICK).comparison.tasks[0].task

    assert task() == "regression"
    (tmp_path / "config.json").write_text('{"architectures": ["BertForSequenceClassification"]}')
    assert task() == "ranking"


def test_a_model_in_memory_and_a_function_as_metric(tmp_path, rng, caplog):
    def size(predictions):
        return sum(np.abs(prediction.outputs["y"]).sum() for prediction in predictions)

    model, feeds = mlp(rng), noise(rng, 1, 4, 32, count=64)
    before, options = model.SerializeToString(), calib.CompareOptions(metric=size, layers="off", tasks={"y": "tensor"})

    with caplog.at_level(logging.INFO, "calib"):
        report = calib.run(model, feeds, tmp_path / "out.onnx", compare_options=options, reports=[tmp_path / "r.json"])

    assert (report.passed, report.comparison.metric.name, model.SerializeToString()) == (True, "size", before)
    assert '"metric": "size"' in (tmp_path / "r.json").read_text()
    assert "Candidate 1 (2 static" in caplog.text
    with pytest.raises(calib.InputError, match="Give the path to write to"):
        calib.run(model, feeds)
