import io
import shlex
from dataclasses import replace

import pytest
from rich.cells import cell_len
from rich.console import Console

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
    return replace(report, comparison=comparison, checks=report.checks * 10, warnings=(long * 3,) * 9)


@pytest.mark.parametrize("make", [example_report, lambda: example_report(broken=False), crowded])
def test_the_summary_fits_one_screen(make):
    lines = shown(make()).splitlines()
    assert len(lines) <= 23
    assert max(map(cell_len, lines)) <= 80


def test_it_answers_the_three_questions_in_order_with_names_as_written():
    text = shown(example_report())
    places = [text.index(part) for part in ("FAILED", f"x sqnr of {OUTPUT}", f"\n{CULPRIT} ", f"--exclude '{CULPRIT}'")]
    assert places == sorted(places)
    assert "\a" not in text


def test_flags_can_be_pasted_even_when_they_take_several_lines():
    flags = tuple(word for i in range(3) for word in ("--exclude", f"[red] {'block/' * 7}{i}"))
    text = shown(replace(example_report(broken=False), next_steps=(NextStep("Try:", flags),)))
    assert tuple(shlex.split(text.partition("Try:\n")[2].replace("\\\n", ""))) == flags


def test_no_color_is_respected(monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "31m" in shown(example_report(), force_terminal=True, color_system="standard")
    monkeypatch.setenv("NO_COLOR", "1")
    assert "31m" not in shown(example_report(), force_terminal=True, color_system="standard")
