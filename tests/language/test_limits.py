"""What limits, targets and caches make of a tiny decoder."""

import json
import re
from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

import calib
from calib import InputError, Options, Thresholds
from calib.collect import hessians
from calib.compare import sequences
from calib.compare.serving import Latency
from calib.data.dataset import Dataset, Sample
from calib.families.table import open_family
from calib.graph.files import load_model
from calib.graph.held import held_bytes
from calib.job import Job
from calib.profile.shipped import SHIPPED_PROFILES
from calib.runtime.session import Session
from calib.search import measurements
from calib.strategies.float_model import FloatModel
from calib.strategies.recorded import as_decoder
from calib.strategies.samples import Samples
from decoders import WORDS, decoder, logits, write_folder, write_text
from graphs import kernels

TOKENS = np.random.default_rng(0).integers(len(WORDS), size=(4, 16))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("decoder")
    write_folder(root / "model", model=decoder(loud_layer="0/down"))
    calib.collect_statistics(root / "model", write_text(root / "text.txt"), root / "model.stats")
    return root


def quantized(root, folder, max_size=None, max_memory=None, **options):
    limits = {"max_size": max_size, "max_memory": max_memory, "save_plan": f"{folder}.json"}
    return calib.quantize(root / "model", root / "model.stats", folder, options=Options(**options), **limits)


def run(root, folder, limits=None, **options):
    settings = {"options": Options(cache=root / "cache", **options), "thresholds": limits or Thresholds()}
    return calib.run(root / "model", root / "text.txt", folder, save_plan=f"{folder}.json", **settings)


def error(root, result):
    expected = logits(root / "model/model.onnx", TOKENS)
    return np.linalg.norm(logits(result / "model.onnx", TOKENS) - expected) / np.linalg.norm(expected)


def bits(result):
    return {name: int(layer.weights[3]) for name, layer in result.layers.items()}


def assert_the_plan_builds_it_again(root, folder):
    again = calib.quantize(root / "model", output=f"{folder}-again", plan=f"{folder}.json")
    assert (again.path / "model.onnx").read_bytes() == (folder / "model.onnx").read_bytes()


def test_bytes_go_to_the_layers_that_matter_and_the_weights_fold(root, tmp_path):
    """Standard ops rule out blocks, whose fewer nodes would win in so small a model."""
    whole = quantized(root, tmp_path / "whole", standard_ops=True)

    small, tiny = (quantized(root, tmp_path / f"{x}", whole.bytes - x, standard_ops=True) for x in (6000, 14_000))

    assert whole.bytes - 12_000 < small.bytes <= whole.bytes - 6000
    assert error(root, whole.path) < error(root, small.path) < error(root, tiny.path) < 0.2
    assert bits(tiny)["0/down"] > bits(tiny)["1/down"] and len(set(bits(tiny).values())) > 2
    ran = Counter(kernels(onnx.load(tiny.path / "model.onnx")))
    assert ran["MatMulInteger"] == len(tiny.layers) and not ran["GatherElements"]
    assert_the_plan_builds_it_again(root, tiny.path)


