"""calib beside its peers, on a model and data of your own.

    python benchmarks/own_model.py MODEL.onnx --data SAMPLES --eval OTHERS [--peer PEER] [calib's data flags]

calib's readers turn the data into arrays once, and every tool gets the same ones. No code of calib's does the scoring.
ONNX Runtime's quantizer needs `pip install sympy`, and the peer nncf needs `pip install nncf`.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import click
import numpy as np
import onnx
import onnxruntime as ort
from measure import print_header, print_row, run_calib, run_peer
from peers import PEERS

from calib import DataOptions, InputError
from calib.data.dataset import Dataset
from calib.data.open import open_dataset
from calib_cli.data_flags import data_flags

TIMING_SECONDS, LEAST_TURNS, TIMED_SAMPLES = 3.0, 9, 16
EXISTING = click.Path(exists=True, path_type=Path)


def session(path: Path) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def answers(model: ort.InferenceSession, samples: Dataset, score: str) -> list[Any]:
    """From the first output: the winning classes, or one vector of length 1, averaged over any tokens."""
    found = []
    for sample in samples:
        output = model.run(None, dict(sample.feed))[0]
        if score == "classes":
            found.append(output.argmax(-1).ravel())
        else:
            vector = output.reshape(-1, output.shape[-1]).mean(0)
            found.append(vector / np.linalg.norm(vector))
    return found


def agreement(wanted: list[Any], got: list[Any], score: str) -> float:
    pairs = zip(wanted, got, strict=True)
    return 100 * float(np.mean([np.mean(a == b) if score == "classes" else a @ b for a, b in pairs]))


def top1(got: list[Any], labels: list[Any]) -> float | str:
    if not labels:
        return ""
    return 100 * float(np.mean([answer[0] == label for answer, label in zip(got, labels, strict=True)]))


def speedup(slow: ort.InferenceSession, fast: ort.InferenceSession, samples: Dataset) -> float:
    """The models take turns, so that a busy machine slows both alike."""
    feeds, ratios = [dict(sample.feed) for sample in samples.spread(TIMED_SAMPLES)], list[float]()
    deadline = time.perf_counter() + TIMING_SECONDS
    while time.perf_counter() < deadline or len(ratios) < LEAST_TURNS:
        marks = [time.perf_counter()]
        for model in (slow, fast):
            model.run(None, feeds[len(ratios) % len(feeds)])
            marks.append(time.perf_counter())
        ratios.append((marks[1] - marks[0]) / (marks[2] - marks[1]))
    return statistics.median(ratios)


def size(path: Path) -> int:
    return sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))


def lay_out(model: Path, samples: Dataset, folder: Path) -> Path:
    """As peers.py wants them. The model is saved anew, to bring any external data along."""
    (folder / "data").mkdir()
    for index, sample in enumerate(samples):
        np.savez(folder / "data" / f"{index:06}.npz", **sample.feed)
    onnx.save(onnx.load(model), folder / "model.onnx")
    return folder / "model.onnx"


@click.command(help=__doc__)
@click.argument("model", type=EXISTING)
@click.option("--data", type=EXISTING, required=True, help="The samples that every tool calibrates on.")
@click.option("--eval", "evaluation", type=EXISTING, required=True, help="Other samples, to score on.")
@click.option("--score", type=click.Choice(["classes", "embeddings"]), default="classes", help="The first output.")
@click.option("--peer", "peers", type=click.Choice(PEERS), multiple=True, default=["ort-expert"], show_default=True)
@data_flags
def main(model: Path, data: Path, evaluation: Path, score: str, peers: list[str], data_options: DataOptions) -> None:
    try:
        calibration = open_dataset(data, model, data_options, labels=False)
        samples = open_dataset(evaluation, model, data_options, labels=score == "classes")
    except InputError as error:
        raise click.ClickException(str(error)) from error
    labels = [sample.label for sample in samples] if samples.labelled else []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        source = lay_out(model, calibration, folder)
        reference = session(source)
        wanted = answers(reference, samples, score)
        print(f"{len(calibration)} samples to calibrate on, and {len(samples)} to score on.\n")
        print_header(["Tool", "Top-1", "Agreement", "Speed", "Shrink", "Seconds"])
        print_row("float", top1(wanted, labels), 100.0, 1.0, 1.0, "")
        for tool in ("calib", *peers):
            output = folder / f"{tool}.onnx"
            if tool == "calib":
                usage = run_calib(folder, "-o", output)
            elif theirs := run_peer(sys.executable, tool, folder, output):
                usage = theirs
            else:
                print_row(f"{tool} (fails, or is not installed)")
                continue
            candidate = session(output)
            got = answers(candidate, samples, score)
            print_row(
                f"{tool} (gate failed)" if usage.exit_code else tool,
                top1(got, labels),
                agreement(wanted, got, score),
                speedup(reference, candidate, samples),
                size(source) / size(output),
                round(usage.seconds),
            )


if __name__ == "__main__":
    main()
