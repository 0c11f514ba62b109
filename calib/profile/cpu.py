"""What kind of CPU this process runs on."""

import platform
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx_ir as ir

from calib.runtime.session import Session


def architecture() -> str:
    name = platform.machine().lower()
    return "arm" if name.startswith(("arm", "aarch")) else "x86" if name in ("x86_64", "amd64") else name


def cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(r"^model name\s*:\s*(.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1].strip()
    return platform.processor() or platform.machine()


def saturates() -> bool:
    """Whether 8-bit products overflow here, as on x86 without VNNI. A CPU's flags do not say which kernels run."""
    values = ir.val("values", ir.DataType.UINT8, [16, 64])
    weights = ir.val("weights", const_value=ir.tensor(np.full((64, 16), 127, np.int8)))
    product = ir.node("MatMulInteger", [values, weights], outputs=[ir.val("sums", ir.DataType.INT32)])
    graph = ir.Graph(
        [values], product.outputs, nodes=[product], initializers=[weights], opset_imports={"": 17}, name="overflow"
    )
    sums = Session(ir.Model(graph, ir_version=8)).run({"values": np.full((16, 64), 255, np.uint8)})["sums"]
    return bool((sums != 64 * 255 * 127).any())
