import io
import shlex
from dataclasses import replace

import pytest
from rich.cells import cell_len
from rich.console import Console

from calib.objective.check import Claim, Limit
from calib.objective.intervals import KEPT, estimate
from calib.report.invocation import Invocation
from calib.report.report import NextStep
from calib_cli.summary import show_report
from report.examples import CULPRIT, OUTPUT, example_report


def shown(report, **console):
    screen = io.StringIO()
    show_report(Console(file=screen, width=80, **console), report)
    return screen.getvalue()


def crowded():
    report, long = example_report(), "/encoder/层.11/attention/" * 6
    comparison = replace(
        report.comparison,
        outputs=tuple(replace(report.comparison.outputs[0], name=f"{long}{i}") for i in range(30)),
        layers=tuple(replace(layer, name=long, kernel="MatMulIntegerToFloat") for layer in report.comparison.layers),
    )
    return replace(report, comparison=comparison, checks=report.checks * 10, warnings=(long,) * 9)


@pytest.mark.parametrize("make", [example_report, lambda: example_report(broken=False), crowded])
def test_the_summary_fits_one_screen(make):
    lines = shown(make()).splitlines()
    assert len(lines) <= 23
    assert max(map(cell_len, lines)) <= 80


def test_it_answers_the_three_questions_in_order_with_names_as_written():
    text = shown(example_report())
    places = [
        text.index(part) for part in ("FAILED", "Top-1 drop", f"x sqnr of {OUTPUT}", "Size", f"--exclude '{CULPRIT}'")
    ]
    assert places == sorted(places)
    assert "\a" not in text


def test_a_command_can_be_pasted_even_when_it_takes_several_lines():
    flags = tuple(word for i in range(3) for word in ("--exclude", f"[red] {'block/' * 7}{i}"))
    typed = Invocation("run", ("my model.onnx",), (("--bgr",), ("--data", "photos")))
    text = shown(replace(example_report(broken=False), next_steps=(NextStep("Try:", flags),), invocation=typed))
    words = shlex.split(text.partition("Try:\n")[2].replace("\\\n", ""))
    assert words == ["calib", "run", "my model.onnx", "--bgr", "--data", "photos", *flags]


def as_one_line(report):
    return " ".join(shown(report).split())


@pytest.mark.parametrize(("speedup", "tail"), [(2, ""), (0.8, ", but 1.25x slower than float")])
def test_a_pass_leads_with_the_task_s_figure_and_says_if_it_is_slower(speedup, tail):
    report = example_report(broken=False)
    report = replace(report, comparison=replace(report.comparison, speedup=speedup))
    assert as_one_line(report).startswith(f"PASSED Top-1: 100.0% in float, 95.0% quantized{tail} ")


def test_a_long_reason_is_given_whole():
    reason = "its weights are shared with a layer that " + "is far away, and " * 12 + "cannot be reached"
    assert reason in as_one_line(replace(example_report(broken=False), warnings=(reason,)))


def test_an_undecided_verdict_leads_with_its_figure_and_says_how_many_samples_would_settle_it():
    check = Claim(Limit("agreement", "", 99), "y", estimate("", KEPT, [0] * 100, 1, unseen=1, most=1)).check()
    text = as_one_line(replace(example_report(broken=False), checks=(check,)))
    assert text.startswith("UNDECIDED Agreement of y: 100.0%, needs at least 99% (95% interval 96.4% to 100.0%)")
    assert f"About {check.samples_needed} different samples would settle it" in text


def test_it_says_what_the_figures_would_hide():
    report = example_report(broken=False)
    layers = tuple(replace(one, form="weights", integer=False, reason="it is slow") for one in report.comparison.layers)
    kernels = tuple(replace(use, integer=False) for use in report.comparison.kernels)
    comparison = replace(report.comparison, layers=layers, kernels=kernels, machine_was_busy=True)

    text = as_one_line(replace(report, comparison=comparison))

    assert f"Why not, for {len(layers)}: it is slow" in text
    assert "unreliable: busy machine" in text
    assert "Far louder than the other samples: loud.npz" in text


def test_the_two_latencies_are_in_the_ratio_that_is_shown():
    comparison = example_report().comparison
    assert comparison.float_model.latency_ms / comparison.quantized_model.latency_ms == pytest.approx(
        comparison.speedup
    )


def test_no_color_is_respected(monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "31m" in shown(example_report(), force_terminal=True, color_system="standard")
    monkeypatch.setenv("NO_COLOR", "1")
    assert "31m" not in shown(example_report(), force_terminal=True, color_system="standard")


def test_layers_whose_kernels_are_not_known_are_not_said_to_run_in_float():
    report = example_report(broken=False)
    layers = tuple(replace(one, kernel=None, integer=False) for one in report.comparison.layers)
    assert "Integer kernels" not in shown(replace(report, comparison=replace(report.comparison, layers=layers)))


def test_a_folder_is_named_as_well_as_its_graph():
    report = example_report()
    model = replace(report.comparison.quantized_model, path="out/net/onnx/model_q4.onnx", folder="out/net")
    report = replace(report, comparison=replace(report.comparison, quantized_model=model))
    assert "out/net/ (its graph is onnx/model_q4.onnx) failed" in as_one_line(report)


def test_a_column_that_is_empty_in_every_row_is_left_out():
    report = example_report(broken=False)
    outputs = (replace(report.comparison.outputs[0], agreement=None),)
    text = as_one_line(replace(report, comparison=replace(report.comparison, outputs=outputs)))
    assert "Output SQNR Cosine Max error a|b" in text


def test_a_model_that_is_named_like_the_float_one_is_shown_with_its_folder():
    report = example_report()
    files = {
        field: replace(getattr(report.comparison, field), path=path)
        for field, path in (("float_model", "hub/net/model.onnx"), ("quantized_model", "hub/net-int8/model.onnx"))
    }

    assert "net-int8/model.onnx" in shown(replace(report, comparison=replace(report.comparison, **files)))


def test_many_copies_of_a_few_samples_are_named_as_the_cause():
    check = Claim(Limit("agreement", "", 5), "y", estimate("", KEPT, [0] * 3, 1)).check()
    text = as_one_line(replace(example_report(broken=False), checks=(check,)))
    assert "Fewer than 5 of the samples show anything" in text
    assert "would settle it" not in text