def test_a_limit_on_memory_takes_blocks_which_are_not_expanded(root, tmp_path):
    whole = held_bytes(load_model(quantized(root, tmp_path / "whole").path / "model.onnx"))

    result = quantized(root, tmp_path / "out", max_memory=int(0.8 * whole))

    assert 0.55 * whole < held_bytes(load_model(result.path / "model.onnx")) <= 0.8 * whole
    with pytest.raises(InputError, match=r"--max-memory.*at least"):
        quantized(root, tmp_path / "none", max_memory=whole // 4)


def test_a_profile_decides_between_blocks_and_expansion(root, tmp_path):
    size, profile = quantized(root, tmp_path / "whole").bytes - 20_000, tmp_path / "profile.json"
    shares = []
    for kernel in ("blocked_linear", "integer_linear"):
        document = json.loads(SHIPPED_PROFILES["x86-avx2"].read_text())
        document["threads"]["1"][kernel] = {"per_product": 100.0}
        profile.write_text(json.dumps(document))
        layers = quantized(root, tmp_path / kernel, size, profile=profile).layers.values()
        shares.append(np.mean([layer.block_size is not None for layer in layers]))

    assert shares[0] < 0.2 and shares[1] > 0.5


def with_fast_blocks(folder):
    document, profile = json.loads(SHIPPED_PROFILES["x86-avx2"].read_text()), folder / "profile.json"
    for kernel, rate in {"float_linear": 4000, "integer_linear": 2000, "blocked_linear": 1000}.items():
        document["threads"]["1"][kernel] = {"per_weight": rate}
    profile.write_text(json.dumps(document))
    return profile


def test_a_speed_takes_blocks_only_if_they_can_reach_it(root, tmp_path):
    profile = with_fast_blocks(tmp_path)

    reports = [run(root, tmp_path / f"{x}", Thresholds(min_speedup=x), profile=profile) for x in (1.5, 3, 5)]

    blocked = [sum("blocks" in layer.reason for layer in report.quantization.layers) for report in reports]
    assert blocked[0] == blocked[2] == 0 < blocked[1]


def test_a_limit_on_divergence_is_met_by_dearer_formats(root, tmp_path):
    usual = run(root, tmp_path / "usual")
    divergence = next(check.measured for check in usual.checks if check.kind == "kl")

    loose, strict = (run(root, tmp_path / f"{x}", Thresholds(max_kl=x * divergence)) for x in (10, 0.6))

    assert (tmp_path / "10/model.onnx").read_bytes() == (tmp_path / "usual/model.onnx").read_bytes() and loose.passed
    assert next(check.measured for check in strict.checks if check.kind == "kl") < 0.6 * divergence
    assert strict.comparison.shrink > 1.8


def test_an_aim_trades_accuracy_for_size(root, tmp_path):
    results = [quantized(root, tmp_path / f"{aim}", aim=aim, optimize="size") for aim in (15, 25, 45)]

    sizes, errors = [one.bytes for one in results], [error(root, one.path) for one in results]
    assert sizes[0] < sizes[1] < sizes[2] and errors[0] > errors[1] > errors[2]


@pytest.mark.parametrize("weights", ["int8", "int5"])
@pytest.mark.parametrize(
    ("options", "is_limited"),
    [
        ({}, True),
        ({"profile": "x86-amx", "portable": True}, True),
        ({"profile": "x86-amx"}, False),
        ({"target": "arm"}, False),
        ({"target": "web"}, False),
    ],
    ids=str,
)
def test_pairs_are_limited_only_where_they_could_saturate(options, is_limited, weights, root, tmp_path):
    result = quantized(root, tmp_path / "out", weights=weights, **options)

    head = np.load(tmp_path / "out.json.rounding")[f"codes_{len(result.layers) - 1}"].astype(int)
    assert (np.abs(head[:, 0::2] + head[:, 1::2]).max() <= 128) == is_limited
    # calib's own sessions compute it as its target does, on any CPU.
    session, tokens = Session(result.path / "model.onnx"), TOKENS[:1]
    feed = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "position_ids": np.arange(16)[None]}
    feed |= {one.name: np.zeros((1, 2, 0, 16), np.float32) for one in session.native.get_inputs()[3:]}
    expected = logits(root / "model/model.onnx", tokens)
    assert np.linalg.norm(session.run(feed)["logits"] - expected) < 0.1 * np.linalg.norm(expected)


def test_a_plan_that_is_edited_to_be_for_any_x86_is_made_safe_for_it(root, tmp_path):
    quantized(root, tmp_path / "arm", target="arm")
    plan = tmp_path / "arm.json"
    plan.write_text(plan.read_text().replace('"arm"', '"cpu"'))

    calib.quantize(root / "model", output=tmp_path / "cpu", plan=plan, save_plan=tmp_path / "cpu.json")

    codes = np.load(tmp_path / "cpu.json.rounding")["codes_0"].astype(int)
    assert np.abs(codes[:, 0::2] + codes[:, 1::2]).max() <= 128


