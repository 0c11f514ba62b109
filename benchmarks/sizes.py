"""One model at several sizes, beside calib's default model and the peers.

    python benchmarks/sizes.py FOLDER SCORER SIZE... [--peers TOOL ...] [--chart OUT.svg] [--keep FOLDER]

FOLDER and SCORER are as for side_by_side.py. The speeds of two models are compared in turns, in one process. Loading is
timed in a process of its own, whose peak memory is shown too.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort
from measure import measured, print_header, print_row, run_calib
from size_chart import draw

TITLES = ("Model", "MB", "Score", "Agreement", "Speed over the default model's", "Loads in, s", "Peak MiB to load")
LOAD = "import sys, onnxruntime; onnxruntime.InferenceSession(sys.argv[1])"
TIMED_SECONDS, TIMED_SAMPLES = 3, 16


def load(path: Path) -> tuple[ort.InferenceSession, float]:
    options, start = ort.SessionOptions(), time.process_time()
    options.intra_op_num_threads = 1
    return ort.InferenceSession(path, options), time.process_time() - start


def speed_over(baseline: ort.InferenceSession, rival: ort.InferenceSession, folder: Path) -> float:
    feeds = [dict(np.load(path)) for path in sorted((folder / "data").glob("*.npz"))[:TIMED_SAMPLES]]
    ratios, deadline = list[float](), time.perf_counter() + TIMED_SECONDS
    while time.perf_counter() < deadline or len(ratios) < 9:
        marks = [time.thread_time()]
        for session in (baseline, rival):
            session.run(None, feeds[len(ratios) % len(feeds)])
            marks.append(time.thread_time())
        ratios.append((marks[1] - marks[0]) / (marks[2] - marks[1]))
    return statistics.median(ratios)


def compare_sizes(given: argparse.Namespace, outputs: Path) -> None:
    folder, series, baseline = given.folder, dict[str, list[tuple[float, float]]](), None
    print_header([*TITLES, "Seconds to make", "Peak MiB to make"])
    for name in ("default", *given.sizes, *given.peers):
        output = outputs / f"{folder.name}-{name}.onnx"
        if name in given.peers:
            usage = measured(given.peer_python, given.peer_script, name, folder, output)
        else:
            usage = run_calib(folder, "-o", output, *([] if name == "default" else ["--max-size", name]))
        if usage.exit_code and name in given.peers:
            print_row(f"{name} (fails)")
            continue
        scores = json.loads(subprocess.check_output([given.peer_python, given.scorer, folder, output]))
        (session, seconds), size = load(output), output.stat().st_size / 1e6
        baseline = baseline or session
        speed, peak = speed_over(baseline, session, folder), measured(sys.executable, "-c", LOAD, output).peak_mib
        label = f"{name} (gate not passed)" if usage.exit_code else name
        figures = size, scores["quantized"], scores["agreement"], speed, seconds
        print_row(label, *figures, *map(round, (peak, usage.seconds, usage.peak_mib)))
        series.setdefault(name if name in given.peers else "calib", []).append((size, 100 - scores["agreement"]))
    if given.chart:
        draw(given.chart, f"{folder.name}: lower is better", "Agreement lost, points", series)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("scorer", type=Path)
    parser.add_argument("sizes", nargs="+")
    parser.add_argument("--peers", nargs="*", default=[])
    parser.add_argument("--peer-python", default=sys.executable, help="For the peers and the scorer.")
    parser.add_argument("--peer-script", default=Path(__file__).with_name("peers.py"))
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--keep", type=Path, help="A folder for the models.")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        compare_sizes(given, given.keep or Path(scratch))


if __name__ == "__main__":
    main()
