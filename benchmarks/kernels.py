"""Where a model's time goes in ONNX Runtime, by kernel.

python benchmarks/kernels.py MODEL.onnx SAMPLE.npz
"""

import sys
from collections import Counter
from pathlib import Path

import numpy as np
from measure import print_header, print_row

from calib.compare.timing import is_integer
from calib.graph.flow import multiplies
from calib.profile.trace import recorded_calls
from calib.runtime.session import session_options

RUNS = 8


def kernel_shares(model: Path, sample: Path) -> dict[str, float]:
    """In per cent, on one thread, largest first. The first run is left out, since it allocates."""
    calls = recorded_calls(model, session_options(threads=1), dict(np.load(sample)), RUNS)
    times = Counter[str]()
    for call in calls[len(calls) // RUNS :]:
        times[call.op_type] += round(call.nanoseconds)
    return {op: 100 * time / times.total() for op, time in times.most_common()}


def integer_share(model: Path, sample: Path) -> float:
    return sum(share for op, share in kernel_shares(model, sample).items() if multiplies(op) and is_integer(op))


if __name__ == "__main__":
    print_header(["Kernel", "Share of the time, %"])
    for row in kernel_shares(Path(sys.argv[1]), Path(sys.argv[2])).items():
        print_row(*row)