def test_standard_ops_compute_the_same(root, tmp_path):
    usual, standard = (quantized(root, tmp_path / f"{x}", weights="int5", standard_ops=x) for x in (False, True))

    assert not any(node.domain for node in onnx.load(standard.path / "model.onnx").graph.node)
    assert error(root, standard.path) == pytest.approx(error(root, usual.path), rel=0.05)
    assert_the_plan_builds_it_again(root, standard.path)


def test_float16_takes_the_products_whose_numbers_fit(tmp_path):
    def with_loud_product(graph, stream):
        loud = graph.op("MatMul", stream, 1e5 * np.eye(64, dtype=np.float32), name="loud")
        return graph.op("Mul", loud, np.float32(1e-5))

    write_folder(tmp_path / "model", model=decoder(last_layer=with_loud_product))
    write_text(tmp_path / "text.txt")

    report = run(tmp_path, tmp_path / "out", weights="int4", float_type="float16")

    assert [layer.name for layer in report.quantization.layers if "float16" not in layer.reason] == ["loud"]
    assert report.passed and error(tmp_path, tmp_path / "out") < 0.2
    assert_the_plan_builds_it_again(tmp_path, tmp_path / "out")


def test_float16_gives_8_bits_the_blocks_that_its_kernel_takes(root, tmp_path):
    report = run(root, tmp_path / "out", float_type="float16")

    assert all("8 bits in blocks" in one.reason and "float16" in one.reason for one in report.quantization.layers)
    assert report.passed and error(root, tmp_path / "out") < 0.05
    plan = tmp_path / "out.json"
    plan.write_text(plan.read_text().replace('"block_size": 128', '"block_size": null'))
    with pytest.raises(InputError, match=r"0/down\.float_type, it cannot be float16"):
        calib.quantize(root / "model", output=tmp_path / "edited", plan=plan)


@pytest.mark.parametrize("options", [{"weights": "int5"}, {"standard_ops": True}], ids=str)
def test_float16_is_refused_for_whole_rows_which_have_no_such_kernel(options, root, tmp_path):
    with pytest.raises(InputError, match=r"--float-type: only products in blocks have a float16 kernel"):
        run(root, tmp_path / "out", float_type="float16", **options)

    on_cpu = (one for one in get_all_opkernel_def() if one.provider == "CPUExecutionProvider")
    types = [one.type_constraints["T3"] for one in on_cpu if one.op_name == "MatMulIntegerToFloat"]
    assert types and all(one == ["tensor(float)"] for one in types)


@pytest.mark.parametrize(
    ("options", "limits", "given_up"),
    [({"aim": 15, "optimize": "size"}, {}, ()), ({}, {"max_size": 66_000}, ("--max-size",))],
    ids=["too low an aim", "too small a size"],
)
def test_a_failed_gate_offers_a_saved_plan_that_passes(options, limits, given_up, root, tmp_path):
    failed = run(root, tmp_path / "out", Thresholds(max_kl=0.004, **limits), **options)

    written, *others = failed.quantization.candidates
    offered = next(one for one in others if one.plan)
    step = next(step for step in failed.next_steps if step.flags == ("--plan", offered.plan))
    after = calib.run(
        root / "model", root / "text.txt", tmp_path / "out", plan=offered.plan, thresholds=Thresholds(max_kl=0.004)
    )

    assert not failed.passed and after.passed and written.chosen and step.without == ("--aim", *given_up)
    before, now = (next(one.measured for one in report.checks if one.kind == "kl") for report in (failed, after))
    assert 10 * np.log10(before / now) == pytest.approx(offered.fidelity_db - written.fidelity_db, abs=2.5)
    size = float(re.search(r"about ([\d.]+) kB", step.text)[1])
    assert after.comparison.quantized_model.bytes == pytest.approx(1000 * size, rel=0.05)
    assert not list(tmp_path.glob(".*"))


