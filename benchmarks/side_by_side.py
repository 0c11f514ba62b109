"""calib beside its peers: accuracy, speed and size of the results, and what each command took.

    python benchmarks/side_by_side.py ZOO SCORER [NAME ...] [--tools TOOL ...] [--earlier COMMAND] [--keep FOLDER]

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

from kernels import integer_share
from measure import print_header, print_row, run_calib, run_peer
from peers import PEERS

FIGURES = ("float", "quantized", "agreement", "speedup", "shrink")
TITLES = ("Float score", "Score", "Agreement", "Speed", "Shrink", "In integer kernels, %", "Seconds", "Peak MiB")


def compare_tools(given: argparse.Namespace, outputs: Path) -> None:
    speedups, time_ratios = defaultdict[str, dict[str, float]](dict), {}
    print_header(["Model", "Tool", *TITLES])
    for name in given.names or sorted(path.name for path in given.zoo.iterdir()):
        folder = given.zoo / name
        for tool in given.tools:
            output = outputs / tool / f"{name}.onnx"
            output.parent.mkdir(parents=True, exist_ok=True)
            if tool == "calib":
                usage = run_calib(folder, "-o", output)
                if given.earlier:
                    earlier = run_calib(folder, "-o", outputs / "old.onnx", command=given.earlier)
                    time_ratios[name] = usage.seconds / earlier.seconds
            elif theirs := run_peer(given.peer_python, tool, folder, output):
                usage = theirs
            else:
                print_row(name, f"{tool} (fails)")
                continue
            scores = json.loads(subprocess.check_output([given.peer_python, given.scorer, folder, output]))
            speedups[tool][name] = scores["speedup"]
            figures = ("" if scores[key] is None else float(scores[key]) for key in FIGURES)
            share = integer_share(output, min((folder / "data").glob("*.npz")))
            label = f"{tool} (gate failed)" if usage.exit_code else tool
            print_row(name, label, *figures, *map(round, (share, usage.seconds, usage.peak_mib)))
    for tool, speeds in speedups.items():
        print_ratios(f"{tool}'s speed over float", speeds)
    ours = speedups.pop("calib", {})
    for tool, rival in speedups.items():
        leads = {name: speed / max(rival.get(name, 1), 1) for name, speed in ours.items()}
        print_ratios(f"calib's speed over the faster of float and {tool}", leads)
    print_ratios("calib's seconds over the earlier calib's", time_ratios)


def print_ratios(title: str, ratios: dict[str, float]) -> None:
    if ratios:
        each = ", ".join(f"{name} {ratio:.2f}" for name, ratio in ratios.items())
        print(f"\n{title}: {geometric_mean(ratios.values()):.2f} by geometric mean ({each})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("scorer", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--tools", nargs="+", default=["calib", *PEERS])
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--earlier", type=Path, help="The command of another version of calib, to time beside this.")
    parser.add_argument("--keep", type=Path, help="Write each tool's models to KEEP/TOOL/NAME.onnx.")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        compare_tools(given, given.keep or Path(scratch))


if __name__ == "__main__":
    main()
