import subprocess
import sys


def printed(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()


def test_a_job_starts_without_the_slow_libraries():
    code = "import calib, sys; calib.run, calib.quantize; print(*{'sympy', 'numba', 'networkx'} & set(sys.modules))"

    assert printed(code) == []


def test_what_was_put_off_still_works():
    code = "import calib; calib.run; import onnx_ir, sympy; print((onnx_ir.SymbolicDim('n') * 2).evaluate({'n': 4}))"

    assert printed(f"{code}; print(sympy.__spec__.name)") == ["8", "sympy"]