def test_a_looser_limit_is_offered_with_the_plan_of_the_written_model(root, tmp_path):
    failed = run(root, tmp_path / "out", Thresholds(max_kl=0.002), weights="int4")

    flag, plan, *looser = failed.next_steps[0].flags
    again = calib.quantize(root / "model", output=tmp_path / "again", plan=plan)

    assert (flag, looser[0]) == ("--plan", "--max-kl") and "No mix" in failed.quantization.failure
    assert (again.path / "model.onnx").read_bytes() == (tmp_path / "out/model.onnx").read_bytes()
    run(root, tmp_path / "other", weights="int4", exclude="1/o")
    (tmp_path / "other.json.rounding").replace(f"{plan}.rounding")
    with pytest.raises(InputError, match="it was not saved with"):
        calib.quantize(root / "model", output=tmp_path / "mixed", plan=plan)


def test_a_missed_speed_is_tried_again_with_more_blocks(root, tmp_path, monkeypatch):
    monkeypatch.setattr(sequences, "time_workload", lambda *_: Latency(1.0, 1.2, False, (1.0, 1.0)))

    failed = run(root, tmp_path / "out", Thresholds(min_speedup=1.5), profile=with_fast_blocks(tmp_path))

    written, faster = failed.quantization.candidates
    assert faster.time_share <= written.time_share * 1.2 / 1.5 and faster.forms["weights"] > 0


def test_a_decoder_is_fitted_on_recorded_calls_too(root):
    source = FloatModel(root / "model/model.onnx")
    interface = open_family(root / "model", Job()).prepared().graph.interface
    calls = [Sample("", interface.feed(row[None]) | interface.blank_caches()) for row in TOKENS]
    samples = Dataset([""] * len(calls), calls.__getitem__)

    strategy = as_decoder(source, Job(thresholds=Thresholds(max_size=78_000)))
    planned = strategy.search(Samples(samples, samples, "calibration", []))

    (model,) = planned.build().values()
    assert 60_000 < ir.to_proto(model).ByteSize() <= 78_000 and planned.record.calibration_samples == len(calls)
    loud, quiet = ((bits(planned)[name], -(planned.layers[name].block_size or 0)) for name in ("0/down", "1/down"))
    assert loud > quiet


def test_a_cache_spares_all_measuring_and_changes_no_byte(root, tmp_path, monkeypatch):
    limits = Thresholds(max_size=80_000)
    run(root, tmp_path / "first", limits)
    calib.run(root / "model", root / "text.txt", tmp_path / "plain", thresholds=limits)
    monkeypatch.setattr(hessians, "stages_of", None)
    monkeypatch.setattr(measurements, "measure_sensitivities", None)

    run(root, tmp_path / "second", limits)

    assert (tmp_path / "second/model.onnx").read_bytes() == (tmp_path / "plain/model.onnx").read_bytes()


@pytest.mark.parametrize("stage", ["Collecting", "Measuring each layer's sensitivity"])
def test_a_collection_resumes_to_the_same_file(stage, root, tmp_path):
    output, totals = tmp_path / "model.stats", {}

    def interrupt(name, done, total):
        if name == stage and done > 3:
            raise KeyboardInterrupt

    def count(name, done, total):
        totals[name] = total

    with pytest.raises(KeyboardInterrupt):
        calib.collect_statistics(root / "model", root / "text.txt", output, progress=interrupt)
    calib.collect_statistics(root / "model", root / "text.txt", output, resume=True, progress=count)

    assert output.read_bytes() == (root / "model.stats").read_bytes() and list(tmp_path.iterdir()) == [output]
    assert totals[stage] <= {"Collecting": 9 - 4}.get(stage, 13 - 3)


