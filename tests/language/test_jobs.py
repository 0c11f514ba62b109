"""The commands on folders of tiny decoders."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from click.testing import CliRunner
from onnx import numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

import calib
from calib import DataOptions, InputError, Options, Rule, Thresholds
from calib.decoding import prepared
from calib.families.table import open_family
from calib.job import Job
from calib.runtime.machine import usable_cores
from calib_cli.group import cli
from decoders import CONTEXT, WORDS, decoder, logits, merged, words, write_folder, write_text


@pytest.fixture
def text(tmp_path):
    return write_text(tmp_path / "text.txt")


@pytest.fixture
def model(tmp_path):
    return write_folder(tmp_path / "model")


def files(root):
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def figure(report, name="KL divergence"):
    return next(found for found in report.comparison.tasks[0].figures if found.name == name)


def reasons(report):
    return {layer.name: layer.reason for layer in report.quantization.layers}


def edit(graph, change):
    loaded = onnx.load(graph)
    change(loaded.graph)
    onnx.save(loaded, graph)


LAYOUTS = {
    "optimum": ("optimum", lambda: None, "model.onnx"),
    "genai": ("genai", lambda: None, "model.onnx"),
    "transformers.js": ("transformers.js", lambda: None, "onnx/model.onnx"),
    "merged": ("merged", lambda: merged(decoder()), "decoder_model_merged.onnx"),
    "no cache": ("optimum", lambda: decoder(cached=False), "model.onnx"),
    "untied": ("optimum", lambda: decoder(tied=False), "model.onnx"),
    "last token only": ("genai", lambda: decoder(fused=True, last_only=True), "model.onnx"),
}


@pytest.mark.parametrize("case", LAYOUTS)
def test_a_folder_comes_out_with_its_own_file_names(case, tmp_path, text, rng):
    layout, build, graph = LAYOUTS[case]
    source = write_folder(tmp_path / "model", layout, build())

    report = calib.run(source, text)

    output = tmp_path / "model-int8"
    assert report.passed and report.measured_on == "held-back"
    assert 0 < figure(report).value < 0.005
    assert report.comparison.quantized_model.path == str(output / graph)
    assert files(output).keys() - {".calib-files.json"} == files(source).keys() - {"onnx/model_q4.onnx"}
    assert report.comparison.shrink > 2.5
    assert {one.kernel for one in report.comparison.layers if one.op_type != "Gather"} == {"MatMulIntegerToFloat"}
    tokens = rng.integers(len(WORDS), size=(3, 9))
    expected, actual = logits(source / graph, tokens), logits(output / graph, tokens)
    assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)


def test_a_cache_that_holds_only_a_window_is_fed_at_that_length(text, tmp_path):
    if not any("sliding_window_cache" in schema.attributes for schema in get_all_operator_schema()):
        pytest.skip("this ONNX Runtime has no such caches")
    source = write_folder(tmp_path / "model", "genai", decoder(fused=True, window=CONTEXT // 4))

    report = calib.run(source, text, thresholds=Thresholds(max_size=74_000, max_kl=0.02))

    assert report.passed and "kl in decoding" in [check.kind for check in report.checks]


def test_padding_still_hides_tokens(model, text, tmp_path, rng):
    calib.run(model, text, tmp_path / "out")
    tokens, mask = rng.integers(len(WORDS), size=(2, 9)), np.ones((2, 9), np.int64)
    mask[0, :4] = 0

    padded, alone = logits(tmp_path / "out/model.onnx", tokens, mask), logits(model / "model.onnx", tokens[:1, 4:])

    assert np.linalg.norm(padded[0, 4:] - alone[0]) < 0.05 * np.linalg.norm(alone)


@pytest.mark.parametrize("layout", ["optimum", "genai"])
@pytest.mark.parametrize("head", [Rule("head"), Rule("head", weights="int4"), Rule("embed", block_size=16)], ids=str)
def test_a_tied_table_is_stored_once(layout, head, tmp_path, text):
    source = write_folder(tmp_path / "model", layout)

    report = calib.run(source, text, tmp_path / "out", options=Options(rules=[head]))

    arrays = map(numpy_helper.to_array, onnx.load(tmp_path / "out/model.onnx").graph.initializer)
    tables = [array for array in arrays if len(WORDS) in array.shape and array.size >= len(WORDS) * 32]
    assert [table.itemsize for table in tables] == [1]
    assert report.passed


def test_the_figures_are_those_of_llama_perplexity(model, text, tmp_path):
    calib.run(model, text, tmp_path / "out", options=Options(weights="int4"))
    other = write_text(tmp_path / "other.txt", 5 * CONTEXT + 7, seed=1)

    report = calib.compare_files(model, tmp_path / "out", other)

    chunks = np.array([1, *map(WORDS.index, other.read_text().split())])[: 5 * CONTEXT].reshape(5, CONTEXT)
    chunks[:, 0] = 1
    scores = (
        logits(root / "model.onnx", chunks)[:, CONTEXT // 2 : -1].astype(float) for root in (model, tmp_path / "out")
    )
    p, q = (each - np.log(np.exp(each).sum(-1, keepdims=True)) for each in scores)
    losses = [-np.take_along_axis(each, chunks[:, CONTEXT // 2 + 1 :, None], -1).mean() for each in (p, q)]
    perplexity = figure(report, "Perplexity")
    assert figure(report).value == pytest.approx((np.exp(p) * (p - q)).sum(-1).mean(), rel=0.01)
    assert figure(report, "Same top token").value == pytest.approx(100 * (p.argmax(-1) == q.argmax(-1)).mean())
    assert [perplexity.float_value, perplexity.value] == pytest.approx(np.exp(losses), rel=1e-3)
    assert report.comparison.outputs == () and len(report.comparison.tasks[0].examples) == 3


def noisy_head(graph):
    head = next(tensor for tensor in graph.initializer if tensor.name == graph.node[-1].input[1])
    weights = numpy_helper.to_array(head)
    noise = 0.1 * np.random.default_rng(0).standard_normal(weights.shape, np.float32)
    head.CopyFrom(numpy_helper.from_array(weights + noise, head.name))


def lost_cache(graph):
    """A prompt is untouched, since its cache is empty."""
    name = "past_key_values.0.value"
    reader = next(node for node in graph.node if name in node.input)
    reader.input[0] = "negated"
    graph.node.insert(0, onnx.helper.make_node("Neg", [name], ["negated"]))


def not_a_number(graph):
    graph.node[-1].output[0] = "sound"
    graph.node.append(onnx.helper.make_node("Sqrt", ["sound"], ["logits"]))


@pytest.mark.parametrize(
    ("damage", "failed"),
    [
        (noisy_head, {"kl", "kl in decoding"}),
        (lost_cache, {"kl in decoding"}),
        (not_a_number, {"validity", "kl"}),
    ],
)
def test_a_damaged_model_fails_and_every_report_says_so(damage, failed, model, text, tmp_path):
    theirs = shutil.copytree(model, tmp_path / "theirs")
    edit(theirs / "model.onnx", damage)
    reports = [tmp_path / f"report.{kind}" for kind in ("json", "html", "md", "xml")]

    flags = [word for path in reports for word in ("--report", str(path))]
    result = CliRunner().invoke(cli, ["compare", str(model), str(theirs), "--data", str(text), *flags])

    assert result.exit_code == 1, result.output
    assert {check["kind"] for check in json.loads(reports[0].read_text())["checks"] if not check["passed"]} >= failed
    assert all("failed" in path.read_text().lower() for path in reports) and "FAILED" in result.output


def test_each_limit_binds(model, text, tmp_path):
    good = calib.run(model, text, tmp_path / "good", evaluation=text, reports=[tmp_path / "good/report.json"])
    calib.run(model, text, tmp_path / "poor", options=Options(weights="int4"))
    limits = Thresholds(
        max_kl=2 * figure(good).value,
        max_perplexity_rise=0.0,
        min_agreement=99.9,
        min_speedup=1000,
        max_size=1000,
        baseline=tmp_path / "good/report.json",
    )

    poor = calib.compare_files(model, tmp_path / "poor", text, thresholds=limits)
    same = calib.compare_files(model, tmp_path / "good", text, thresholds=Thresholds(baseline=limits.baseline))

    assert same.passed
    perplexity, failed = figure(poor, "Perplexity"), {check.kind for check in poor.failures}
    assert failed >= {"kl", "same top token", "speed-up", "size", "baseline KL divergence"}
    assert figure(poor, "Perplexity rise").value == pytest.approx(100 * (perplexity.value / perplexity.float_value - 1))
    assert "perplexity rise" in failed


def test_the_option_that_holds_accuracy_back_is_named(model, text, tmp_path):
    limits = Thresholds(max_kl=0.002)
    narrow = calib.run(model, text, tmp_path / "out", options=Options(weights="int4"), thresholds=limits)

    assert not narrow.passed and any("--weights" in step.without for step in narrow.next_steps)
    assert calib.run(model, text, tmp_path / "out", thresholds=limits).passed


def test_a_plan_builds_the_same_folder_and_can_be_edited(model, text, tmp_path):
    plan = tmp_path / "plan.json"
    calib.run(model, text, tmp_path / "first", options=Options(weights="int4", exclude="1/o"), save_plan=plan)

    calib.quantize(model, output=tmp_path / "again", plan=plan)
    document = json.loads(plan.read_text())
    document["layers"] |= {"0/up": {"weights": "float"}, "1/o": {"weights": "int8"}, "0/q": {"weights": "int8"}}
    plan.write_text(json.dumps(document))
    edited = calib.run(model, text, tmp_path / "edited", plan=plan)

    assert files(tmp_path / "again") == files(tmp_path / "first")
    forms = {layer.name: layer.form for layer in edited.quantization.layers}
    assert edited.passed and [forms[name] for name in ("0/up", "1/o", "0/k")] == ["float", "dynamic", "weights"]
    with pytest.raises(InputError, match="another model"):
        calib.quantize(write_folder(tmp_path / "other", model=decoder(seed=1)), plan=plan)
    (tmp_path / "plan.json.rounding").write_bytes(b"PK")
    with pytest.raises(InputError, match=r"rounding.*damaged"):
        calib.quantize(model, plan=plan)


def test_the_statistics_of_shards_merge_and_fit_a_size(model, text, tmp_path):
    whole, parts = tmp_path / "whole.stats", [tmp_path / f"{index}.stats" for index in range(2)]
    expected = calib.collect_statistics(model, text, whole)
    for index, part in enumerate(parts):
        calib.collect_statistics(model, text, part, shard=(index, 2))

    summary = calib.merge_statistics(parts, tmp_path / "merged.stats")
    result = calib.quantize(model, tmp_path / "merged.stats", tmp_path / "out", max_size=80_000)

    assert summary.samples == expected.samples == 20
    shown, refused = (CliRunner().invoke(cli, ["inspect", str(whole), *flags]) for flags in ([], ["--tensor", "x"]))
    assert "20 samples" in shown.output and "no histograms" in refused.output
    assert np.allclose(list(summary.ranges.values()), list(expected.ranges.values()), rtol=1e-4)
    assert result.bytes == (tmp_path / "out/model.onnx").stat().st_size <= 80_000
    assert len({layer.weights for layer in result.layers.values()}) > 1
    assert calib.compare_files(model, tmp_path / "out", text).passed
    with pytest.raises(InputError, match="would count twice"):
        calib.merge_statistics([whole, parts[0]], tmp_path / "twice.stats")
    with pytest.raises(InputError, match="at least"):
        calib.quantize(model, whole, tmp_path / "tiny", max_size=1000)
    assert not (tmp_path / "tiny").exists()


def test_serving_threads_change_only_the_timing(model, text, tmp_path):
    alone = calib.run(model, text, tmp_path / "alone")
    served = calib.run(model, text, tmp_path / "served", options=Options(serve_threads=2))

    assert served.comparison.timed_threads == min(2, usable_cores())
    assert files(tmp_path / "served") == files(tmp_path / "alone") and figure(served) == figure(alone)


@pytest.mark.parametrize("layout", ["optimum", "merged"])
def test_weights_that_wait_on_disk_give_the_same_folder(layout, text, tmp_path, monkeypatch):
    source = write_folder(tmp_path / "model", layout, merged(decoder()) if layout == "merged" else None)
    settings = {"options": Options(exclude="1/o*"), "thresholds": Thresholds(max_size=90_000)}
    calib.run(source, text, tmp_path / "in memory", **settings)
    monkeypatch.setattr(prepared, "LARGE_BYTES", 0)
    monkeypatch.setattr(prepared, "_SMALL_BYTES", 5000)

    calib.run(source, text, tmp_path / "on disk", **settings)

    assert open_family(source, Job()).prepared().graph.weights_folder is not None
    assert files(tmp_path / "on disk") == files(tmp_path / "in memory")


def test_threads_do_not_change_the_bytes(model, text, tmp_path):
    for threads in (1, 3):
        limits, machine = Thresholds(max_size=80_000), calib.Machine(threads)
        calib.run(model, text, tmp_path / str(threads), thresholds=limits, machine=machine)

    assert files(tmp_path / "1") == files(tmp_path / "3")


@pytest.mark.slow
def test_a_cluster_gives_what_one_machine_does(model, text, tmp_path):
    distributed = pytest.importorskip("distributed")
    settings = {"thresholds": Thresholds(max_size=80_000), "data_options": DataOptions(limit=3)}
    local = calib.run(model, text, tmp_path / "local", **settings)

    places = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": tmp_path}
    with distributed.LocalCluster(n_workers=1, processes=False, protocol="tcp://", **places) as cluster:
        machine = calib.Machine(scheduler=cluster.scheduler_address)
        spread = calib.run(model, text, tmp_path / "spread", machine=machine, **settings)

    assert files(tmp_path / "spread") == files(tmp_path / "local")
    assert figure(spread) == figure(local)


@pytest.mark.parametrize(("weights", "name", "dtype"), [("int8", "model_quantized", "q8"), ("int4", "model_q4", "q4")])
def test_the_file_names_of_transformers_js(weights, name, dtype, model, text, tmp_path):
    calib.run(model, text, tmp_path / "web", options=Options(weights=weights, file_names="transformers.js"))

    written = files(tmp_path / "web")
    assert [file for file in written if "onnx" in file] == [f"onnx/{name}.onnx"]
    assert json.loads(written["config.json"])["transformers.js_config"]["dtype"] == dtype
    assert calib.compare_files(model, tmp_path / "web", text).passed


def test_conversations_calibrate_and_gate(model, tmp_path):
    turns = [[{"role": role, "content": words(6, seed)} for role in ("user", "assistant")] for seed in range(20)]
    (tmp_path / "chats.jsonl").write_text("\n".join(json.dumps({"messages": messages}) for messages in turns))

    report = calib.run(model, tmp_path / "chats.jsonl", tmp_path / "out")

    assert report.passed and report.comparison.samples == 5
    assert report.comparison.tasks[0].examples[0].title.endswith("</s> <assistant>")


def test_inspect_shows_the_caches_as_one_and_the_tokens(model, text):
    result = CliRunner().invoke(cli, ["inspect", str(model), "--data", str(text)])

    assert result.exit_code == 0, result.output
    assert "past_key_values.1" not in result.output and "chunk 1" in result.output


def renamed(old, new):
    def change(graph):
        for value in (*graph.input, *graph.output):
            value.name = value.name.replace(old, new)
        for node in graph.node:
            node.input[:], node.output[:] = (
                [name.replace(old, new) for name in names] for names in (node.input, node.output)
            )

    return lambda model, text: edit(model / "model.onnx", change)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda model, text: (model / "tokenizer.json").unlink(), "tokenizer.json: there is no such file"),
        (lambda model, text: (model / "tokenizer.json").write_text("{}"), "is not a tokenizer"),
        (lambda model, text: (model / "config.json").write_text("{"), "config.json: is not JSON"),
        (lambda model, text: (model / "model.onnx").unlink(), "there is no .onnx file"),
        (lambda model, text: text.write_text(words(CONTEXT + 5)), "too short: it has 38 tokens"),
        (lambda model, text: text.write_text(""), "too short: it has 0 tokens"),
        (renamed("present.1", "memory.1"), "layout that calib does not know: there is no output 'present.1.key'"),
        (renamed("past_key_values", "state"), "'state.0.key' is not tokens, a mask, positions or a cache"),
        (lambda model, text: edit(model / "model.onnx", lost_cache), "decoding steps give other logits"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(spoil, message, model, text, tmp_path):
    spoil(model, text)

    with pytest.raises(InputError, match=message):
        calib.run(model, text, tmp_path / "out")

    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "text.txt"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"options": Options(method="mse")}, "--method: each token gets its range"),
        ({"options": Options(rules=[Rule("head", per_tensor=True)])}, "per_tensor in the rule"),
        ({"options": Options(target="tensorrt")}, "--target"),
        ({"options": Options(exclude="heda")}, "Did you mean 'head'"),
        ({"thresholds": Thresholds(min_sqnr=0)}, "--min-sqnr.*--max-kl"),
        ({"data_options": DataOptions(bgr=True)}, "--bgr"),
        ({"data_options": DataOptions(max_length=CONTEXT + 1)}, "--max-length"),
        ({"output": "model"}, "float model's folder"),
        ({"output": "."}, "could replace an input"),
        ({"output": "out.onnx"}, "written as a folder"),
        ({"reports": ["model/config.json"]}, "would replace an input"),
    ],
)
def test_what_cannot_be_honoured_is_refused(arguments, message, model, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = files(tmp_path)

    with pytest.raises(InputError, match=message):
        calib.run(model, text, **arguments)

    assert files(tmp_path) == before


def test_a_runtime_without_the_kernels_is_named_before_the_work(model, text, monkeypatch):
    monkeypatch.setattr(ort, "__version__", "1.22.1")

    with pytest.raises(InputError, match=r"Install 1\.23"):
        calib.run(model, text, options=Options(block_size=32))
    assert calib.run(model, text, options=Options(weights="int4")).passed


def test_compare_does_not_guess_among_graphs(model, text, tmp_path):
    calib.run(model, text, tmp_path / "out")
    shutil.copy(tmp_path / "out/model.onnx", model / "model_quantized.onnx")

    with pytest.raises(InputError, match=r"several graphs \(model.onnx, model_quantized.onnx\)"):
        calib.compare_files(model, model, text)
    assert figure(calib.compare_files(model, model / "model_quantized.onnx", text)).value > 0


def test_a_table_in_blocks_is_read_with_standard_ops(model, text, tmp_path):
    options = Options(weights="int4", effort="fast", rules=[Rule("Gather", weights="int4")])

    calib.run(model, text, tmp_path / "out", options=options)

    assert {node.op_type for node in onnx.load(tmp_path / "out/model.onnx").graph.node if node.domain} == {
        "MatMulNBits"
    }


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_for_webgpu_every_product_has_blocks(weights, model, text, tmp_path):
    report = calib.run(model, text, tmp_path / "out", options=Options(target="webgpu", weights=weights, effort="fast"))

    assert all("in blocks" in reason for reason in reasons(report).values())
    for target in ("web", "webgpu"):
        verdict = calib.check_target(tmp_path / "out/model.onnx", target)
        assert not verdict.breaches and "transformers.js 4" in verdict.notes[0]


def test_damage_that_only_the_end_of_a_long_text_shows_is_found(model, tmp_path):
    late = WORDS[-1]

    def lose_a_word(graph):
        table = next(tensor for tensor in graph.initializer if tensor.dims[0] == len(WORDS))
        rows = numpy_helper.to_array(table).copy()
        rows[-1] = -9 * rows[-1]
        table.CopyFrom(numpy_helper.from_array(rows, table.name))

    theirs = shutil.copytree(model, tmp_path / "theirs")
    edit(theirs / "model.onnx", lose_a_word)
    early = words(400 * CONTEXT).replace(late, "w9")
    (tmp_path / "early.txt").write_text(early)
    (tmp_path / "whole.txt").write_text(early + f" {late} w9 w10" * 30 * CONTEXT)

    reports = [
        calib.compare_files(model, theirs, tmp_path / name, data_options=DataOptions(limit=16))
        for name in ("early.txt", "whole.txt")
    ]

    assert figure(reports[1]).value > 5 * figure(reports[0]).value
