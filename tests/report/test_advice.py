"""Advice is tested by following it: the command that a failed run prints is run as it stands."""

import json
import re
import shlex
from collections import Counter
from dataclasses import replace
from pathlib import Path

import onnx
import pytest
from click.testing import CliRunner

import calib
from calib.objective.check import Claim, Limit, bounded
from calib.objective.intervals import KEPT, estimate
from calib.record import CandidateRecord
from calib.report import forecast
from calib.report.advice import with_advice
from calib.report.invocation import Invocation, free_output
from calib.report.trades import best_trades
from calib_cli.group import cli
from compare import pairs
from graphs import matrix, noise, parse, residual_cnn, save, save_feeds
from report.examples import example_report

RUN = "calib run model.onnx --data data --report 'the report.json' --threads 1"


@pytest.fixture
def here(tmp_path, rng, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(residual_cnn(rng), tmp_path)
    save_feeds(noise(rng, 1, 3, 8, 8, count=160), tmp_path / "data")
    return tmp_path


def pasted(command):
    result = CliRunner().invoke(cli, shlex.split(command)[1:])
    assert result.exit_code in (0, 1), result.output
    return json.loads(Path("the report.json").read_text(encoding="utf-8"))


def followed(command, step=0):
    """The advice of a run that fails, and the report of the run that it advises."""
    failed = pasted(command)
    assert not failed["passed"]
    advice = [one for one in failed["next_steps"] if not one["text"].startswith("Gate it on about")][step]
    return advice, pasted(advice["command_line"])


def sqnr(report):
    return report["comparison"]["outputs"][0]["sqnr_db"]


def test_a_plan_that_the_search_ran_passes_with_the_figures_promised(here):
    limit = round(sqnr(pasted(f"{RUN} --aim 5")) + 3)

    advice, after = followed(f"{RUN} --aim 5 --min-sqnr {limit}")

    promised = re.search(r"near ([\d.]+) dB, about ([\d.]+) kB", advice["text"])
    assert after["passed"]
    assert "--aim" not in advice["command_line"]
    assert after["settings"]["plan"] == advice["flags"][1]
    assert sqnr(after) > float(promised[1]) - 2
    assert after["comparison"]["quantized_model"]["bytes"] < 1100 * float(promised[2])


@pytest.mark.parametrize(
    "limit",
    [
        "--min-sqnr 90",
        "--min-sqnr y=90",
        "--min-sqnr 90 --effort max",
        "--min-sqnr 90 --target tensorrt",
        "--min-cosine 0.99999999",
        "--max-kl 1e-12",
        "--max-size 1kB",
        "--max-memory 1kB",
        "--max-size 1kB --min-sqnr 90",
    ],
)
def test_a_limit_out_of_reach_is_said_to_be_and_the_one_offered_is_met(here, limit):
    failed = pasted(f"{RUN} --task classes {limit}")
    after = pasted(failed["next_steps"][0]["command_line"])

    assert (failed["passed"], after["passed"], after["next_steps"]) == (False, True, [])
    assert "No plan that the search ran meets" in failed["next_steps"][0]["text"]
    assert re.search("loosen the limit on .* from .* to .* The model stays", failed["next_steps"][0]["text"])
    assert after["comparison"]["quantized_model"]["sha256"] == failed["comparison"]["quantized_model"]["sha256"]
    advised = {word for step in failed["next_steps"] for word in step["flags"]}
    assert not advised & {"max", "dynamic", "per-sample"}


def test_a_speed_out_of_reach_is_answered_with_one_under_that_measured(here):
    failed = pasted(f"{RUN} --min-speedup 500")

    *_, flag, speed = failed["next_steps"][0]["flags"]
    assert flag == "--min-speedup"
    assert 0.7 < float(speed) / failed["comparison"]["speedup"] < 0.9


def test_a_faster_plan_that_the_search_ran_is_offered_before_a_lower_limit():
    report = example_report(broken=False)
    slow = CandidateRecord(30, 1.0, 1000, {"weights": 4}, "mse", chosen=True)
    record = replace(
        report.quantization, candidates=(CandidateRecord(22, 0.5, 1000, {"static": 4}, "mse", plan="fast.json"), slow)
    )
    comparison, checks = replace(report.comparison, speedup=1.0), (bounded("speed-up", None, 1.0, 1.9, "x"),)

    step = with_advice(replace(report, quantization=record, comparison=comparison, checks=checks)).next_steps[0]

    assert step.flags == ("--plan", "fast.json")
    assert "2.0x" in step.text
    assert "8.0 dB lower" in step.text


def with_plans(checks, *plans, **changes):
    """Each plan is a fidelity, a share of float's time and a size. The first was written, and timed as predicted."""
    report = example_report(broken=False)
    candidates = [CandidateRecord(*plans[0], {"static": 4}, "mse", chosen=True)]
    candidates += (CandidateRecord(*plan, {"static": 4}, "mse", plan=f"{plan[0]}.json") for plan in plans[1:])
    record = replace(report.quantization, candidates=tuple(candidates))
    comparison = replace(report.comparison, speedup=1 / plans[0][1])
    return with_advice(replace(report, quantization=record, comparison=comparison, checks=checks, **changes))


def test_no_trade_is_offered_twice_or_beside_one_that_beats_it():
    plans = (20, 0.5, 1000), (30, 0.7, 1000), (30.1, 0.7, 1001), (25, 0.8, 1000), (28, 0.9, 900), (40, 1.0, 1000)
    report = with_plans((bounded("sqnr", "y", 20, 24, " dB"),), *plans)

    assert [trade.candidate.fidelity_db for trade in best_trades(report)] == [20, 30.1, 40]
    assert [step.flags for step in report.next_steps] == [("--plan", "30.1.json")]


def test_a_faster_plan_is_not_offered_if_it_would_fail_on_accuracy():
    checks = bounded("speed-up", None, 1.0, 1.9, "x"), bounded("sqnr", "y", 30, 25, " dB")
    report = with_plans(checks, (30, 1.0, 1000), (22, 0.5, 1000), thresholds=calib.Thresholds(min_speedup=1.9))

    assert [step.flags for step in report.next_steps] == [("--min-speedup", "0.85"), ("--optimize", "speed")]
    assert "loosen the limit on speed-up from 1.9x to 0.85x" in report.next_steps[0].text


def test_an_offer_that_is_slower_than_float_says_so():
    report = with_plans((bounded("sqnr", "y", 20, 24, " dB"),), (20, 0.5, 1000), (30, 2.0, 1000))
    assert report.next_steps[0].text.endswith("and 2.0x slower than float.")


@pytest.mark.parametrize(("kind", "offers"), [("same top token", []), ("agreement", [("--plan", "60.json")])])
def test_no_plan_is_offered_where_even_an_exact_one_would_be_undecided(kind, offers):
    check = Claim(Limit(kind, "", 99), "y", estimate("", KEPT, [0] * 40, 1, unseen=1, most=1)).check()
    report = with_plans((check,), (20, 0.5, 1000), (60, 1.0, 1000), thresholds=calib.Thresholds(min_agreement=99))
    assert [step.flags for step in report.next_steps] == [("--eval", "DIR"), *offers]


def test_the_output_that_advice_names_is_of_the_model_s_kind_and_is_not_there_yet(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for taken in ("net", "net-calib", "v1.onnx", "model.calib.onnx"):
        (tmp_path / taken).mkdir()

    names = list(map(free_output, ["net/", "v1.onnx", "model.onnx", "hf://owner/tiny@main", "."]))

    assert names == ["net-calib2", "v1.onnx-calib", "model.calib2.onnx", "tiny-calib", f"{tmp_path}-calib"]


@pytest.mark.parametrize("first", ["--effort fast", "--plan plan.json"])
def test_without_a_search_the_advice_is_to_search(here, first):
    limit = round(sqnr(pasted(f"{RUN} --effort fast --save-plan plan.json")) + 3)

    assert followed(f"{RUN} {first} --min-sqnr {limit} --eval data")[1]["passed"]


def test_another_tool_s_model_is_replaced_by_calib_s_and_left_as_it_is(tmp_path, rng, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, feeds = pairs.cnn(rng, 24)
    onnx.save(model, "model.onnx")
    onnx.save(pairs.qdq(model, feeds, pairs.CNN_TENSORS, {"flat": 0.1}), "model.int8.onnx")
    save_feeds(feeds, tmp_path / "data")
    theirs = (tmp_path / "model.int8.onnx").read_bytes()

    failed = pasted("calib compare model.onnx model.int8.onnx --data data --report 'the report.json'")

    search, exclude, calibrate = failed["next_steps"]
    assert search["command_line"] is exclude["command_line"] is None  # their samples must not be calibrated on
    assert exclude["flags"] == ["--exclude", "y_node"]
    assert "fall outside its range" in calibrate["text"]
    printed = CliRunner().invoke(cli, shlex.split(failed["command_line"])[1:]).stdout.replace("\\\n", "")
    command = re.search("calib run .*", printed)[0]
    save_feeds(pairs.cnn(rng, 24)[1], tmp_path / "DIR")
    after = pasted(command.replace("DIR", "./DIR"))
    assert (after["passed"], after["measured_on"], after["settings"]["eval"]) == (True, "evaluation", "data")
    assert (tmp_path / "model.int8.onnx").read_bytes() == theirs


def test_an_option_that_binds_the_search_is_named_and_dropping_it_passes(tmp_path, rng, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(parse("g (float[N,64] x) => (float[N,64] y) { y = MatMul(x, w) }", w=matrix(rng, 64, 64)), tmp_path)
    save_feeds(noise(rng, 4, 64, count=160), tmp_path / "data")

    advice, after = followed(f"{RUN} --weights int4 --block-size 64 --min-sqnr 30")

    assert after["passed"]
    assert "int4" not in advice["command_line"]


def test_excluding_the_harmful_layer_turns_a_failed_gate_into_a_pass(tmp_path, rng):
    text = """g (float[16,32] x) => (float[16,32] y) {
        a = MatMul(x, w1)  t = Tanh(a)  b = MatMul(t, w2)  s = Sigmoid(b)  y = MatMul(s, w3)
    }"""
    stored = pairs.weights(rng, w1=(32, 32), w2=(32, 32), w3=(32, 32))
    # One huge weight that meets only zeros leaves no steps for the others.
    stored["w1"][:, 0], stored["w2"][0, 0] = 0, 200
    onnx.save(pairs.parse(text, **stored), tmp_path / "model.onnx")
    feeds = pairs.noise(rng, 40, 16, 32)

    def run(*exclude):
        options = calib.Options(exclude=exclude, effort="fast", per_tensor=True, activations="dynamic")
        limits = calib.Thresholds(min_sqnr=30)
        return calib.run(tmp_path / "model.onnx", feeds, tmp_path / "out.onnx", options=options, thresholds=limits)

    before = run()
    flag, layer = before.next_steps[2].flags

    assert (before.passed, flag, layer, run(layer).passed) == (False, "--exclude", "b_node", True)
    assert before.command_for(before.next_steps[1]) is None  # nothing was typed


def offers(folder):
    return sorted(path.name for path in folder.glob("model.int8.onnx.offer-*"))


def test_a_saved_plan_is_the_one_that_the_search_ran_with_its_fitted_rounding(here, monkeypatch):
    monkeypatch.setattr("calib.plan.file._INLINE_BYTES", 0)
    limit = round(sqnr(pasted(f"{RUN} --aim 5")) + 3)
    wanted = next(
        one for one in pasted(f"{RUN} --aim 5 --min-sqnr {limit}")["quantization"]["candidates"] if one["plan"]
    )
    assert f"{wanted['plan']}.rounding" in offers(here)

    followed = pasted(f"{RUN} --plan {wanted['plan']}")
    searched = pasted(RUN)

    assert Counter(layer["form"] for layer in followed["quantization"]["layers"]) == wanted["forms"]
    assert sqnr(followed) >= limit
    assert (searched["passed"], offers(here)) == (True, [])


def test_offers_stay_while_they_are_tried_and_an_edited_one_is_the_user_s(here):
    failing = f"{RUN} --min-sqnr 90"
    plan = here / pasted(failing)["next_steps"][0]["flags"][1]
    pasted(f"{RUN} --plan {plan}")
    assert offers(here) == [plan.name]

    plan.write_text(edited := plan.read_text() + "\n")
    again = pasted(failing)["next_steps"][0]
    pasted(RUN)

    assert again["flags"][0] == "--min-sqnr"
    assert (offers(here), plan.read_text()) == ([plan.name], edited)


def test_a_run_that_breaks_off_leaves_the_earlier_offers_and_adds_none(here, monkeypatch):
    pasted(f"{RUN} --min-sqnr 90")
    before = offers(here)
    monkeypatch.delattr("calib.output.file.FileDestination.close")

    assert CliRunner().invoke(cli, shlex.split(f"{RUN} --min-sqnr 90 --per-tensor")[1:]).exit_code not in (0, None)
    assert offers(here) == before != []


def test_a_size_that_narrows_the_weights_too_far_is_answered_with_one_that_passes(tmp_path, rng, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(parse("g (float[N,256] x) => (float[N,256] y) { y = MatMul(x, w) }", w=matrix(rng, 256, 256)), tmp_path)
    save_feeds(noise(rng, 4, 256, count=60), tmp_path / "data")

    advice, after = followed(f"{RUN} --max-size 40kB --min-sqnr 27")

    assert advice["flags"][0] == "--max-size"
    assert after["passed"] and after["comparison"]["quantized_model"]["bytes"] < 256**2


def test_a_layer_in_an_if_is_never_answered_by_excluding_the_if():
    report = example_report()
    harmful = report.comparison.ranked_layers[0]
    inside = [replace(harmful, name=f"inner{i}", rank=None, measured_with="branch") for i in range(20)]
    layers = (*inside, replace(harmful, name="branch", op_type="If", form="float"))

    steps = with_advice(replace(report, comparison=replace(report.comparison, layers=layers))).next_steps

    assert not any("--exclude" in step.flags for step in steps)


@pytest.mark.parametrize(
    ("kind", "measured", "limit", "needed", "expected"),
    [
        ("sqnr", 27, 30, 3, "30.0 dB"),
        ("baseline sqnr", 27, 30, 3, "30.0 dB"),
        ("kl", 0.1, 0.01, 10, "0.01"),
        ("cosine", 0.99, 0.999, 10, "0.999"),
        ("agreement", 90, 99, 20, "99%"),
        ("top-1 drop", 4, 0.4, 20, "0.4 points"),
    ],
)
def test_a_figure_follows_the_error_s_energy_or_its_amplitude(kind, measured, limit, needed, expected):
    check = bounded(kind, None, measured, limit, "")

    assert forecast.shortfall_db(check, 1000) == pytest.approx(needed)
    assert forecast.expected_figure(check, needed) == expected


def test_a_program_stays_at_the_end_of_a_changed_command():
    typed = Invocation("compare", ("net", "theirs"), (("--data", "test"),), ("python", "my app.py", "{files}"))
    line = typed.changed(("--exclude", "x")).line
    assert line == "calib run net --data DIR --eval test -o net-calib --exclude x -- python 'my app.py' '{files}'"


def test_a_change_replaces_only_what_it_overrules():
    flags = ("--min-sqnr", "a=30"), ("--min-sqnr", "20"), ("--exclude", "x"), ("--per-tensor",)
    typed = Invocation("run", ("my model.onnx",), flags)

    changed = typed.changed(("--min-sqnr", "a=25", "--exclude", "y"), without=("--per-tensor",))

    assert changed.line == "calib run 'my model.onnx' --min-sqnr 20 --exclude x --min-sqnr a=25 --exclude y"
