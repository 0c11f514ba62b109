import json
import shutil
import subprocess
from functools import partial
from pathlib import Path

import jsonschema
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from click.testing import CliRunner
from onnx import helper
from PIL import Image

import calib
from calib.families.program import recording
from calib_cli.group import cli
from decoders import WIDTH, decoder
from graphs import kernels, matrix, normal, parse, save

ONE_THREAD = calib.Machine(threads=1)


def compare(app, theirs, program=None, **arguments):
    program = program or app.labels
    return calib.compare_files(app.models, theirs, app.data, program=program, machine=ONE_THREAD, **arguments)


def outcomes(report):
    return {check.name: check.outcome for check in report.checks}


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("[!.]*") if file.is_file()}


@pytest.fixture(scope="module")
def sound(app, tmp_path_factory):
    return app.noisy(tmp_path_factory.mktemp("sound") / "models", 0.003)


@pytest.fixture(scope="module")
def damaged(app, tmp_path_factory):
    return app.noisy(tmp_path_factory.mktemp("damaged") / "models", 2)


def test_the_written_folder_replaces_the_float_one(app, tmp_path):
    out, before = tmp_path / "out", contents(app.models)
    flags = ["--data", app.data, "-o", out, "--report", tmp_path / "report.json", "--report", tmp_path / "report.html"]

    result = CliRunner().invoke(cli, [*map(str, ["run", app.models, *flags, "--threads", 1, "--", *app.command])])

    assert result.exit_code == 0, result.output
    after, report = contents(out), json.loads((tmp_path / "report.json").read_text())
    assert contents(app.models) == before
    assert {name for name in before if after[name] != before[name]} == {"classes.onnx", "inner/items.onnx"}
    assert after.keys() == before.keys()
    assert len(after["classes.onnx"]) < len(before["classes.onnx"]) / 3
    jsonschema.validate(report, json.loads((Path(calib.__file__).parent / "report/report.schema.json").read_text()))
    assert report["comparison"]["samples"] == 8
    notes = " ".join([*report["warnings"], *report["quantization"]["notes"]])
    assert "Integer kernels" in result.output
    assert "never ran them: unused.onnx" in notes
    assert "Two float runs differ in at," in notes
    assert "Only at start-up: classes.onnx" in notes
    assert "kind1" not in json.dumps(report)
    words = [*app.command[:2], out, *sorted(app.data.iterdir())[:6]]
    lines = subprocess.run(words, capture_output=True, check=True).stdout.splitlines()
    assert [json.loads(line)["label"] for line in lines] == [f"kind{index}" for index in range(6)]


def test_a_slow_start_up_is_computed_once_for_each_graph_file(app, tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "SLOW_SECONDS", 0)
    real, rows, seen = ort.InferenceSession._validate_input, [], []
    monkeypatch.setattr(ort.InferenceSession, "_validate_input", lambda *given: rows.append(1) or real(*given))

    def program(files):
        count = len(rows)
        classes = app.session("classes.onnx").run(None, {"x": np.load(app.models / "classes.npy")})[0]
        seen.append((classes.tobytes(), len(rows) > count))
        yield from (classes @ app.embed(file) for file in files)

    assert calib.run(app.models, app.data, tmp_path / "out", program=program, machine=ONE_THREAD).passed
    # In float: the gate's files, calibration. Quantized: the search's trial, the gate. Then in float again, and timing.
    assert [was_computed for _, was_computed in seen] == [True, False, True, True] + [False] * (len(seen) - 4)
    assert seen[0][0] == seen[1][0] == seen[4][0] != seen[2][0] == seen[3][0]


def test_compare_passes_a_sound_folder_and_fails_a_damaged_one(app, sound, damaged):
    assert compare(app, sound, thresholds=calib.Thresholds(min_speedup=1e-9)).passed
    found = outcomes(compare(app, damaged))
    assert found["agreement of label"] == found["similarity of inner/items.onnx:embedding"] == "failed"


def test_damage_to_a_graph_that_runs_only_at_start_up_fails(app, tmp_path):
    report = compare(app, app.noisy(tmp_path / "theirs", 0.25, "classes.onnx"))

    assert outcomes(report)["agreement of label"] == "passed"
    assert outcomes(report)["similarity of classes.onnx:embedding"] == "failed"


