import threading

import click
import pytest

from calib_cli import terminal, tracker


@pytest.fixture
def clock(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(terminal.time, "monotonic", lambda: now[0])
    return now


def followed(clock, *events):
    """Each is the seconds that pass, and what is then reported."""
    progress = tracker.Tracker(None)
    for seconds, *report in events:
        clock[0] += seconds
        progress(*report)
    return progress


def test_a_long_stage_logs_the_time_left(clock, capsys):
    with terminal.progress_display() as progress:
        progress("Comparing", 0, 40)
        clock[0] += 30
        progress("Comparing", 10, 40)

    assert capsys.readouterr().err.splitlines() == ["Comparing", "Comparing: 10 of 40, about 0:01:30 left"]


def test_each_step_says_which_lie_ahead(capsys):
    with click.Context(click.Command("run")), terminal.progress_display() as progress:
        for stage in ("Reading samples", "Rounding the weights", "Preparing the model", "Comparing"):
            progress(stage, 0, None)

    assert capsys.readouterr().err.splitlines() == [
        "[1/6] Reading samples. Then: calibrate, choose a plan, write, time, compare",
        "[3/6] Rounding the weights. Then: write, time, compare",
        "[3/6] Preparing the model",
        "[6/6] Comparing",
    ]


@pytest.mark.parametrize(
    ("stage", "seconds"),
    [("Comparing", [1, 1, 1, 20, 20, 20]), ("Comparing", [20, 20, 20, 1, 1, 1]), ("Rounding the weights", [10.5] * 6)],
)
def test_no_time_is_foretold_from_uneven_steps(clock, stage, seconds):
    progress = followed(clock, *((wait, stage, done, 10) for done, wait in enumerate([0, *seconds])))
    assert progress.status() == "6 of 10, 0:01:03 so far"


def test_a_time_left_is_taken_back_when_the_work_stalls(clock):
    progress = followed(clock, *((1, "Comparing", done, 100) for done in range(11)))
    assert progress.status() == "10 of 100, about 0:01:30 left"
    clock[0] += 10
    assert progress.status() == "10 of 100, 0:00:20 so far"


def test_a_counter_that_starts_again_has_a_label_of_its_own(clock):
    progress = followed(clock, *((1, "Collecting statistics", done, 3) for done in (1, 2, 3, 1)))
    assert (progress.title, progress.status()) == ("Collecting statistics, round 2", "1 of 3, 0:00:00 so far")


def test_the_log_goes_on_while_the_work_reports_nothing(monkeypatch):
    lines, repeated = [], threading.Event()
    monkeypatch.setattr(terminal, "_LOG_SECONDS", 0.01)
    monkeypatch.setattr(
        terminal._Log, "_show", lambda _, line: lines.append(line) or ("so far" in line and repeated.set())
    )

    with terminal.progress_display() as progress:
        progress("Writing the model", 0, None)
        assert repeated.wait(60)

    assert lines[-1].startswith("Writing the model: 0:")


def test_a_terminal_shows_the_stage_and_those_ahead(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with click.Context(click.Command("compare")), terminal.progress_display() as progress:
        progress("Timing both models", 0, None)

    shown = capsys.readouterr().err
    assert "[2/3] Timing both models" in shown
    assert "Then: compare" in shown
