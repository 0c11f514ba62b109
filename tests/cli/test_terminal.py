from calib_cli import terminal


def test_a_long_stage_logs_the_time_left(monkeypatch, capsys):
    now = [100.0]
    monkeypatch.setattr(terminal.time, "monotonic", lambda: now[0])
    with terminal.progress_display() as progress:
        progress("Comparing", 0, 40)
        now[0] += 30
        progress("Comparing", 10, 40)

    assert capsys.readouterr().err.splitlines() == ["Comparing", "Comparing: 10 of 40, about 0:01:30 left"]
