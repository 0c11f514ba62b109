import re
import subprocess
import sys
from pathlib import Path

import pytest

import calib


def printed(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()


def test_a_job_starts_without_the_slow_libraries():
    code = "import calib, sys; calib.run, calib.quantize; print(*{'numba', 'networkx', 'PIL'} & set(sys.modules))"

    assert printed(code) == []


def test_the_library_leaves_the_process_alone():
    state = "signal.getsignal(signal.SIGTERM), sys.stdout, gc.get_threshold(), os.environ.get('ORT_DISABLE_TELEMETRY')"
    code = f"""import gc, os, signal, sys, calib
before = {state}
calib.run
import onnx_ir, sympy
print(before == ({state}), onnx_ir._core.sympy is sympy)"""

    assert printed(code) == ["True", "True"]


def test_what_the_command_puts_off_still_works():
    code = """import sys, calib_cli.startup
calib_cli.startup.import_onnx_ir()
import onnx_ir
print('sympy' in sys.modules, (onnx_ir.SymbolicDim('n') * 2).evaluate({'n': 4}), sys.modules['sympy'].__spec__.name)"""

    assert printed(code) == ["False", "8", "sympy"]


@pytest.mark.parametrize("name", calib.__all__)
def test_every_public_name_resolves(name):
    assert getattr(calib, name).__name__ == name


def test_the_manual_and_the_package_name_the_same_api():
    manual = (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8")

    assert set(re.findall(r"^\| `(\w+)\(", manual, re.MULTILINE)) == {name for name in calib.__all__ if name.islower()}
    assert [name for name in calib.__all__ if name not in manual] == []
