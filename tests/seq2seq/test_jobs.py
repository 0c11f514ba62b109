import json
import shlex
import shutil
from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper
from PIL import Image

import calib
import translators
from calib.jobs.inspect_any import overview_of
from calib.plan.file import load_plan
from decoders import WORDS
from translators import END, LONGEST, START

MERGED = "decoder_model_merged.onnx"
INTEGER = calib.Options(activations="dynamic", optimize="coverage", effort="fast")


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    return translators.write_prompts(tmp_path_factory.mktemp("data") / "prompts.txt", 40)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return translators.write_folder(tmp_path_factory.mktemp("float") / "model")


@pytest.fixture
def copy(model, tmp_path):
    return shutil.copytree(model, tmp_path / "copy")


def figures(report):
    return {figure.name: figure for figure in report.comparison.tasks[0].figures}


def failed(report):
    return {check.kind for check in report.failures}


def plain_texts(prompts):
    """With no cache, and nothing of calib's."""
    graphs = translators.encoder(), translators.decoder(cached=False)
    encoder, decoder = (ort.InferenceSession(graph.SerializeToString()) for graph in graphs)
    for line in prompts.read_text().splitlines():
        source = np.array([[START, *map(WORDS.index, line.split())]])
        (hidden,) = encoder.run(None, {"input_ids": source, "attention_mask": np.ones_like(source)})
        feed, tokens = {"encoder_hidden_states": hidden, "encoder_attention_mask": np.ones_like(source)}, [START]
        while tokens[-1] != END and len(tokens) <= LONGEST:
            tokens.append(int(decoder.run(["logits"], feed | {"input_ids": [tokens]})[0][0, -1].argmax()))
        yield " ".join(WORDS[token] for token in tokens[1:] if token != END)


def branches(folder):
    graph = onnx.load(folder / MERGED).graph
    return graph, {attribute.name: attribute.g for attribute in graph.node[0].attribute}


def damage_cached_branch(folder, factor):
    model = onnx.load(folder / MERGED)
    branch = next(attribute.g for attribute in model.graph.node[0].attribute if attribute.name == "then_branch")
    node = next(node for node in branch.node if node.name == "cross/o")
    weights = next(numpy_helper.to_array(one) for one in model.graph.initializer if one.name == node.input[1])
    model.graph.initializer.append(numpy_helper.from_array(weights * np.float32(factor), "damaged"))
    node.input[1] = "damaged"
    onnx.save(model, folder / MERGED)


@pytest.mark.parametrize("layout", ["merged", "separate", "uncached"])
def test_each_layout_is_quantized_under_its_own_names(layout, prompts, tmp_path):
    source, output = translators.write_folder(tmp_path / "model", layout), tmp_path / "out"

    report = calib.run(source, prompts, output, options=INTEGER, reports=[tmp_path / "report.html"])

    assert report.passed and 0 < figures(report)["KL divergence"].value < 0.01
    assert {path.name for path in output.glob("[!.]*")} == {path.name for path in source.iterdir()}
    for path in output.glob("*.onnx"):
        onnx.checker.check_model(path)
        assert path.stat().st_size < 0.5 * (source / path.name).stat().st_size
        before, after = (ort.InferenceSession(folder / path.name) for folder in (source, output))
        for ports in ("get_inputs", "get_outputs"):
            assert [port.name for port in getattr(before, ports)()] == [port.name for port in getattr(after, ports)()]


@pytest.mark.parametrize("activations", ["dynamic", "static"])
def test_both_branches_run_on_integers_and_store_each_weight_once(activations, model, tmp_path):
    prompts = translators.write_prompts(tmp_path / "prompts.txt", 90)
    options = calib.Options(activations=activations, optimize="coverage")
    thresholds, plan = calib.Thresholds(min_agreement=50), tmp_path / "plan.json"

    report = calib.run(model, prompts, tmp_path / "out", options=options, thresholds=thresholds, save_plan=plan)

    assert figures(report)["KL divergence"].value < 0.01
    graph, both = branches(tmp_path / "out")
    integers = {
        name: [tuple(tensor.dims) for tensor in part.initializer if tensor.data_type == 3 and len(tensor.dims) == 2]
        for name, part in {"top": graph, **both}.items()
    }
    # The table and six matrices serve both branches. Only the first step makes the encoder's keys and values.
    assert Counter(integers["top"]) == {(64, 64): 6, (len(WORDS), 64): 1}
    assert (integers["then_branch"], integers["else_branch"]) == ([], [(64, 64)] * 2)
    assert sum(use.nodes for use in report.comparison.kernels if use.multiplies and use.integer) == 2 + 9 + 7
    assert report.comparison.integer_layers[0] == 2 + 9
    assert load_plan(plan).roundings
    calib.quantize(model, None, tmp_path / "again", plan=plan)
    for path in (tmp_path / "out").iterdir():
        assert path.read_bytes() == (tmp_path / "again" / path.name).read_bytes()


