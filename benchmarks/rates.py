"""The speed that a profile predicts, beside the speed that is timed.

    python benchmarks/rates.py ZOO QUANTIZED [--profile FILE] [--serve-threads N] [--serve-batch N]

ZOO has a folder for each model, with model.onnx and data/*.npz. QUANTIZED has NAME.onnx for some of them.
Without --profile, this machine is measured first.
"""

import argparse
import tempfile
from pathlib import Path

from measure import print_header, print_row

import calib


def compare(folder: Path, quantized: Path, options: calib.CompareOptions) -> None:
    # A limit on speed makes the timing longer and steadier.
    found = calib.compare_files(
        folder / "model.onnx",
        quantized,
        folder / "data",
        thresholds=calib.Thresholds(min_speedup=0.01),
        options=options,
        data_options=calib.DataOptions(limit=1),
    ).comparison
    assert found.profile and found.profile.speedup
    miss = f"{found.profile.speedup / found.speedup - 1:+.0%}" + " (busy machine)" * found.machine_was_busy
    times = found.profile.float_ms, found.float_model.latency_ms
    print_row(folder.name, *times, found.profile.speedup, found.speedup, miss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("quantized", type=Path)
    parser.add_argument("--profile")
    parser.add_argument("--serve-threads", type=int, default=1)
    parser.add_argument("--serve-batch", type=int, default=1)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if not (profile := given.profile):
            calib.profile_machine(profile := str(Path(scratch, "here.json")), threads=[given.serve_threads])
        serving = {"profile": profile, "serve_threads": given.serve_threads, "serve_batch": given.serve_batch}
        options = calib.CompareOptions(layers="off", batches=False, **serving)
        print_header(["Model", "Float ms, predicted", "Timed", "Speed, predicted", "Timed", "Miss"])
        for quantized in sorted(given.quantized.glob("*.onnx")):
            if (folder := given.zoo / quantized.stem).is_dir():
                compare(folder, quantized, options)


if __name__ == "__main__":
    main()