def test_only_the_rerun_shows_an_error_that_builds_up(app, sound):
    def iterated(files):
        session = app.session()
        for file in files:
            state = np.load(file)
            for _ in range(30):
                state = 3 * session.run(None, {"x": state})[0]
            yield state

    report = compare(app, sound, iterated, data_options=calib.DataOptions(limit=8))

    assert report.outcome == "failed"
    assert {check.output for check in report.failures} == {"answer"}


def test_an_answer_that_depends_on_earlier_files_is_not_taken_for_chance(app, sound):
    def tracked(files):
        session, state = app.session(), 0
        for file in files:
            yield (state := 9 * session.run(None, {"x": np.load(file) + state})[0])

    assert "answer" in {check.output for check in compare(app, sound, tracked).failures}


def test_a_graph_that_only_the_first_file_needs_is_not_proven(app, tmp_path):
    def rare(files):
        for file in files:
            if file.name == "-00.npy":
                app.embed(file, app.session("classes.onnx"))
            yield app.embed(file)

    assert compare(app, app.noisy(tmp_path / "theirs", 0.003, "classes.onnx"), rare).outcome == "undecided"


def test_many_calls_for_one_file_are_one_sample(app, sound):
    def busy_once(files):
        session = app.session()
        for file in files:
            for step in range(40 * (file.name == "-03.npy")):
                session.run(None, {"x": np.load(file) + np.float32(step)})
            yield file.stat().st_size

    report = compare(app, sound, busy_once)

    assert report.outcome == "undecided"
    assert "1 different sample can show nothing" in report.failures[0].caveat


def test_a_program_that_batches_its_files_is_replayed_file_by_file(app, sound):
    session = app.session()

    def batched(files):
        return session.run(None, {"x": np.concatenate([np.load(file) for file in files])})[0]

    before = batched(files := sorted(app.data.iterdir()))
    report = compare(app, sound, batched)

    assert report.passed
    assert {output.name: output.samples for output in report.comparison.outputs}["inner/items.onnx:embedding"] == 24
    assert report.comparison.outputs[0].sqnr_db < 100  # the caller's session did run the other graph
    assert np.array_equal(batched(files), before)  # and is its own again


def test_a_program_that_fails_only_when_quantized_fails_the_gate(app, tmp_path):
    theirs = tmp_path / "theirs"
    shutil.copytree(app.models, theirs)
    model = onnx.load(theirs / "inner/items.onnx")
    model.graph.output[0].name = model.graph.node[-1].output[0] = "renamed"
    onnx.save(model, theirs / "inner/items.onnx")
    reports = [word for kind in ("md", "json", "xml", "html") for word in ("--report", tmp_path / f"report.{kind}")]
    flags = ["--data", app.data, *reports, "--", *app.command]

    result = CliRunner().invoke(cli, [*map(str, ["compare", app.models, theirs, *flags])])

    assert result.exit_code == 1
    assert "only with the quantized graphs, it fails" in " ".join(result.output.split())
    assert "Invalid output name" in result.stderr
    assert [file.suffix for file in tmp_path.glob("report.*") if "Invalid output" in file.read_text()] == [".html"]


def test_answers_from_a_cache_prove_nothing(app, damaged):
    known = {}

    def cached(files):
        for file in files:
            known[file] = known[file] if file in known else next(app.labels([file]))
            yield known[file]

    assert "cache" in compare(app, damaged, cached).failures[0].detail


def test_labels_and_a_metric_judge_the_answers(app, sound, damaged, tmp_path):
    rows = [f"{file.name},kind {index % 6}" for index, file in enumerate(sorted(app.data.iterdir()))]
    (tmp_path / "labels.csv").write_text("\n".join(["file,label", *rows]))

    def right(predictions):
        return np.mean([one.outputs["label"] == one.label for one in predictions])

    given = {"data_options": calib.DataOptions(labels=tmp_path / "labels.csv")}
    good, bad = (compare(app, one, options=calib.CompareOptions(metric=right), **given) for one in (sound, damaged))

    assert good.passed
    assert good.comparison.metric.quantized_value == 1
    assert outcomes(bad)["score drop of label"] == outcomes(bad)["metric loss"] == "failed"


def test_a_file_with_no_label_is_refused_or_skipped(app, sound, tmp_path):
    rows = [f"{file.name},kind {index % 6}" for index, file in enumerate(sorted(app.data.iterdir()))]
    (labels := tmp_path / "labels.csv").write_text("\n".join(["file,label", *rows[1:]]))

    with pytest.raises(calib.InputError, match=r"-00\.npy: has no label"):
        compare(app, sound, data_options=calib.DataOptions(labels=labels))
    report = compare(app, sound, data_options=calib.DataOptions(labels=labels, skip_bad=True))

    assert (report.comparison.samples, outcomes(report)["score drop of label"]) == (23, "passed")