@pytest.mark.parametrize("layout", ["merged", "separate", "uncached"])
def test_the_texts_are_those_of_plain_greedy_decoding(layout, model, prompts, tmp_path):
    seen = []

    def metric(predictions):
        seen.append([one.outputs["text"].item() for one in predictions])
        return 1.0

    other = translators.write_folder(tmp_path / "other", layout)
    report = calib.compare_files(model, other, prompts, options=calib.CompareOptions(metric=metric))

    assert seen == [list(plain_texts(prompts))] * 2
    assert len(set(seen[0])) > 10
    assert report.passed and figures(report)["Words changed"].value == 0
    assert any("nothing quantized was measured" in warning for warning in report.warnings)


def test_damage_in_the_cached_branch_alone_fails_and_is_shown(model, copy, prompts):
    damage_cached_branch(copy, -3)

    report = calib.compare_files(model, copy, prompts)

    assert "words changed" in failed(report)
    example = report.comparison.tasks[0].examples[0]
    assert example.float_text != example.quantized_text
    assert example.float_text.split()[0] == example.quantized_text.split()[0]
    assert failed(calib.compare_files(model, copy, prompts, thresholds=calib.Thresholds(min_agreement=90))) == {
        "agreement",
        "kl",
    }


def test_logits_that_are_nan_fail_whatever_the_limits(model, copy, prompts):
    damage_cached_branch(copy, np.nan)

    report = calib.compare_files(model, copy, prompts, thresholds=calib.Thresholds(min_agreement=0))

    assert (report.outcome, report.failures[0].kind) == ("failed", "validity")


def test_image_to_text_and_its_drop_against_transcripts(tmp_path):
    source, pictures = translators.write_folder(tmp_path / "model", pictures=True), tmp_path / "lines"
    pictures.mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (20, 8, 8, 3), np.uint8)):
        Image.fromarray(pixels).save(pictures / f"{index}.png")
    rows = []

    def keep(predictions):
        rows[:] = [f"{one.name}\t{one.outputs['text']}\n" for one in predictions]
        return 1.0

    calib.compare_files(source, source, pictures, options=calib.CompareOptions(metric=keep))
    (tmp_path / "texts.tsv").write_text("".join(["file\ttext\n", *rows]))
    labelled, limit = calib.DataOptions(labels=tmp_path / "texts.tsv"), calib.Thresholds(max_drop=20)

    healthy = calib.run(
        source, pictures, tmp_path / "out", evaluation=pictures, data_options=labelled, thresholds=limit
    )
    damage_cached_branch(shutil.copytree(source, tmp_path / "bad"), -3)
    broken = calib.compare_files(source, tmp_path / "bad", pictures, data_options=labelled, thresholds=limit)

    assert healthy.passed and failed(broken) == {"score drop", "kl", "words changed"}
    found = figures(broken)
    assert found["Word error rate"].float_value == 0
    assert found["Word error rate"].value == pytest.approx(found["Words changed"].value)
    assert found["Points lost"].low < found["Word error rate"].value < found["Points lost"].high


def test_statistics_in_shards_make_a_folder_with_the_names_of_transformers_js(model, prompts, tmp_path):
    shards = [tmp_path / f"{index}.stats" for index in range(2)]
    for index, shard in enumerate(shards):
        calib.collect_statistics(model, prompts, shard, shard=(index, 2))
    calib.merge_statistics(shards, tmp_path / "all.stats")

    calib.quantize(model, tmp_path / "all.stats", tmp_path / "out", options=calib.Options(file_names="transformers.js"))

    assert (tmp_path / "out/onnx/decoder_model_merged_quantized.onnx").is_file()
    assert figures(calib.compare_files(model, tmp_path / "out", prompts))["KL divergence"].value < 0.01


def test_a_size_is_that_of_the_written_graphs(model, prompts, tmp_path):
    report = calib.run(model, prompts, tmp_path / "out", thresholds=calib.Thresholds(max_size=150_000))

    written = sum(path.stat().st_size for path in (tmp_path / "out").glob("*.onnx"))
    assert 130_000 < written == report.comparison.quantized_model.bytes <= 150_000