@pytest.mark.parametrize("is_damaged", [False, True], ids=["whole", "a lost Hessian"])
def test_a_resumed_collection_runs_no_finished_stage_again(is_damaged, root, tmp_path, monkeypatch):
    output, ran, read = tmp_path / "model.stats", set(), hessians._read
    monkeypatch.setattr(hessians, "_PLACE_SECONDS", 0)

    def interrupt(name, done, total):
        if done == 5 and name == "Collecting":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        calib.collect_statistics(root / "model", root / "text.txt", output, progress=interrupt)
    for file in tmp_path.glob("*.checkpoint/*") if is_damaged else ():
        if len(np.load(file)) == 1:
            file.write_bytes(b"PK")
    monkeypatch.setattr(hessians, "_read", lambda stage, *rest: ran.update(stage.hooks) or read(stage, *rest))
    calib.collect_statistics(root / "model", root / "text.txt", output, resume=True)

    assert output.read_bytes() == (root / "model.stats").read_bytes() and len(ran) == (9 if is_damaged else 9 - 4)


def test_a_folder_of_the_users_is_not_taken_for_a_checkpoint(root, tmp_path):
    (tmp_path / "model.stats.checkpoint").mkdir()
    (tmp_path / "model.stats.checkpoint/notes.txt").write_text("mine")

    with pytest.raises(InputError, match="calib did not write it"):
        calib.collect_statistics(root / "model", root / "text.txt", tmp_path / "model.stats")

    assert (tmp_path / "model.stats.checkpoint/notes.txt").exists()


def with_long_rope(graph, stream):
    """Every position changes once the whole text passes some length, so a prompt and its steps differ."""
    length = graph.op("Cast", graph.size("attention_mask", 1), to=onnx.TensorProto.FLOAT)
    shift = graph.op("Cast", graph.op("Greater", length, np.float32(24)), to=onnx.TensorProto.FLOAT)
    return graph.op("Add", stream, graph.op("Mul", shift, np.linspace(-2, 2, 64, dtype=np.float32)))


@pytest.mark.parametrize("last_only", [(False, False), (False, True), (True, False)], ids=str)
def test_a_model_whose_steps_differ_from_its_prompt_equals_itself(last_only, root, tmp_path):
    models = [decoder(last_layer=with_long_rope, last_only=one) for one in last_only]
    folders = [write_folder(tmp_path / f"{index}", model=model) for index, model in enumerate(models)]

    report = calib.compare_files(*folders, root / "text.txt", data_options=calib.DataOptions(limit=6))

    divergences = [check.measured for check in report.checks if check.kind.startswith("kl")]
    assert len(divergences) == 2 and max(divergences) < 1e-6


def mixing_texts(graph, stream):
    """Alone, a text is its batch's mean."""
    return graph.op("Add", stream, graph.op("ReduceMean", stream, [0]))


def for_one_text(graph, stream):
    return graph.op("Reshape", stream, [1, -1, 64])


@pytest.mark.parametrize("last_layer", [None, mixing_texts, for_one_text])
def test_continuations_are_those_of_each_text_alone(last_layer, root, tmp_path):
    """The float model writes in batches if it can, and the other goes on from the step where the two part."""
    folders = [write_folder(tmp_path / f"{seed}", model=decoder(last_layer=last_layer, seed=seed)) for seed in (0, 1)]

    report = calib.compare_files(*folders, root / "text.txt", data_options=calib.DataOptions(limit=6))

    for example in report.comparison.tasks[0].examples:
        for folder, text in zip(folders, (example.float_text, example.quantized_text), strict=True):
            prompt, written = ([*map(WORDS.index, words.split())] for words in (example.title, text))
            picks = logits(folder / "model.onnx", np.array([prompt + written]))[0].argmax(1)
            assert written and picks[len(prompt) - 1 : -1].tolist() == written
