"""A program's speed on a machine whose load changes. The runs are real, and their times are made up."""

import itertools
from dataclasses import replace

import pytest

import calib
from calib.families.program.recording import RecordedCall, Recorder

FLOAT_SECONDS, QUANTIZED_SECONDS, READING_SECONDS = 1.0, 0.5, 0.5
TRUE_SPEEDUP = (FLOAT_SECONDS + READING_SECONDS) / (QUANTIZED_SECONDS + READING_SECONDS)


@pytest.fixture
def compare_under(app, tmp_path, monkeypatch):
    """It takes how many times slower each pass of the program is, and gives the report and the number of passes."""
    theirs, real = app.noisy(tmp_path / "theirs", 0.003), Recorder._pass

    def compare(slowdowns, **thresholds):
        slowdowns, passes = itertools.chain(slowdowns, itertools.repeat(1)), []

        def made_up(recorder, files, stage, swaps, **named):
            recording, slowdown = real(recorder, files, stage, swaps, **named), next(slowdowns)
            seconds, reading = slowdown * (QUANTIZED_SECONDS if swaps else FLOAT_SECONDS), slowdown * READING_SECONDS
            (run,) = recording.runs
            calls = [
                RecordedCall(call.graph, call.digest, at, call.is_early, at * (seconds + reading), seconds, 0)
                for at, call in enumerate(run.calls)
            ]
            recording.runs[:] = [replace(run, calls=calls)]
            passes.append(stage)
            return recording

        def program(files):
            session = app.session()
            yield from (app.embed(file, session) for file in files)

        monkeypatch.setattr(Recorder, "_pass", made_up)
        limits = calib.Thresholds(**thresholds)
        return calib.compare_files(app.models, theirs, app.data, program=program, thresholds=limits), len(passes)

    return compare


def test_a_quiet_machine_costs_two_more_passes(compare_under):
    report, passes = compare_under([])

    assert report.comparison.speedup == pytest.approx(TRUE_SPEEDUP)
    assert (passes, report.comparison.machine_was_busy) == (5, False)


@pytest.mark.parametrize("at", range(1, 6))
@pytest.mark.parametrize("load", ["ends", "starts", "bursts"])
def test_the_speed_is_true_whenever_the_load_changes(compare_under, load, at):
    slowdowns = {"ends": [3] * at, "starts": [1] * at + [3] * 20, "bursts": [1] * at + [3]}[load]

    assert compare_under(slowdowns)[0].comparison.speedup == pytest.approx(TRUE_SPEEDUP)


def test_turns_that_never_agree_pass_no_speed_that_only_some_show(compare_under):
    report, _ = compare_under([1, 1, 1, 2, 1, 3, 1, 4, 1, 1], min_speedup=1.1 * TRUE_SPEEDUP)

    assert report.comparison.machine_was_busy
    assert [check.kind for check in report.failures] == ["speed-up"]


def test_a_cache_that_spares_the_timed_passes_proves_no_speed(app, tmp_path):
    known = {}

    def cached(files):
        session = app.session()
        for key in ((session._model_path, file) for file in files):
            known[key] = known[key] if key in known else app.embed(key[1], session)
            yield known[key]

    theirs, limits = app.noisy(tmp_path / "theirs", 0.003), calib.Thresholds(min_speedup=0.5)
    report = calib.compare_files(app.models, theirs, app.data, program=cached, thresholds=limits)

    assert (report.outcome, [check.kind for check in report.failures]) == ("undecided", ["timing"])