@pytest.mark.parametrize("kind", ["picture", "mask", "text"])
def test_each_kind_of_answer_passes_when_sound_and_not_when_damaged(app, sound, damaged, kind):
    def program(files):
        session = app.session()
        for file in files:
            vector = app.embed(file, session)
            plane = np.outer(vector, np.roll(vector, 1)).cumsum(1)
            pixels = {"picture": (128 + 20 * plane).clip(0, 255), "mask": 255 * (plane > 0.5)}.get(kind)
            text = " ".join(f"word{index}" for index in np.flatnonzero(vector > 0))
            yield text if pixels is None else Image.fromarray(pixels.astype(np.uint8))

    assert compare(app, sound, program).passed
    assert any(check.output == "answer" for check in compare(app, damaged, program).failures)


@pytest.mark.parametrize("asked", [{"max_kl": 1}, {"limits": {"box overlap": 1}}])
def test_a_limit_that_nothing_measures_is_no_pass(app, sound, asked):
    assert compare(app, sound, thresholds=calib.Thresholds(**asked)).outcome == "undecided"


def test_a_graph_can_be_excluded_and_data_in_the_folder_is_not_copied(app, tmp_path):
    own = type(app)(shutil.copytree(app.models, tmp_path / "models"), tmp_path / "models/samples", [])
    shutil.copytree(app.data, own.data)
    options = calib.Options(exclude=["inner/items.onnx"], effort="fast")
    few = calib.DataOptions(limit=10)

    report = calib.run(own.models, own.data, program=own.labels, options=options, data_options=few, machine=ONE_THREAD)

    after, before = contents(tmp_path / "models-int8"), contents(app.models)
    assert report.passed
    assert after.keys() == before.keys() - {"names.txt"}  # which the function does not read
    assert [name for name in after if after[name] != before[name]] == ["classes.onnx"]


def test_a_saved_plan_gives_the_same_folder_with_its_external_weights(app, tmp_path):
    own = type(app)(shutil.copytree(app.models, tmp_path / "models"), app.data, [])
    graph = own.models / "inner/items.onnx"
    onnx.save(onnx.load(graph), graph, save_as_external_data=True, location="weights.bin")
    run = partial(calib.run, own.models, app.data, program=own.labels, machine=ONE_THREAD)

    run(tmp_path / "first", save_plan=tmp_path / "plan.json")
    report = run(tmp_path / "second", plan=tmp_path / "plan.json")

    assert report.passed
    assert contents(tmp_path / "first") == contents(tmp_path / "second")
    assert contents(tmp_path / "first").keys() == contents(own.models).keys() - {"names.txt"}
    assert report.comparison.shrink > 3


def test_the_search_asks_more_of_a_graph_whose_errors_the_program_magnifies(app, tmp_path):
    exact = {file: app.embed(file) for file in app.data.iterdir()}

    def magnified(gain, files):
        session = app.session()
        return [exact[file] + gain * (app.embed(file, session) - exact[file]) for file in files]

    run = partial(calib.run, app.models, app.data, machine=ONE_THREAD)
    plain = run(tmp_path / "plain", program=partial(magnified, 1))
    error = 10 ** (-plain.comparison.outputs[0].sqnr_db / 20)
    report = run(tmp_path / "fine", program=partial(magnified, 0.17 / error))

    assert report.passed
    assert "needed a more accurate plan for inner/items.onnx" in report.quantization.notes[0]


