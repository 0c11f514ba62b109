"""calib beside its peers: accuracy, speed and size of the results, and what each command took.

    python benchmarks/side_by_side.py ZOO SCORER [NAME ...] [--peer-python PYTHON]

ZOO has a folder for each model, with model.onnx and data/*.npz. SCORER is a script that, given such a folder and a
quantized model, prints one JSON object with float, quantized, agreement, speedup and shrink.
own_model.py needs neither.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

from measure import CALIB, measured, print_header, print_row, run_peer
from peers import PEERS

FIGURES = ("float", "quantized", "agreement", "speedup", "shrink")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("scorer", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--tools", nargs="+", default=["calib", *PEERS])
    parser.add_argument("--peer-python", default=sys.executable)
    arguments = parser.parse_args()
    speedups = defaultdict(list)
    print_header(["Model", "Tool", "Float score", "Score", "Agreement", "Speed", "Shrink", "Seconds", "Peak MiB"])
    for name in arguments.names or sorted(path.name for path in arguments.zoo.iterdir()):
        folder = arguments.zoo / name
        for tool in arguments.tools:
            with tempfile.TemporaryDirectory() as scratch:
                output = Path(scratch, "quantized.onnx")
                if tool == "calib":
                    usage = measured(CALIB, "run", folder / "model.onnx", "--data", folder / "data", "-o", output)
                elif theirs := run_peer(arguments.peer_python, tool, folder, output):
                    usage = theirs
                else:
                    print_row(name, f"{tool} (fails)")
                    continue
                scores = json.loads(subprocess.check_output([arguments.peer_python, arguments.scorer, folder, output]))
            speedups[tool].append(scores["speedup"])
            figures = ("" if scores[key] is None else float(scores[key]) for key in FIGURES)
            label = f"{tool} (gate failed)" if usage.exit_code else tool
            print_row(name, label, *figures, round(usage.seconds), round(usage.peak_mib))
    for tool, values in speedups.items():
        print(f"{tool}: {geometric_mean(values):.2f} times as fast as float, by geometric mean")


if __name__ == "__main__":
    main()