def test_inspect_prints_the_command_for_the_folder(model, prompts):
    assert overview_of(model, None, calib.DataOptions()).command.endswith(f"{model} --data PROMPTS.txt")
    words = shlex.split(overview_of(model, prompts, calib.DataOptions()).command)

    assert words == ["calib", "run", str(model), "--data", str(prompts)]


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        ("merged", "encoder_model.onnx"),
        ("merged", MERGED),
        ("separate", "decoder_model.onnx"),
        ("separate", "decoder_with_past_model.onnx"),
        ("merged", "tokenizer.json"),
        ("merged", "generation_config.json"),
    ],
)
def test_a_missing_file_is_named(layout, name, model, prompts, tmp_path):
    source = translators.write_folder(tmp_path / "model", layout)
    (source / name).unlink()

    with pytest.raises(calib.InputError) as refusal:
        calib.run(source, prompts, tmp_path / "out")

    assert refusal.value.subject == str(source / name) and not (tmp_path / "out").exists()
    if name.endswith(".onnx"):
        with pytest.raises(calib.InputError, match=name):
            calib.compare_files(model, source, prompts)


def test_a_quantized_folder_with_variants_is_not_guessed_at(model, copy, prompts):
    shutil.copy(copy / MERGED, copy / "decoder_model_merged_quantized.onnx")

    with pytest.raises(calib.InputError, match="variants"):
        calib.compare_files(model, copy, prompts)


def test_a_decoder_that_looks_ahead_is_refused(prompts, tmp_path):
    source = translators.write_folder(tmp_path / "model", looks_ahead=True)

    with pytest.raises(calib.InputError, match="other logits with its cache"):
        calib.run(source, prompts, tmp_path / "out")


@pytest.mark.parametrize("options", [{"float_type": "float16"}, {"weights": "float16"}], ids=str)
def test_both_branches_compute_in_float16_and_the_gate_rounds_as_a_gpu_does(options, model, prompts, tmp_path):
    traced = calib.CompareOptions(layers="quick")
    report = calib.run(model, prompts, tmp_path / "out", options=calib.Options(**options), compare_options=traced)

    for branch in branches(tmp_path / "out")[1].values():
        casts = [node.attribute[0].i for node in branch.node if node.op_type == "Cast"]
        assert onnx.TensorProto.FLOAT16 in casts
    assert report.outcome != "failed" and 0 < figures(report)["KL divergence"].value < 0.01
    assert any("float16 was simulated" in warning for warning in report.warnings)
    assert report.comparison.ranked_layers


@pytest.mark.parametrize(
    ("flag", "given"),
    [
        ("--io", {"options": calib.Options(io="quantized")}),
        ("--target", {"options": calib.Options(target="qnn")}),
        ("--min-sqnr", {"thresholds": calib.Thresholds(min_sqnr=20)}),
        ("--max-drop", {"thresholds": calib.Thresholds(max_drop=1)}),
        ("--argmin", {"compare_options": calib.CompareOptions(argmin=True)}),
    ],
)
def test_what_cannot_be_honoured_is_refused(flag, given, model, prompts, tmp_path):
    with pytest.raises(calib.InputError) as refusal:
        calib.run(model, prompts, tmp_path / "out", **given)

    assert refusal.value.subject == flag


def test_a_language_is_picked_and_banned_tokens_are_never_written(copy, prompts):
    def texts(**settings):
        (copy / "generation_config.json").write_text(json.dumps(usual | settings))
        found = []
        options = calib.CompareOptions(metric=lambda each: found.extend(p.outputs["text"].item() for p in each) or 1)
        calib.compare_files(copy, copy, prompts, options=options)
        return found

    usual = json.loads((copy / "generation_config.json").read_text())
    plain = texts()
    commonest = Counter(" ".join(plain).split()).most_common(1)[0][0]
    assert commonest not in " ".join(texts(suppress_tokens=[WORDS.index(commonest)])).split()
    # With every token on offer as a language, the pick is the first word of the plain text.
    picked = texts(lang_to_id={word: index for index, word in enumerate(WORDS)}, max_new_tokens=LONGEST - 1)
    assert picked == [text.partition(" ")[2] for text in plain]


def test_a_merged_decoder_stores_its_4_bit_weights_once_and_computes_as_separate_ones_do(prompts, tmp_path):
    options, found = calib.Options(weights="int4", effort="fast"), []
    for layout in ("separate", "merged"):
        source = translators.write_folder(tmp_path / layout, layout)
        found.append(figures(calib.run(source, prompts, tmp_path / f"{layout}-int4", options=options))["KL divergence"])

    graph, steps = branches(tmp_path / "merged-int4")
    kernels = [node for node in steps["then_branch"].node if node.op_type == "MatMulNBits"]
    assert kernels and {node.input[1] for node in kernels} <= {tensor.name for tensor in graph.initializer}
    assert found[1].value == pytest.approx(found[0].value, rel=0.05)