def test_a_decoder_that_takes_embeddings_is_quantized_as_a_language_model(app, tmp_path):
    model = decoder(tied=False)
    lookup = next(node for node in model.graph.node if node.name == "embed")
    lookup.CopyFrom(helper.make_node("Identity", ["inputs_embeds"], lookup.output))
    for node in model.graph.node:
        node.input[:] = ["position_ids" if name == "input_ids" else name for name in node.input]
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("inputs_embeds", 1, ["batch", "tokens", WIDTH]))
    path = save(model, tmp_path)

    def generate(files):
        session = ort.InferenceSession(path)
        caches = [one for one in session.get_inputs() if one.name.startswith("past")]
        for file in files:
            past = {one.name: np.zeros((1, one.shape[1], 0, one.shape[3]), np.float32) for one in caches}
            embeds, start, tokens = np.resize(np.load(file), (1, 5, WIDTH)), 0, []
            for _ in range(4):
                places = np.arange(start, start := start + embeds.shape[1])[None]
                feed = {"inputs_embeds": embeds, "attention_mask": np.ones((1, start), int), "position_ids": places}
                logits, *present = session.run(None, feed | past)
                past, embeds = dict(zip(past, present, strict=True)), np.roll(embeds[:, -1:], 1)
                tokens.append(logits[0, -1])
            yield np.array(tokens)

    run = partial(calib.run, path, app.data, program=generate, machine=ONE_THREAD)
    report = run(tmp_path / "out.onnx", save_plan=tmp_path / "plan.json")
    run(tmp_path / "again.onnx", plan=tmp_path / "plan.json")

    assert (tmp_path / "again.onnx").read_bytes() == (tmp_path / "out.onnx").read_bytes()
    assert report.passed
    assert "kl of model.onnx:logits" in outcomes(report)
    assert report.quantization.method == "gptq"
    assert kernels(tmp_path / "out.onnx")["MatMulIntegerToFloat"] == len(report.quantization.layers)


def test_a_graph_can_take_the_rotated_form(app, tmp_path, rng):
    gains = np.where(np.arange(128) < 2, 300, 1).astype(np.float32)
    text = "g (float[N,48] x) => (float[N,48] y) { a = MatMul(x, w1)\n b = Relu(a)\n y = MatMul(b, w2) }"
    save(parse(text, w1=matrix(rng, 48, 128) * gains, w2=matrix(rng, 128, 48) / gains[:, None]), tmp_path, "m.onnx")
    own = type(app)(tmp_path, app.data, [])

    def program(files):
        return [own.embed(file, own.session("m.onnx")) for file in files]

    run = partial(calib.run, tmp_path / "m.onnx", app.data, program=program, machine=ONE_THREAD)
    report = run(tmp_path / "out.onnx", save_plan=tmp_path / "plan.json", options=calib.Options(activations="rotated"))
    run(tmp_path / "again.onnx", plan=tmp_path / "plan.json")

    assert report.passed
    assert [(layer.form, layer.integer) for layer in report.comparison.layers] == [("rotated", True)] * 2
    assert (tmp_path / "again.onnx").read_bytes() == (tmp_path / "out.onnx").read_bytes()


def test_vectors_that_another_graph_takes_are_not_taken_for_logits(app, tmp_path):
    loud = parse(
        "g (float[N,48] x) => (float[N,48] y) { y = MatMul(x, w) }", w=normal(np.random.default_rng(0), 48, 48)
    )
    for name, scale in (("float", 1), ("theirs", 1.01)):
        shutil.copytree(app.models, tmp_path / name)
        loud.graph.initializer[0].raw_data = (scale * np.frombuffer(loud.graph.initializer[0].raw_data, "f4")).tobytes()
        save(loud, tmp_path / name, "loud.onnx")
    own = type(app)(tmp_path / "float", app.data, [])

    def chained(files):
        first, second = own.session("loud.onnx"), own.session()
        for file in files:
            yield second.run(None, {"x": first.run(None, {"x": np.load(file)})[0] / 7})[0]

    tasks = {task.outputs[0]: task for task in compare(own, tmp_path / "theirs", chained).comparison.tasks}

    assert tasks["loud.onnx:y"].reason == "another graph takes vectors of its width"


def test_inspect_tells_how_often_each_graph_runs(app):
    found = calib.inspect_program(app.models, app.data, app.labels)

    assert {graph.name: graph.calls for graph in found.graphs} == {
        "classes.onnx": 1,
        "inner/items.onnx": 4,
        "unused.onnx": 0,
    }
    assert found.fields == {"label": "text"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"options": calib.Options(io="quantized")}, "the program feeds its graphs"),
        ({"data_options": calib.DataOptions(preprocess="imagenet")}, "reads the files itself"),
        ({"options": calib.Options(exclude=["nothing"])}, "no graph that ran has a layer"),
        ({"thresholds": calib.Thresholds(outputs={"lable": calib.OutputThresholds(ignore=True)})}, "'label'"),
        ({"plan": __file__}, "not a plan for a program"),
    ],
)
def test_what_cannot_be_honoured_is_refused(app, tmp_path, arguments, cause):
    with pytest.raises(calib.InputError, match=cause):
        calib.run(app.models, app.data, tmp_path / "out", program=app.labels, **arguments)
    assert list(tmp_path.iterdir()) == []
