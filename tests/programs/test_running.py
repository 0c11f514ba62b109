import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import calib
from calib.families.program import recording
from calib.families.program.files import open_files
from calib.families.program.graphs import ProgramGraphs
from calib.families.program.process import WorkFolder
from calib.families.program.program import open_program
from calib.progress import silent
from calib_cli.group import cli

EVERY_WAY = """
import concurrent.futures, multiprocessing, os, sys
import numpy as np, onnxruntime as ort

path, files = sys.argv[1], sys.argv[2:]
session = ort.InferenceSession(path_or_bytes=path)

def bound(bind):
    binding = session.io_binding()
    bind(binding)
    binding.bind_output("embedding")
    session.run_with_iobinding(binding)

def in_child(x):
    child = multiprocessing.get_context("fork").Process(target=session.run, args=(None, {"x": x}))
    child.start(), child.join()

value = ort.OrtValue.ortvalue_from_numpy
ways = [
    lambda x: session.run(output_names=None, input_feed={"x": x.tolist()}),
    lambda x: session.run_with_ort_values(None, {"x": value(x)}),
    lambda x: bound(lambda b: b.bind_cpu_input("x", x)),
    lambda x: bound(lambda b: b.bind_ortvalue_input(name="x", ortvalue=value(x))),
    lambda x: bound(lambda b: b.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)),
    lambda x: concurrent.futures.ThreadPoolExecutor().submit(session.run, None, {"x": x}).result(),
    in_child,
]
for way, file in zip(ways, files):
    way(np.load(file))
    print(os.environ.get("OWN_START_UP"))
"""


def record(app, program, work_folder, count):
    files = list(open_files(app.data, calib.DataOptions(), [], labelled=False))[:count]
    recorder = recording.Recorder(open_program(program, None), ProgramGraphs.under(app.models), work_folder, silent)
    return recorder.record(files, "")


def python(code, *words):
    return [sys.executable, "-S", "-c", code, *words]


def test_every_way_to_call_a_graph_is_recorded_for_its_file(app, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os; os.environ['OWN_START_UP'] = 'ran'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with WorkFolder() as work_folder:
        found = record(app, [sys.executable, "-c", EVERY_WAY, app.models / "classes.onnx", "{files}"], work_folder, 7)
        feeds = {call.file: recording.read_feed(file)["x"] for call, file in found.kept("classes.onnx")}

    assert np.array_equal([feeds[index] for index in range(7)], [*map(np.load, sorted(app.data.iterdir())[:7])])
    assert [read() for read in found.answers] == ["ran"] * 7
    assert not found.folder.exists()


def test_a_recording_stays_within_its_size(app, monkeypatch):
    monkeypatch.setattr(recording, "MOST_BYTES", 4000)
    with WorkFolder() as work_folder:
        found = record(app, app.labels, work_folder, 24)
        kept = found.kept("inner/items.onnx")

        assert 3000 < sum(file.stat().st_size for _, file in kept) <= 4000
    assert len(found.calls("inner/items.onnx")) == 24
    assert kept[-1][0].file - kept[0][0].file > 12


def test_lines_that_name_their_files_may_come_in_any_order(app):
    with WorkFolder() as work_folder:
        found = record(app, python("import sys; print(*sys.argv[:0:-1], sep='\\n')", "{files}"), work_folder, 3)

        assert [read() for read in found.answers] == [str(file) for file in sorted(app.data.iterdir())[:3]]


@pytest.mark.parametrize("words", [("{file}", "{out}.npy"), ("{files}", "{out}")])
def test_the_answer_may_be_a_file(app, words):
    with WorkFolder() as work_folder:
        found = record(
            app,
            python("import shutil, sys; [shutil.copy(f, sys.argv[-1]) for f in sys.argv[1:-1]]", *words),
            work_folder,
            2,
        )

        assert np.array_equal(found.answers[1](), np.load(app.data / "-01.npy"))


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (
            ["--", *python("raise SystemExit('no licence')", "{files}")],
            ["with the float graphs, it fails", "no licence"],
        ),
        (["--timeout", "0.1", "--", *python("import time; time.sleep(60)", "{file}")], ["it hangs", "0.1 seconds"]),
        (["--", *python("print(1)", "{files}")], ["lines do not match the files", "1 line for 8"]),
        (["--", *python("print(1)", "{file}")], ["opened none of the graphs", "sherpa-onnx"]),
        (["--", *python("", "{file}", "{out}")], ["wrote nothing to {out}"]),
        (["--", *python("")], ["neither of {files} and {file}"]),
        (["--", *python("", "--in={files}")], ["a word of its own"]),
        (["--", "no-such-program", "{files}"], ["there is no such program"]),
        ([sys.executable, "{files}"], ["A program goes after --"]),
    ],
)
def test_a_program_that_gives_no_answers_exits_2_and_says_why(app, tmp_path, words, said):
    result = CliRunner().invoke(cli, ["run", *map(str, [app.models, "--data", app.data, "-o", tmp_path / "o"]), *words])

    assert result.exit_code == 2
    assert [text for text in said if text not in result.stderr] == []
    assert list(tmp_path.iterdir()) == []


def test_a_settings_file_cannot_name_a_program(app, tmp_path):
    (tmp_path / "calib.toml").write_text('program = ["python", "app.py", "{files}"]')

    result = CliRunner().invoke(cli, ["run", str(app.models), "--config", str(tmp_path / "calib.toml")])

    assert result.exit_code == 2
    assert "'program'" in result.stderr


def until(condition):
    for _ in range(3000):
        if condition():
            return True
        time.sleep(0.01)
    return False


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("ending", ["SIGINT", "SIGKILL"])
def test_the_program_and_its_recordings_end_with_calib(tmp_path, ending):
    (temporary := tmp_path / "temporary").mkdir()
    waiting = python("import os, sys, time; os.fork() or print(os.getpid(), flush=True); time.sleep(60)")
    code = f"""import os, signal
from calib.families.program.process import WorkFolder
signal.signal(signal.SIGINT, signal.default_int_handler)
with WorkFolder() as place:
    (folder := place.new_folder()).joinpath("events.jsonl").touch()
    place.run({waiting!r}, os.environ, folder, 60, 60)"""
    with subprocess.Popen([sys.executable, "-c", code], env=os.environ | {"TMPDIR": str(temporary)}) as process:
        assert until(lambda: any(file.read_text().endswith("\n") for file in temporary.rglob("stdout")))
        grandchild = int(next(temporary.rglob("stdout")).read_text())
        process.send_signal(getattr(signal, ending))

    assert until(lambda: not is_running(grandchild) and not any(temporary.iterdir()))
