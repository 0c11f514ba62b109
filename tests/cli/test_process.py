"""The command as a process: in pipes, under signals, and with nowhere to keep a cache."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numba.core.caching
import numpy as np
import onnx
import onnx.parser
import pytest

from calib.numerics.compiling import compiled

pytestmark = pytest.mark.skipif(os.name != "posix", reason="signals and pipes")

STORED = Path(__file__).parents[1] / "stored" / "v1"
MAIN = "from calib_cli.main import main; main()"
ENDLESS = """<ir_version: 10, opset_import: ["": 21]> g (float[1,2] x) => (float[1,2] y) <bool go = {1}> {
    y = Loop("", go, x) <body = b (int64 i, bool c, float[1,2] a) => (bool d, float[1,2] z) {
        d = Identity(c)  z = Neg(a)
    }>
}"""
# Says when the main thread goes into ONNX Runtime, from which the endless model never lets it return.
ANNOUNCING = """import os, onnxruntime
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
run = onnxruntime.InferenceSession.run
onnxruntime.InferenceSession.run = lambda *args, **kwargs: print("in", flush=True) or run(*args, **kwargs)
def feeds():
    yield {"x": [[1.0, 2.0]]}
"""


@pytest.fixture
def start(tmp_path):
    """With a home and a temporary folder of its own, and no word on telemetry."""
    started = []

    def popen(*words, code=MAIN, environment=(), **streams):
        own = {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path / "tmp"), "PYTHONDONTWRITEBYTECODE": "1"}
        for name in ("home", "tmp"):
            (tmp_path / name).mkdir(exist_ok=True)
        kept = {key: value for key, value in os.environ.items() if not key.startswith(("ORT_", "XDG_"))}
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        command = [sys.executable, "-c", code, *map(str, words)]
        started.append(subprocess.Popen(command, cwd=tmp_path, env=kept | own | dict(environment), **streams))
        return started[-1]

    yield popen
    for process in started:
        process.kill()
        process.communicate()


def test_a_closed_pipe_changes_nothing_and_nothing_is_left_behind(start, tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    words = ["run", STORED / "model.onnx", "--data", STORED / "samples.npy", "-o", "out.onnx", "--effort", "fast"]

    process = start(*words, "--set-limit", "error=100", stdout=writing, stderr=writing)
    os.close(writing)

    assert process.wait(120) == 0
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["home", "out.onnx", "tmp"]


def test_a_name_that_the_terminal_cannot_encode_is_escaped(start, tmp_path):
    (tmp_path / "模型.onnx").write_bytes((STORED / "model.onnx").read_bytes())

    process = start("inspect", "模型.onnx", environment={"PYTHONIOENCODING": "cp1252"})

    assert b"\\u6a21\\u578b.onnx" in process.communicate()[0]
    assert process.returncode == 0


def test_any_signal_ends_an_endless_loop(start, tmp_path):
    onnx.save(onnx.parser.parse_model(ENDLESS), tmp_path / "endless.onnx")
    (tmp_path / "mine.py").write_text(ANNOUNCING)
    words = ["compare", "endless.onnx", "endless.onnx", "--loader", "mine.py:feeds", "--threads", "1"]
    process = start(*words)
    assert process.stdout.readline() == b"in\n"
    assert list((tmp_path / "tmp").iterdir())
    time.sleep(0.2)

    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        process.send_signal(number)

    errors = process.communicate(timeout=60)[1]
    assert (process.returncode, errors.splitlines()[-1]) == (130, b"Interrupted.")
    assert b"Traceback" not in errors and not list((tmp_path / "tmp").iterdir())


@pytest.mark.parametrize("number", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_during_start_up_gives_no_traceback(number, start):
    send = f"event == 'import' and args[0] == 'click' and os.kill(os.getpid(), signal.{number})"
    default = f"signal.signal(signal.{number}, signal.SIG_DFL)"

    process = start(
        "--help", code=f"import os, signal, sys; {default}; sys.addaudithook(lambda event, args: {send}); {MAIN}"
    )

    assert (*process.communicate(), process.returncode) == (b"", b"Interrupted.\n", 130)


def test_nohup_is_respected(start):
    send = "event == 'import' and args[0] == 'click' and os.kill(os.getpid(), signal.SIGHUP)"
    ignore = "signal.signal(signal.SIGHUP, signal.SIG_IGN)"

    process = start(
        "--help", code=f"import os, signal, sys; {ignore}; sys.addaudithook(lambda event, args: {send}); {MAIN}"
    )

    assert b"Usage" in process.communicate()[0] and process.returncode == 0


def test_a_kernel_compiles_where_no_cache_can_be_written(monkeypatch):
    def refuse(self):
        raise PermissionError(30, "Read-only file system")

    def double(values):
        values[0] *= 2

    monkeypatch.setattr(numba.core.caching._CacheLocator, "ensure_cache_path", refuse)
    with pytest.raises(RuntimeError, match="cannot cache"):
        numba.njit(cache=True)(double)
    values = np.ones(1)

    compiled((numba.float64[::1],))(double)(values)

    assert values.tolist() == [2]
